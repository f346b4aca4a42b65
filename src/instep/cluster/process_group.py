"""Keep the workers of a job in step, and turn a missing one into an error.

The workers talk in rounds. Each gives one message to a round, saying where it is in the program. A worker that fails
gives its error instead, so the others raise at once and the next round starts level.

A round has log2(workers) stages, in each of which a worker hands all the messages that it has to one other. Only raw
bytes and errors go straight to every worker.
"""

import contextlib
import itertools
import json
import os
import sys
import threading
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from instep.base.errors import ClusterError, PeerError
from instep.cluster import progress
from instep.cluster.channel import GONE, Channel, Mailbox, Message
from instep.cluster.wire import Wire

_ROUND, _FAILED, _WROTE, _STAGE, _BYTES = "round", "failed", "wrote", "stage", "bytes"
_ASK, _CAME = "ask", "came"  # to say when this worker is beyond a round, and that answer
_ANSWER_SECONDS = 1.0
_EXIT = "the end of the program"
_GRACE_SECONDS = 15.0


class ProcessGroup:
    """A job of one worker, which agrees with itself. `ConnectedGroup` is the job of many."""

    names: Sequence[str] = ("worker 0",)
    rank = 0
    timeout: float | None = None
    ranks: Mapping[tuple[str, int], int] = types.MappingProxyType({})  # by platform and JAX's index of a process
    has_lost_one = False  # whether another worker's process has ended

    @property
    def count(self) -> int:
        """The number of workers."""
        return len(self.names)

    @property
    def is_chief(self) -> bool:
        """Whether this worker writes the files and draws the progress."""
        return self.rank == 0

    def gather(self, place: str, value: Any = None) -> list[Any]:
        """Every worker's JSON `value`, in rank order. All must be at the same `place` in the program."""
        return [value]

    def exchange(
        self, place: str, value: Any, data: bytes, to: Container[int] | None = None
    ) -> list[tuple[Any, bytes]]:
        """As `gather`, with raw bytes beside each value. Given `to`, only those ranks get the others' bytes."""
        return [(value, data)]

    @contextlib.contextmanager
    def waiting_at_most(self, seconds: float | None) -> Iterator[None]:
        """A block with a timeout of its own. None or 0 keeps the job's."""
        outer = self.timeout
        self.timeout = seconds or outer
        try:
            yield
        finally:
            self.timeout = outer

    def open_mailbox(self, place: str, value: Any = None) -> tuple[Mailbox | None, list[Any]]:
        """As `gather`, with a box for messages to and from the others. A worker that is alone needs none."""
        return None, [value]

    def all_came(self, place: str, takes_turns: bool = False, kind: str | None = None) -> bool:
        """Whether all workers are at `place`. If not, the others wait while this one does that work alone.

        A side thread, such as one that prepares batches, always works alone: threads run in no agreed order.
        One that `takes_turns` with the main thread is no side thread.
        With a `kind` of work, it waits for those that are doing work of another kind alone.
        """
        return True

    def is_side_thread(self) -> bool:
        """Whether another thread than this one speaks for the worker."""
        return False

    @contextlib.contextmanager
    def joint_work(self) -> Iterator[None]:
        """A stretch in which the others depend on this worker, and must hear of its error."""
        yield

    def write_once(self, path: str, write: Callable[[], None]) -> None:
        """Call `write`, unless the chief writes the same `path`. Either way, return when the file is complete."""
        write()


class ConnectedGroup(ProcessGroup):
    """The workers at the other ends of `links`."""

    def __init__(self, names: Sequence[str], rank: int, links: Mapping[int, Wire]) -> None:
        self.names = names
        self.rank = rank
        self._round = 0
        self._depth = 0
        self._told: BaseException | None = None  # the error that needs no further announcement
        self._broken = False
        self._pid = os.getpid()
        self._speaker = threading.current_thread()  # the thread that last began joint work
        self._written: dict[str, int] = {}  # the round in which the chief wrote each path
        self._reached = dict.fromkeys(links, 0)  # the latest round that each has answered with
        self._asking: dict[int, int] = {}  # the workers that wait to hear that this one is beyond a round
        self._changed = threading.Condition()
        self._channel = Channel(links, self._watch)

    def gather(self, place: str, value: Any = None) -> list[Any]:
        return [message.body["value"] for message in self._meet(place, value)]

    def exchange(
        self, place: str, value: Any, data: bytes, to: Container[int] | None = None
    ) -> list[tuple[Any, bytes]]:
        return [(message.body["value"], message.data) for message in self._meet(place, value, data, to)]

    def open_mailbox(self, place: str, value: Any = None) -> tuple[Mailbox | None, list[Any]]:
        box = self._channel.open_mailbox(self.names, self.rank, self.timeout)
        box.addresses, values = zip(*self.gather(place, [box.number, value]), strict=True)
        return box, list(values)

    def all_came(self, place: str, takes_turns: bool = False, kind: str | None = None) -> bool:
        if self.is_side_thread() and not takes_turns:
            return False
        while True:
            others = [m.body for m in self._exchange(place, kind, optional=True) if m.body["place"] != place]
            if not (kind and others) or not all(body["optional"] and body["value"] != kind for body in others):
                return not others

    @contextlib.contextmanager
    def joint_work(self) -> Iterator[None]:
        if not self._depth:
            self._speaker = threading.current_thread()
        self._depth += 1
        try:
            yield
        except BaseException as error:
            if error is not self._told:
                self._told = error
                self._advance()
                summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
                self._channel.send(Message(_FAILED, {"round": self._round, "error": summary}))
            raise
        finally:
            self._depth -= 1

    def write_once(self, path: str, write: Callable[[], None]) -> None:
        self._written = {known: when for known, when in self._written.items() if when == self._round}
        if path in self._written:
            self.all_came(f"saving {path} again")  # A slower worker may still be reading the last version.
        if self.is_chief:
            write()
            self._channel.send(Message(_WROTE, {"round": self._round, "path": path}))
        elif not self._chief_wrote(path):
            write()
            return
        self._written[path] = self._round

    def is_side_thread(self) -> bool:
        return self._speaker is not threading.current_thread() and self._speaker.is_alive()

    def _chief_wrote(self, path: str) -> bool:
        """Wait for the chief's next move, and say whether it was to write `path`."""
        self._channel.send(Message(_ASK, {"round": self._round}), [0])
        while True:
            message = self._wait_for(0)
            if message.kind == _WROTE and message.body["round"] == self._round:
                self._channel.drop(0)
                if message.body["path"] == path:
                    return True
            elif message.kind == GONE or message.body["round"] > self._round:
                return False
            else:
                self._channel.drop(0)

    def leave(self) -> None:
        """At exit, stay until all are done, since JAX ends a job that loses a process. A failed worker goes at once."""
        if os.getpid() != self._pid:
            return
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        self.timeout = None
        while not (crashed or self._broken):
            try:
                if all(message.body["place"] == _EXIT for message in self._exchange(_EXIT)):
                    return
            except PeerError as error:
                if self._broken:
                    print(f"instep: {error}", file=sys.stderr)
        exit_now()

    def _meet(
        self, place: str, value: Any = None, data: bytes = b"", to: Container[int] | None = None
    ) -> list[Message]:
        while True:
            messages = self._exchange(place, value, data, to=to)
            if any(message.body["optional"] for message in messages):
                continue  # Someone is doing work alone, and comes here afterwards.
            for name, message in zip(self.names, messages, strict=True):
                if message.body["place"] != place:
                    self._raise(
                        ClusterError(
                            f"The workers are out of step: {self.names[self.rank]} is at {place}, and {name} is at "
                            f"{message.body['place']}. Every worker must make the same distributed calls, with the "
                            "same arguments, in the same order; do not put them under `if strategy.is_chief`."
                        )
                    )
            return messages

    def _exchange(
        self, place: str, value: Any = None, data: bytes = b"", optional: bool = False, to: Container[int] | None = None
    ) -> list[Message]:
        self._advance()
        others = (
            [rank for rank in range(self.count) if rank != self.rank and (to is None or rank in to)] if data else []
        )
        self._channel.send(Message(_BYTES, {"round": self._round}, data), others)
        readers = others if to is not None else bool(data)
        body = {"place": place, "value": value, "optional": optional, "readers": readers}
        datas = {self.rank: data}
        texts = self._all_gather(json.dumps([_ROUND, body]), datas)
        decoded = {text: json.loads(text) for text in set(texts)}
        known = list(map(decoded.__getitem__, texts))
        known[self.rank] = _ROUND, body
        if failed := [(rank, Message(*entry)) for rank, entry in enumerate(known) if entry and entry[0] != _ROUND]:
            self._broken |= any(message.kind == GONE for _, message in failed)
            self._raise(PeerError(self._describe(*failed[0])))
        for rank, (_, body) in enumerate(known):
            is_due = rank not in datas and (body["readers"] is True or self.rank in (body["readers"] or ()))
            if is_due and (message := self._take(rank, _BYTES, datas)).kind != _BYTES:
                self._broken |= message.kind == GONE
                self._raise(PeerError(self._describe(rank, message)))
        return [Message(kind, body, datas.get(rank, b"")) for rank, (kind, body) in enumerate(known)]

    def _all_gather(self, text: str, datas: dict[int, bytes]) -> list[str]:
        """Each worker's JSON. A failure takes the place of its own, and null that of those which it was to hand on."""
        known = [text]  # of this worker and of the next ones
        while (distance := len(known)) < self.count:
            count = min(distance, self.count - distance)
            runs = [(own, len(list(same))) for own, same in itertools.groupby(known[:count])]
            self._channel.send(
                Message(_STAGE, {"round": self._round, "runs": runs}), [(self.rank - distance) % self.count]
            )
            kind, body, _ = self._take((self.rank + distance) % self.count, _STAGE, datas)
            for own, times in body["runs"] if kind == _STAGE else [(json.dumps([kind, body]), 1), ("null", count - 1)]:
                known += [own] * times
        return known[-self.rank :] + known[: -self.rank]

    def _advance(self) -> None:
        with self._changed:
            self._round += 1
        self._answer()

    def _answer(self) -> None:
        with self._changed:
            due = [rank for rank, number in self._asking.items() if number < self._round]
            self._asking = {rank: number for rank, number in self._asking.items() if rank not in due}
        self._channel.send(Message(_CAME, {"round": self._round}), due)

    def _take(self, rank: int, kind: str, datas: dict[int, bytes]) -> Message:
        """A worker's message of that kind in this round, or its failure. Any bytes of the round go to `datas`."""
        while (message := self._wait_for(rank)).kind != GONE:
            if message.kind == _FAILED and message.body["round"] > self._round:  # It was interrupted in this one.
                break
            self._channel.drop(rank)
            if message.body["round"] == self._round:
                datas.update({rank: message.data} if message.kind == _BYTES else {})
                if message.kind in (kind, _FAILED):
                    break
        return message

    def _wait_for(self, rank: int) -> Message:
        with progress.waiting():
            message = self._channel.peek(rank, self.timeout)
            late = rank if message is not None or self.count == 2 else self._absent(rank)
        if message is None:
            self._broken = True
            raise ClusterError(
                f"{self.names[late]} did not answer within {self.timeout:g} s. See what it is doing, or raise "
                "CommunicationOptions(timeout_seconds=...)."
            )
        return message

    def _absent(self, suspect: int) -> int:
        """A worker that has not come to this round. The `suspect` may only be waiting for it too."""
        self._channel.send(Message(_ASK, {"round": self._round - 1}))

        def absent() -> list[int]:
            return [rank for rank, number in self._reached.items() if number < self._round]

        with self._changed:
            self._changed.wait_for(lambda: not absent(), _ANSWER_SECONDS)
            return suspect if suspect in absent() else min(absent(), default=suspect)

    def _raise(self, error: ClusterError) -> NoReturn:
        """Raise an error that the whole round shares."""
        self._told = error
        raise error

    def _describe(self, rank: int, message: Message) -> str:
        if message.kind == GONE:
            return f"{self.names[rank]} has gone. Its own output has the cause."
        return f"{self.names[rank]} failed with {message.body['error']}"

    def _watch(self, rank: int, message: Message) -> bool:
        """A device collective cannot be interrupted, so end a worker that is left waiting in one."""
        if message.kind in (_ASK, _CAME):
            with self._changed:
                (self._asking if message.kind == _ASK else self._reached)[rank] = message.body["round"]
                self._changed.notify_all()
            if message.kind == _ASK:  # The thread that receives must never wait to send.
                threading.Thread(target=self._answer, daemon=True).start()
        if message.kind not in (_FAILED, GONE):
            return message.kind != _ASK
        self.has_lost_one |= message.kind == GONE
        self._reached[rank] = sys.maxsize if message.kind == GONE else message.body["round"]

        def end_if_stuck() -> None:
            if self._depth and (message.kind == GONE or self._round < message.body["round"]):
                print(f"instep: stopping, because {self._describe(rank, message)}", file=sys.stderr)
                exit_now()

        timer = threading.Timer(_GRACE_SECONDS, end_if_stuck)
        timer.daemon = True
        timer.start()
        return True


def exit_now(code: int = 1) -> NoReturn:
    """Exit without JAX's shutdown, which waits minutes for workers that will not come."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
