"""Read files in blocks. The workers take turns, and each tells the others how many records its block has.

So no file needs an index, and each byte is read once. A worker must guess where the first record of its block begins.
The end of the block before shows whether it was right, and if not it reads again.
"""

import abc
import collections
import functools
import gzip
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from instep.base import storage
from instep.base.errors import InputError
from instep.cluster import progress
from instep.data.pipeline import Pipeline
from instep.data.refs import ABSENT, Held, Origin
from instep.data.sharing import Share, error_of
from instep.data.stages import Pass, Size

LARGEST_RECORD = 2**28
_LEAST_BLOCK, _LARGEST_BLOCK, _LEAST_BLOCKS = 2**12, 2**21, 64
_KNOWN_FILES = 4
_BEYOND = 16  # bytes that are read with a block, for the header of a record that begins at its end


class File(NamedTuple):
    path: storage.AnyPath
    size: int
    is_gzip: bool


class Fault(Exception):
    """What is wrong with a block, in words that follow the place. `unit` counts its lines or records before that."""

    def __init__(self, text: str, unit: int | None = None) -> None:
        self.text, self.unit = text, unit

    def at(self, file: File, unit: str, before: int) -> InputError:
        """The error, for a block that has so many units before it."""
        where = "" if self.unit is None else f", {unit} {before + self.unit + 1:,}{',' * self.text.startswith('or ')}"
        return InputError(f"{file.path}{where} {self.text}")


class Block(NamedTuple):
    """The records that begin in some span of a file. `begin` is None if none was found."""

    begin: int | None
    end: int = 0
    units: int = 0
    is_last: bool = False  # of a compressed file
    fault: tuple[str, int | None] | None = None
    rows: Sequence[Any] = ()


class Content:
    """A file's bytes, without compression. Those of a compressed one are read in order."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._stream: gzip.GzipFile | None = None
        self.open: Any = None  # for a `Format`, between the spans that continue one another
        self._kept, self._place = b"", 0  # what was last read, and where that begins

    def read(self, start: int, stop: int) -> bytes:
        """Fewer at the end."""
        if not self.file.is_gzip:
            return storage.read_range(self.file.path, start, min(stop, self.file.size))
        try:
            if self._stream is None:
                self._raw = self.file.path.open("rb")
                self._stream = gzip.GzipFile(fileobj=self._raw)
            kept = self._kept[start - self._place :] if start >= self._place else b""
            self._stream.seek(start + len(kept))
            self._kept, self._place = kept + self._stream.read(max(stop - start - len(kept), 0)), start
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise Fault(f"is cut short, or no sound gzip file ({error}). Download or copy it again.") from None
        return self._kept[: stop - start]

    def __del__(self) -> None:
        if self._stream is not None:
            self._raw.close()


class Format(abc.ABC):
    """A kind of file."""

    unit = "line"

    def extent(self, file: File) -> int:
        """Its length, in whatever its spans count."""
        return file.size

    def step(self, files: Sequence[File]) -> int:
        """The length of a span. Small data gets small ones, so that it can still be divided."""
        return min(max(sum(file.size for file in files) // _LEAST_BLOCKS, _LEAST_BLOCK), _LARGEST_BLOCK)

    def continues(self, file: File, start: int) -> bool:
        """Whether that span is best read after the one before, from the same `Content`."""
        return file.is_gzip and start > 0

    @abc.abstractmethod
    def read(self, content: Content, start: int, stop: int, is_exact: bool) -> Block:
        """If it `is_exact`, a record begins at `start`."""


class Delimited(Format):
    """One whose records lie end to end."""

    @abc.abstractmethod
    def find_start(self, data: bytes) -> int | None:
        """Where a record seems to begin, after the first byte."""

    @abc.abstractmethod
    def find_end(self, data: bytes, least: int, file: File) -> int:
        """The first end of a record from `least` on. Beyond the data, it is how far to read before asking again."""

    @abc.abstractmethod
    def parse(self, data: bytes, file: File, is_first: bool) -> tuple[Sequence[Any], int]:
        """The elements in these whole records, and the units that they take."""

    def read(self, content: Content, start: int, stop: int, is_exact: bool) -> Block:
        begin = start - (not is_exact)
        try:
            data = content.read(begin, stop + _BEYOND)
            if not is_exact:
                if (offset := self.find_start(data)) is None or begin + offset >= stop:
                    return Block(None)
                begin, data = begin + offset, data[offset:]
            data = self.whole_records(content, data, begin, stop, LARGEST_RECORD if is_exact else _LARGEST_BLOCK)
            rows, units = self.parse(data, content.file, not begin)
        except Fault as fault:
            return Block(begin if is_exact else None, fault=(fault.text, fault.unit))
        return Block(begin, begin + len(data), units, begin + len(data) < stop, rows=rows)

    def whole_records(self, content: Content, data: bytes, begin: int, stop: int, most: int = LARGEST_RECORD) -> bytes:
        """The data, which lies at `begin`, up to the end of the last record that begins before `stop`."""
        while (end := self.find_end(data, stop - begin, content.file)) > len(data):
            if begin + end - stop > most:
                raise Fault(
                    f"or a {self.unit} soon after it, is over {LARGEST_RECORD >> 20} MiB long, which is the most for "
                    "one record. Split it, or check that the file is of this kind.",
                    0,
                )
            if not (more := content.read(begin + len(data), begin + end)):
                return data
            data += more
        return data[:end]


def files_named(names: Sequence[str], compression_type: str | None = None) -> list[File]:
    """Without a `compression_type`, the name tells."""
    if compression_type not in (None, "", "GZIP"):
        raise InputError(f'compression_type is {compression_type!r}. Use "GZIP", or leave it out. Unpack other kinds.')

    def look_at(name: str) -> File:
        with storage.explained(f"{name} cannot be read", "Name files that exist. Dataset.list_files takes a pattern"):
            if not (path := storage.as_path(name)).is_file():
                path.stat()
                raise InputError(f"{name} is no ordinary file. For a folder's, give Dataset.list_files a pattern.")
            is_gzip = name.lower().endswith(".gz") if compression_type is None else bool(compression_type)
            return File(path, path.stat().st_size, is_gzip)

    if not names:
        raise InputError("The list of files is empty. Give at least one.")
    with progress.slow_work():
        return list(storage.each(look_at, names)) if any(map(storage.in_bucket, names)) else list(map(look_at, names))


def pipeline_of(files: Sequence[File], form: Format, size: Size = None, most: int | None = None) -> Pipeline:
    """The records of the files, in order. They are known by their names, sizes and first bytes, wherever they lie."""

    def beginning(file: File) -> int:
        with storage.explained(f"{file.path} cannot be read"):
            return zlib.crc32(storage.read_range(file.path, 0, min(file.size // 256 + 256, _LEAST_BLOCK)))

    listed = [(file.path.name, file.size) for file in files], list(map(beginning, files[:_KNOWN_FILES]))
    description = f"{len(files)} file(s) of {sum(file.size for file in files):,} bytes"
    start, choices = (
        _Reading(files, form, min(form.step(files), max(most or _LARGEST_BLOCK, _LEAST_BLOCK))).start,
        (f"the files #{zlib.crc32(repr(listed).encode())}",),
    )
    return Pipeline(start, size, description, choices=choices, talks=True, depth=1)


class _Job(NamedTuple):
    number: int  # of the file
    start: int
    stop: int
    owner: int
    tag: int
    future: "Future[tuple[Any, Sequence[Any]]] | None"


@dataclass(frozen=True)
class _Reading:
    files: Sequence[File]
    form: Format
    step: int

    def start(self, at: Pass, skip: int) -> Iterator[Held]:
        marks = at.landmarks("files")

        def run(state: Any) -> Iterator[Held]:
            number, place, units, count = state or (0, 0, 0, 0)  # the last two within that file
            for job, block in self._blocks(at.share, number, place):
                if job.number != number:
                    number, units, count = job.number, 0, 0
                if block.fault:
                    raise Fault(*block.fault).at(self.files[number], self.form.unit, units)
                marks.mark([number, block.begin, units, count])
                origin, rows = Origin(functools.partial(self._rows, number, block.begin or 0, job.stop)), block.rows
                for index in range(len(rows)):
                    yield Held((number, count + index), rows[index] if job.future else ABSENT, job.owner, origin, index)
                units, count = units + block.units, count + len(rows)

        return marks.resume(run, skip)

    def _blocks(self, share: Share, number: int, place: int) -> Iterator[tuple[_Job, Block]]:
        """From a record's beginning on. Each worker reads its next block while the earlier ones are used."""
        jobs: collections.deque[_Job] = collections.deque()
        upcoming: tuple[int, int] | None = number, place
        latest: tuple[_Job, Content] | None = None

        def submit(number: int, start: int, stop: int, is_exact: bool) -> _Job:
            nonlocal latest
            if latest and latest[0].number == number and self.form.continues(self.files[number], start):
                content, owner, before = latest[1], latest[0].owner, latest[0].future
            else:
                content, owner, before = Content(self.files[number]), share.next_owner(), None
            arguments = share, (tag := share.next_tag()), before, content, start, stop, is_exact
            future = _readers(os.getpid()).submit(self._read, *arguments) if owner == share.rank else None
            latest = _Job(number, start, stop, owner, tag, future), content
            return latest[0]

        def fill(is_exact: bool = False) -> None:
            nonlocal upcoming
            while len(jobs) <= share.count and upcoming and upcoming[0] < len(self.files):
                (number, start), file = upcoming, self.files[upcoming[0]]
                stop = (start // self.step + 1) * self.step
                jobs.append(submit(number, start, stop, is_exact or file.is_gzip or not start))
                upcoming = (number, stop) if stop < self.form.extent(file) else (number + 1, 0)
                upcoming, is_exact = None if file.is_gzip else upcoming, False

        def result(job: _Job) -> Block:
            note, rows = job.future.result() if job.future else (share.receive(job.owner, job.tag)[0], None)
            if note[0] is not None:
                raise error_of(note[0])
            return Block(*note[2:], rows=range(note[1]) if rows is None else rows)  # type: ignore[misc]

        fill(is_exact=True)
        while jobs:
            block = result(job := jobs.popleft())
            number, place = job.number, place if job.number == number else 0
            if self.files[number].is_gzip or place < min(job.stop, self.form.extent(self.files[number])):
                if block.begin != place:
                    block = result(job := submit(number, place, job.stop, True))
                if self.files[number].is_gzip:
                    upcoming = (number + 1, 0) if block.is_last or block.fault else (number, block.end)
                fill()
                yield job, block
                place = block.end
            fill()

    def _read(self, share: Share, tag: int, before: Any, content: Content, *span: Any) -> tuple[Any, Sequence[Any]]:
        if before is not None:
            before.result()
        note: list[Any]
        try:
            with storage.explained(f"{content.file.path} cannot be read"):
                block = self.form.read(content, *span)
            note, rows = [None, len(block.rows), *block[:-1]], block.rows
        except Exception as error:  # The others wait for a word.
            note, rows = [share.failure(error)], ()
        share.tell(tag, note)
        return note, rows

    def _rows(self, number: int, start: int, stop: int) -> Sequence[Any]:
        with storage.explained(f"{self.files[number].path} cannot be read"):
            return self.form.read(Content(self.files[number]), start, stop, True).rows


@functools.cache
def _readers(process: int) -> ThreadPoolExecutor:
    """A forked process needs threads of its own."""
    return ThreadPoolExecutor(8, "instep-files")
