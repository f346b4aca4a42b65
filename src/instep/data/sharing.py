"""Send elements between the workers that share a pass. They travel as JSON and raw bytes, never as code."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.base.errors import InputError, PeerError
from instep.cluster.channel import Mailbox
from instep.data.elements import Padded
from instep.data.refs import ABSENT, helds_in

import numpy as np


class Share:
    """One worker's part in a pass. All take the same turns and tags, since they move the same references."""

    def __init__(self, mailbox: Mailbox | None = None, talks: bool = False) -> None:
        self._mailbox, self.is_busy = mailbox, talks and mailbox is not None  # whether a reference may need bringing
        self.rank, self.count = (mailbox.rank, mailbox.count) if mailbox else (0, 1)
        self.others = [rank for rank in range(self.count) if rank != self.rank]
        self.next_owner: Callable[[], int] = itertools.cycle(range(self.count)).__next__
        self.next_tag: Callable[[], int] = itertools.count().__next__

    def send(self, rank: int, tag: int, note: Any, elements: Sequence[Any] = ()) -> None:
        """Any thread may. `note` is JSON."""
        assert self._mailbox is not None
        outlines, data = pack(elements)
        self._mailbox.post(rank, tag, [note, outlines], data)

    def receive(self, rank: int, tag: int) -> tuple[Any, list[Any]]:
        """Wait for what that worker sends. An element that cannot travel is ABSENT."""
        assert self._mailbox is not None
        (note, outlines), data = self._mailbox.collect(rank, tag, error_of)
        return note, unpack(outlines, data)

    def tell(self, tag: int, note: Any) -> None:
        """Send a note to all the others."""
        for rank in self.others:
            self.send(rank, tag, note)

    def bring(self, refs: Sequence[Any]) -> None:
        """Give each worker the elements that its reference needs, and that another holds."""
        if not self.is_busy:
            return
        tag = self.next_tag()
        for rank in self.others:
            if values := [held.value for held in helds_in(refs[rank]) if held.owner == self.rank]:
                self.send(rank, tag, None, values)
        wanted = list(helds_in(refs[self.rank]))
        for owner in {held.owner for held in wanted if held.owner not in (None, self.rank)}:
            theirs = (held for held in wanted if held.owner == owner)
            for held, value in zip(theirs, self.receive(owner, tag)[1], strict=True):
                held.value = held.value if value is ABSENT else value

    def close(self, error: Exception | None = None) -> None:
        """This worker sends no more."""
        if self._mailbox is not None:
            self._mailbox.close(error and self.failure(error))

    def failure(self, error: BaseException) -> list[Any]:
        """An error as JSON."""
        if isinstance(error, InputError):
            return [True, str(error)]
        return [False, f"The dataset of worker {self.rank} failed with {type(error).__name__}: {error}"]


def error_of(failure: Sequence[Any]) -> Exception:
    """What a worker raises for another's `failure`. Bad data is the same error on all."""
    return InputError(failure[1]) if failure[0] else PeerError(failure[1])


def pack(elements: Sequence[Any]) -> tuple[list[Any], bytes]:
    """An outline of each, and the bytes of their arrays."""
    outlines, chunks = list[Any](), list[bytes]()
    for element in elements:
        count = len(chunks)
        try:
            outlines.append(_outline(element, chunks))
        except TypeError:
            outlines.append(["absent"])
            del chunks[count:]
    return outlines, b"".join(chunks)


def unpack(outlines: Sequence[Any], data: bytes) -> list[Any]:
    """The elements that `pack` got."""
    view, end = memoryview(data), 0

    def take(size: int) -> memoryview:
        nonlocal end
        end += size
        return view[end - size : end]

    def each(parts: Any) -> Iterator[Any]:
        return map(build, parts)

    def build(outline: Any) -> Any:
        if type(outline) is not list:
            return outline
        kind = outline[0]
        if kind in ("array", "scalar"):
            dtype, shape = np.dtype(outline[1]), outline[2]
            array = np.frombuffer(take(dtype.itemsize * math.prod(shape)), dtype).reshape(shape)
            return array[()] if kind == "scalar" else array.copy()
        if kind == "dict":
            return dict(zip(outline[1], each(outline[2]), strict=True))
        if kind == "objects":
            return np.fromiter(each(outline[2]), object, len(outline[2])).reshape(outline[1])
        if kind in ("tuple", "padded"):
            return tuple(each(outline[1])) if kind == "tuple" else Padded(*each(outline[1]))
        return bytes(take(outline[1])) if kind == "bytes" else np.str_(outline[1]) if kind == "text" else ABSENT

    return list(each(outlines))


def _outline(value: Any, chunks: list[bytes]) -> Any:
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind is bytes:
        chunks.append(value)
        return ["bytes", len(value)]
    if kind is np.str_:
        return ["text", str(value)]
    if kind is tuple or kind is Padded:
        parts = value if kind is tuple else (value.array, value.value)
        return ["tuple" if kind is tuple else "padded", [_outline(own, chunks) for own in parts]]
    if kind is dict and all(type(key) in (str, int) for key in value):
        return ["dict", list(value), [_outline(own, chunks) for own in value.values()]]
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.fields or not value.dtype.itemsize:
        raise TypeError
    if value.dtype.hasobject:
        return ["objects", value.shape, [_outline(own, chunks) for own in value.flat]]
    chunks.append(value.tobytes())
    dtype = value.dtype.name if value.dtype.kind == "V" else value.dtype.str
    return ["array" if isinstance(value, np.ndarray) else "scalar", dtype, value.shape]
