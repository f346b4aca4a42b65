"""Files of UTF-8 text."""

import codecs
from collections.abc import Sequence
from typing import Any

from instep.data.files.blocks import Delimited, Fault, File

_FIRST_READ = 256  # bytes beyond a block, for the end of its last line


class Lines(Delimited):
    """Each line, without its end."""

    def find_start(self, data: bytes) -> int | None:
        return data.find(b"\n") + 1 or None

    def find_end(self, data: bytes, least: int, file: File) -> int:
        return data.find(b"\n", least - 1) + 1 or self.further(data, least)

    def further(self, data: bytes, least: int) -> int:
        """How far to read for the end of a line."""
        return len(data) + max((len(data) - least) // 2, _FIRST_READ)

    def parse(self, data: bytes, file: File, is_first: bool) -> tuple[Sequence[Any], int]:
        text = decoded(without_mark(data) if is_first else data).replace("\r\n", "\n")
        lines = text.removesuffix("\n").split("\n") if text else []
        return lines, len(lines)


def without_mark(data: bytes) -> bytes:
    """The start of a file, without a byte-order mark."""
    return data.removeprefix(codecs.BOM_UTF8)


def decoded(data: bytes) -> str:
    """Whole lines."""
    try:
        if (place := data.find(b"\0")) < 0:  # UTF-16 has one in every other byte.
            return data.decode()
    except UnicodeDecodeError as error:
        place = error.start
    repair = "Name it like a.txt.gz, since it is compressed" if data.startswith(b"\x1f\x8b") else "Save it as UTF-8"
    raise Fault(f"is not UTF-8 text. {repair}.", data.count(b"\n", 0, place))
