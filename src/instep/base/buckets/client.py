"""The few requests that instep makes of a bucket, with one way to retry them and one error for what cannot be."""

import abc
import contextlib
import errno
import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from instep.base.buckets import jitter
from instep.base.errors import BucketError

PATIENCE_SECONDS = 120.0  # for one request
FIRST_PATIENCE_SECONDS = 45.0  # for a bucket that has never answered
PART_BYTES = 2**24
THREADS = 8
_NOTICE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 2.0  # A lease must be renewed soon after the server is back.
_T = TypeVar("_T")
_U = TypeVar("_U")


class Facts(NamedTuple):
    """Of one object."""

    st_size: int
    st_mtime: float
    version: str  # what a conditional write names

    @property
    def st_mtime_ns(self) -> int:
        return round(self.st_mtime * 1e9)


class Fault(NamedTuple):
    """A failure as HTTP would put it. A library's or a server's own text may quote credentials, and is never shown."""

    status: int
    code: str  # one word


NO_ANSWER, NO_CREDENTIALS, NO_BUCKET, UNKNOWN = -1, -2, -3, -4
Page = tuple[list[tuple[str, Facts | None]], str | None]  # keys, with None for a folder; the next page's token


class Bucket(abc.ABC):
    """Any thread may use it. A missing object is a FileNotFoundError, and any other failure a BucketError."""

    SCHEME: ClassVar[str]
    SETTINGS: ClassVar[tuple[str, ...]]  # the environment variables that choose a server and credentials
    CREDENTIALS: ClassVar[str]  # how to give them
    ENDPOINT: ClassVar[str]  # the variable that names another server

    def __init__(self, name: str) -> None:
        import fsspec.asyn

        jitter.make_private()
        fsspec.asyn.get_loop().set_default_executor(_Pool())  # in which it looks up hosts and reads files
        self.name, self.url = name, f"{self.SCHEME}://{name}"
        self._is_there = False
        self._given_up_at = self._noticed_at = -math.inf

    def check(self, key: str) -> None:
        """Raise if the bucket is missing or the credentials are wrong. Some servers would make it at a write."""
        if not self._is_there:
            self._retried(lambda: self._look(key), key, "list")
            self._is_there = True

    def facts(self, key: str) -> Facts:
        return self._request(lambda: self._facts(key), key, "read")

    def read(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        """All of it, or those of these bytes that it has."""
        try:
            return self._request(lambda: self._read(key, start, stop), key, "read")
        except EOFError:
            return b""

    def write(self, key: str, data: bytes) -> None:
        self._request(lambda: self._write(key, data, None), key, "write")

    def swap(self, key: str, old: bytes | None, new: bytes) -> bool:
        """Write it only if the object is `old`, or for None is missing. Of two that try, the server lets one."""
        try:
            version = "" if old is None else self.facts(key).version
            if old is None or self.read(key) == old:
                self._request(lambda: self._write(key, new, version), key, "write")
                return True
        except (FileExistsError, FileNotFoundError):
            pass
        with contextlib.suppress(FileNotFoundError):  # An attempt whose answer was lost may have done it.
            return self.read(key) == new
        return False

    def upload(self, key: str, source: Path) -> None:
        """The object appears whole or not at all."""
        if source.stat().st_size < 2 * PART_BYTES:
            self.write(key, source.read_bytes())
            return
        self._upload(key, source)

    def download(self, key: str, target: Path, size: int) -> None:
        """Its first `size` bytes."""
        block = PART_BYTES // 2
        with target.open("wb") as file:
            for first in range(0, size, 4 * block):
                starts = range(first, min(first + 4 * block, size), block)
                file.writelines(each(lambda start: self.read(key, start, min(start + block, size)), starts))

    def delete(self, key: str) -> None:
        """It may be missing."""
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda: self._delete(key), key, "delete")

    def list(self, prefix: str, is_deep: bool, page_size: int = 1000) -> Iterator[tuple[str, Facts | None]]:
        """The keys that begin so. Unless it `is_deep`, a folder stands for all in it, and ends in a slash."""
        token = None

        def turn() -> Page:
            return self._page(prefix, is_deep, page_size, token)

        while True:
            keys, token = self._request(turn, prefix, "list")
            yield from keys
            if not token:
                return

    @abc.abstractmethod
    def abort_uploads(self, key: str, is_prefix: bool) -> None:
        """Drop the parts of uploads that never ended, which no listing shows and which are paid for."""

    @abc.abstractmethod
    def _look(self, key: str) -> None:
        """A request that fails for the bucket's absence or for wrong credentials, but not for a lack of rights."""

    @abc.abstractmethod
    def _facts(self, key: str) -> Facts: ...

    @abc.abstractmethod
    def _read(self, key: str, start: int | None, stop: int | None) -> bytes: ...

    @abc.abstractmethod
    def _write(self, key: str, data: bytes, version: str | None) -> None:
        """Only over that version, if one is given. An empty one means no object."""

    @abc.abstractmethod
    def _upload(self, key: str, source: Path) -> None:
        """In parts. Unlike the others, it makes its own `_request`s."""

    @abc.abstractmethod
    def _delete(self, key: str) -> None: ...

    @abc.abstractmethod
    def _page(self, prefix: str, is_deep: bool, size: int, token: str | None) -> Page: ...

    @abc.abstractmethod
    def _fault(self, error: Exception) -> Fault: ...

    def _request(self, attempt: Callable[[], _T], key: str, verb: str) -> _T:
        self.check(key)
        return self._retried(attempt, key, verb)

    def _retried(self, attempt: Callable[[], _T], key: str, verb: str) -> _T:
        patience = PATIENCE_SECONDS if self._is_there else FIRST_PATIENCE_SECONDS
        failed_at, pause = math.inf, 0.05
        while True:
            try:
                result = attempt()
            except Exception as error:  # The libraries have dozens of kinds.
                fault = self._fault(error)
            else:
                self._given_up_at = -math.inf
                return result
            # Credentials that have worked come from a service, which may be out for a while too.
            if not _may_pass(fault) and not (fault.status == NO_CREDENTIALS and self._is_there):
                raise self._error(fault, key, verb)
            now = time.monotonic()
            failed_at = min(failed_at, now)
            # The tidying that follows a failure does not wait all over again.
            if now - failed_at >= patience or now - self._given_up_at < patience / 4:
                self._given_up_at = now
                raise BucketError(
                    f"{self.url} has failed for {patience:.0f} s ({fault.code}). Check the network and the server, "
                    f"and {self.ENDPOINT} if it is set. Then run again."
                )
            if now - failed_at > _NOTICE_SECONDS and now - self._noticed_at > patience:
                self._noticed_at = now
                print(f"instep: {self.url} fails ({fault.code}). Trying for up to {patience:.0f} s.", file=sys.stderr)
            # The global generator is part of what a checkpoint saves.
            time.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _error(self, fault: Fault, key: str, verb: str) -> Exception:
        place = f"{self.url}/{key}"
        if fault.status in (404, 412):
            number = errno.ENOENT if fault.status == 404 else errno.EEXIST
            return OSError(number, os.strerror(number), place)
        if fault.status == 416:
            return EOFError(place)
        if fault.status == NO_BUCKET:
            return BucketError(f"{self.url} does not exist. Create that bucket, or correct its name.")
        if fault.status == NO_CREDENTIALS:
            return BucketError(f"{self.url} needs credentials, and none can be had ({fault.code}). {self.CREDENTIALS}")
        if fault.status in (401, 403):
            return BucketError(
                f"{self.url} refuses the credentials ({fault.code}). They must allow this worker to {verb} {place}. "
                f"{self.CREDENTIALS}"
            )
        return BucketError(
            f"{self.url} cannot {verb} {key or 'its objects'} ({fault.code}). Check the name, the bucket's region and "
            f"quota, and {self.ENDPOINT} if it is set."
        )


class _Pool(ThreadPoolExecutor):
    """It goes on working after Python has closed its pools. A job deletes its backup when all else has ended."""

    def submit(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        if threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):
                return super().submit(function, *args, **kwargs)
        future: Future[_T] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def each(function: Callable[[_T], _U], items: Iterable[_T]) -> list[_U]:
    """Several requests at a time. None is under way any longer when it returns or raises."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    with _Pool(THREADS, "instep-bucket") as pool:
        return list(pool.map(function, items))


def when_dropped(action: Callable[[], object]) -> None:
    """Run a finalizer that may make requests. The collector may have stopped the very thread that serves those."""
    if threading.current_thread().name == "fsspecIO":
        threading.Thread(target=action, name="instep-finalizer", daemon=False).start()
    else:
        action()


def causes(error: BaseException | None) -> Iterator[Any]:
    """The error, and those that a library has wrapped in it."""
    while error is not None:
        yield error
        error = error.__cause__


def _may_pass(fault: Fault) -> bool:
    return fault.status in (NO_ANSWER, 408, 409, 429) or (fault.status >= 500 and fault.status not in (501, 507))
