"""Rounds, in which every worker gets one message of every other.

A round has log2(workers) stages, in each of which a worker hands all the messages that it has to one other. Only raw
bytes and failures go straight to every worker.
"""

import itertools
import json
import sys
import threading
from collections.abc import Callable, Container, Mapping
from typing import Any

from instep.cluster import progress
from instep.cluster.channel import GONE, Channel, Message
from instep.cluster.wire import Wire

ROUND, FAILED = "round", "failed"
_STAGE, _BYTES = "stage", "bytes"
_ASK, _CAME = "ask", "came"  # to say when this worker is beyond a round, and that answer
_ANSWER_SECONDS = 1.0


class Silent(Exception):
    """The time has run out, for want of this worker."""

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.rank = rank


class Rounds:
    """`on_loss` hears at once of a worker that has failed or gone. Every message's body has its sender's "round"."""

    def __init__(self, rank: int, links: Mapping[int, Wire], on_loss: Callable[[int, Message], None]) -> None:
        self.number = 0
        self._rank, self._count, self._on_loss = rank, len(links) + 1, on_loss
        self._reached = dict.fromkeys(links, 0)  # the latest round in which each is known to have been
        self._asking: dict[int, int] = {}  # the workers that wait to hear that this one is beyond a round
        self._changed = threading.Condition()
        self.channel = Channel(links, self._watch)

    def exchange(
        self, body: dict[str, Any], data: bytes, to: Container[int] | None, timeout: float | None
    ) -> dict[int, Message]:
        """By rank, each worker's message, with its bytes if they are `to` this one. Or else the failures alone."""
        self._advance()
        ranks = range(self._count) if data else ()
        others = [rank for rank in ranks if rank != self._rank and (to is None or rank in to)]
        self.channel.send(Message(_BYTES, {"round": self.number}, data), others)
        body, datas = body | {"readers": bool(data) if to is None else others}, {self._rank: data}
        texts = self._all_gather(json.dumps([ROUND, body]), datas, timeout)
        decoded = {text: json.loads(text) for text in set(texts)}
        known = list(map(decoded.__getitem__, texts))
        known[self._rank] = ROUND, body
        if failures := {rank: Message(*entry) for rank, entry in enumerate(known) if entry and entry[0] != ROUND}:
            return failures
        for rank, (_, body) in enumerate(known):
            is_due = rank not in datas and (body["readers"] is True or self._rank in (body["readers"] or ()))
            if is_due and (message := self._take(rank, _BYTES, datas, timeout)).kind != _BYTES:
                return {rank: message}
        return {rank: Message(kind, body, datas.get(rank, b"")) for rank, (kind, body) in enumerate(known)}

    def fail(self, error: str) -> None:
        """Give that to the next round, and do not wait for it."""
        self._advance()
        self.channel.send(Message(FAILED, {"round": self.number, "error": error}))

    def next_move(self, rank: int, kind: str, timeout: float | None) -> Message | None:
        """A message of that kind which the worker sends before the next round, or None once it has gone on to that."""
        self.channel.send(Message(_ASK, {"round": self.number}), [rank])
        while (message := self._wait_for(rank, timeout)).kind != GONE and message.body["round"] <= self.number:
            self.channel.drop(rank)
            if message.kind == kind and message.body["round"] == self.number:
                return message
        return None

    def _all_gather(self, text: str, datas: dict[int, bytes], timeout: float | None) -> list[str]:
        """Each worker's JSON. A failure takes the place of its own, and null that of those which it was to hand on."""
        known = [text]  # of this worker and of the next ones
        while (distance := len(known)) < self._count:
            count, target = min(distance, self._count - distance), (self._rank - distance) % self._count
            runs = [(own, len(list(same))) for own, same in itertools.groupby(known[:count])]
            self.channel.send(Message(_STAGE, {"round": self.number, "runs": runs}), [target])
            kind, body, _ = self._take((self._rank + distance) % self._count, _STAGE, datas, timeout)
            for own, times in body["runs"] if kind == _STAGE else [(json.dumps([kind, body]), 1), ("null", count - 1)]:
                known += [own] * times
        return known[-self._rank :] + known[: -self._rank]

    def _take(self, rank: int, kind: str, datas: dict[int, bytes], timeout: float | None) -> Message:
        """A worker's message of that kind in this round, or its failure. Any bytes of the round go to `datas`."""
        while (message := self._wait_for(rank, timeout)).kind != GONE:
            if message.kind == FAILED and message.body["round"] > self.number:  # It was interrupted in this one.
                break
            self.channel.drop(rank)
            if message.body["round"] == self.number:
                datas.update({rank: message.data} if message.kind == _BYTES else {})
                if message.kind in (kind, FAILED):
                    break
        return message

    def _wait_for(self, rank: int, timeout: float | None) -> Message:
        with progress.waiting():
            if (message := self.channel.peek(rank, timeout)) is None:
                raise Silent(rank if self._count == 2 else self._absent(rank))
        return message

    def _absent(self, suspect: int) -> int:
        """A worker that has not come to this round. The `suspect` may only be waiting for it too."""
        self.channel.send(Message(_ASK, {"round": self.number - 1}))

        def absent() -> list[int]:
            return [rank for rank, number in self._reached.items() if number < self.number]

        with self._changed:
            self._changed.wait_for(lambda: not absent(), _ANSWER_SECONDS)
            return suspect if suspect in absent() else min(absent(), default=suspect)

    def _advance(self) -> None:
        with self._changed:
            self.number += 1
        self._answer()

    def _answer(self) -> None:
        with self._changed:
            due = [rank for rank, number in self._asking.items() if number < self.number]
            self._asking = {rank: number for rank, number in self._asking.items() if rank not in due}
        self.channel.send(Message(_CAME, {"round": self.number}), due)

    def _watch(self, rank: int, message: Message) -> bool:
        if message.kind in (_ASK, _CAME, FAILED, GONE):
            with self._changed:
                number = sys.maxsize if message.kind == GONE else message.body["round"]
                (self._asking if message.kind == _ASK else self._reached)[rank] = number
                self._changed.notify_all()
        if message.kind == _ASK:  # The thread that receives must never wait to send.
            threading.Thread(target=self._answer, daemon=True).start()
        elif message.kind in (FAILED, GONE):
            self._on_loss(rank, message)
        return message.kind != _ASK
