"""TFRecord files. A record is its length in 8 bytes, a checksum of those, its content, and a checksum of that."""

import array
import re
import struct
from collections.abc import Sequence
from typing import Any

from instep.base import storage
from instep.base.errors import InputError
from instep.cluster import progress
from instep.data.files.blocks import Delimited, Fault, File

import google_crc32c
import numpy as np

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_FRAME = _HEADER.size + _CHECKSUM.size
_SHORT_LENGTH = re.compile(rb"\0(?=\0\0\0(?!\0\0\0\0))")  # The upper half of a length, before its checksum.
_AGAIN = "Download or copy it again."
_CUT = f"is cut short: the file is truncated. {_AGAIN}"
_NO_RECORD = f"is damaged, or no TFRecord: the checksum of its length is wrong. {_AGAIN}"
_LEAST_TAIL, _LARGEST_TAIL = 2**9, 2**20


class Records(Delimited):
    """Each record's bytes."""

    unit = "record"

    def find_start(self, data: bytes) -> int | None:
        starts = (found.start() - 4 for found in _SHORT_LENGTH.finditer(data, 5))
        return next((start for start in starts if _length_at(data, start) is not None), None)

    def find_end(self, data: bytes, least: int, file: File) -> int:
        end = 0
        while end < least:
            if (length := _length_at(data, end)) is None:
                return end + _HEADER.size
            end += length + _FRAME
        return end

    def parse(self, data: bytes, file: File, is_first: bool) -> tuple[Sequence[Any], int]:
        records, start = list[bytes](), 0
        while start < len(data):
            try:
                records.append(record_at(data, start))
            except Fault as fault:
                is_gzip = is_first and data.startswith(b"\x1f\x8b") and not records
                text = 'is no TFRecord, since the file is compressed. Give compression_type="GZIP".'
                raise Fault(text if is_gzip else fault.text, len(records)) from None
            start += len(records[-1]) + _FRAME
        return records, len(records)

    def check_end(self, file: File) -> None:
        """Raise now if a little of the file's end shows that it is cut short."""
        size = min(max(file.size // 128, _LEAST_TAIL), _LARGEST_TAIL, file.size)
        with storage.explained(f"{file.path} cannot be read"):
            tail = b"" if file.is_gzip else b"\1" + storage.read_range(file.path, file.size - size, file.size)
        start = self.find_start(tail)
        is_cut = start is not None and self.find_end(tail[start:], len(tail) - start, file) > len(tail) - start
        # The header might only be a part of some record. Where there is none, the records are large and so are few.
        if (is_cut or (tail and start is None and not storage.in_bucket(file.path))) and _starts_well(file):
            offsets_in(file.path)


def _starts_well(file: File) -> bool:
    return _length_at(storage.read_range(file.path, 0, _HEADER.size), 0) is not None


def record_at(data: bytes, start: int = 0) -> bytes:
    """The content of the record that begins there."""
    length = _length_at(data, start)
    if length is None and start + _HEADER.size <= len(data):
        raise Fault(_NO_RECORD)
    if length is None or start + length + _FRAME > len(data):
        raise Fault(_CUT)
    content = data[start + _HEADER.size : (end := start + _HEADER.size + length)]
    if _checksum(content) != _CHECKSUM.unpack_from(data, end)[0]:
        raise Fault(f"is damaged: its checksum is wrong. {_AGAIN}")
    return content


def offsets_in(path: storage.AnyPath) -> np.ndarray:
    """Where each record starts, and where the last one ends. It reads only their lengths."""
    offsets = array.array("q", [0])
    progress.report_progress()
    buffering = 2**20 if storage.in_bucket(path) else 0  # A request costs more than many bytes.
    with storage.explained(f"{path} cannot be read"), path.open("rb", buffering=buffering) as file:
        size = path.stat().st_size
        while offsets[-1] < size:
            file.seek(offsets[-1])
            length = _length_at(header := file.read(_HEADER.size), 0)
            if length is None and len(offsets) == 1 and header.startswith(b"\x1f\x8b"):
                raise InputError(
                    f"{path} is compressed, so its records cannot be read in a shuffled order. Unpack it with gzip."
                )
            if length is None and len(header) == _HEADER.size:
                raise InputError(f"record {len(offsets):,} of {path} {_NO_RECORD}")
            if length is None or offsets[-1] + length + _FRAME > size:
                raise InputError(f"{path} is truncated: it ends inside record {len(offsets):,}. {_AGAIN}")
            offsets.append(offsets[-1] + length + _FRAME)
    return np.array(offsets)


def _length_at(data: bytes, start: int) -> int | None:
    """None unless a sound header lies there."""
    if start + _HEADER.size > len(data):
        return None
    length, checksum = _HEADER.unpack_from(data, start)
    return length if checksum == _checksum(data[start : start + 8]) else None


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
