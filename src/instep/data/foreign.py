"""Positions in data that is not an `instep.data.Dataset`."""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from instep.base.adapters import keras_data
from instep.cluster import progress
from instep.data import elements, randomness
from instep.data.columns import Rows, checksum_of, checksum_of_columns, sample_of
from instep.data.position import Source
from instep.data.witness import OtherData

import jax
import numpy as np


class ArraySource(Source):
    """Arrays that were given to Keras. Their order follows from the number of the epoch."""

    draws_in_step, runs_code = True, False

    def __init__(self, arrays: keras_data.Arrays, columns: Any) -> None:
        self._arrays, self._columns = arrays, columns
        self.description = f"{arrays.rows} rows, in batches of {arrays.order[0]}"

    def sample(self) -> str:
        return sample_of(jax.tree.leaves(self._columns))

    def checksum(self) -> str:
        return checksum_of_columns(jax.tree.leaves(self._columns), self._arrays.order)

    def begin(self) -> int:
        return self.get_state()

    def items(self, ticket: int, skip: int) -> Iterator[Any]:
        return self._arrays.batches(self._columns, Rows, ticket, skip)

    def get_state(self) -> int:
        return keras_data.epoch_of(self._arrays.adapter)

    def set_state(self, state: int, ticket: Any, marks: Any) -> None:
        self._check(marks, ticket)
        keras_data.set_epoch(self._arrays.adapter, state)


class IterableSource(Source):
    """Any iterable. What its earlier passes did to it is hidden, so they are begun again, or a stream's read again."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._is_stream = isinstance(data, Iterator) or not hasattr(data, "__iter__")
        self._counts: list[int] = []  # the items that each pass has given
        self._owed: int | None = None  # the pass that is to be resumed, until it is read
        self.draws_in_step = isinstance(data, Sequence) or keras_data.is_indexed_grain(data)
        self.description, self.makers, self.replays = describe(_length(data)), [data], not self.draws_in_step
        self.settings = self.surroundings.settings()

    def checksum(self) -> str:
        return self._checksum

    @functools.cached_property
    def _checksum(self) -> str:
        leaves = jax.tree.leaves(self._data) if isinstance(self._data, list | tuple) else None
        return "" if leaves is None else f"{checksum_of(map(np.asarray, leaves)):08x}"

    def begin(self) -> dict[str, Any]:
        if self._owed is not None:  # It had no items left, so nobody has asked for one.
            states = self._generator_states()
            with randomness.unchanged(self.generators):
                self._repeat(self._owed, None, must_examine=False)
            self._set_generators(states)
            self._owed = None
        self._counts.append(0)
        return {"number": len(self._counts) - 1, "generators": self._generator_states()}

    def items(self, ticket: dict[str, Any], skip: int) -> Iterator[Any]:
        self._set_generators(ticket["generators"])
        number, self._owed = ticket["number"], None
        rest = self._jump(ticket, skip) if self.draws_in_step else itertools.islice(self._read(ticket), skip, None)
        for self._counts[number], item in enumerate(rest, skip + 1):
            yield item

    def get_state(self) -> dict[str, Any]:
        return {"counts": list(self._counts), "generators": self._generator_states()}

    def set_state(self, state: dict[str, Any], ticket: Any, marks: Any) -> None:
        must_examine = self._check(marks, ticket)
        done, self._counts = len(self._counts), list(state["counts"])
        # A pass that this run has begun, as Keras does to build a model, can be begun again unless it is a stream's.
        if must_examine and self.witness.ticket["number"] < done and not self._is_stream:
            self._repeat(self.witness.ticket["number"], None, must_examine)
        for number in range(done, len(self._counts)):
            self._repeat(number, ticket, must_examine)
        self._set_generators(state["generators"])

    def _repeat(self, number: int, resumed: Any, must_examine: bool) -> None:
        is_resumed = resumed and number == resumed["number"]
        count = self._counts[number] if self._leaves_a_trace(number, resumed) else 1
        if is_resumed:
            self._owed = number
        if must_examine and number == (ticket := self.witness.ticket)["number"]:
            self._set_generators(ticket["generators"])
            start = functools.partial(self._jump, skip=0) if self.draws_in_step else self._read
            self.witness.examine(lambda: start(ticket), self.generators, count)
        elif not (is_resumed or self.draws_in_step):
            with progress.slow_work():
                collections.deque(itertools.islice(self._read(None), count), maxlen=0)

    def _leaves_a_trace(self, number: int, resumed: Any) -> bool:
        """Whether the later passes depend on how far that one was read."""
        return self._is_stream

    def _read(self, ticket: Any) -> Iterator[Any]:
        return iter(self._data) if hasattr(self._data, "__iter__") else _results(self._data)

    def _jump(self, ticket: Any, skip: int) -> Iterator[Any]:
        if isinstance(self._data, Sequence):
            return map(functools.partial(elements.call, self._data.__getitem__), range(skip, len(self._data)))
        return itertools.chain(self._data[skip:] if skip else self._data)

    def _generators(self) -> list[Any]:
        """Those of a PyTorch loader and its samplers."""
        sampler = getattr(getattr(self._data, "batch_sampler", None), "sampler", None)
        found = [getattr(owner, "generator", None) for owner in (self._data, sampler)]
        return [own for own in found if type(own).__module__.startswith("torch")]

    def _generator_states(self) -> list[str]:
        return [randomness.to_text(generator.get_state().numpy()) for generator in self._generators()]

    def _set_generators(self, states: list[str]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(sys.modules["torch"].from_numpy(randomness.from_text(state, "u1")))


class AdapterSource(IterableSource):
    """What Keras makes of a PyDataset, a generator or another library's dataset. Its epoch hooks are repeated too."""

    def __init__(self, adapter: keras_data.DataAdapter) -> None:
        super().__init__(keras_data.data_of(adapter))
        self._adapter, self._is_stream = adapter, self._data is None
        self._hooks: dict[str, Callable[[], None]] = {}
        self._events: list[list[Any]] | None = None  # each hook with the generators before it, and each pass
        self._first_epoch, self._is_begun, self._carried = 0, False, 0
        self.draws_in_step, self.has_threads = keras_data.can_jump(adapter), keras_data.has_threads(adapter)
        self.description, self.replays = describe(adapter.num_batches), not self.draws_in_step
        self.peeked = keras_data.peeked_batches(adapter)

    def record(self) -> None:
        """Keep what a resumed run must repeat, from now on."""
        self._events, self._counts, self._first_epoch = [], [], keras_data.epoch_of(self._adapter)
        self.witness.set_state(None, None)
        self.settings, self._is_told = self.surroundings.settings(), False
        self._carried = keras_data.carried_batches(self._adapter)
        for name in ("on_epoch_begin", "on_epoch_end"):
            self._hooks[name] = getattr(self._adapter, name)
            setattr(self._adapter, name, lambda name=name: self._call(name))

    def begin(self) -> dict[str, Any]:
        ticket = super().begin()
        if self._events is not None:
            self._events.append(["pass", ticket["number"]])
        return {**ticket, "epoch": keras_data.epoch_of(self._adapter)}

    def get_state(self) -> dict[str, Any]:
        own = {"events": list(self._events or ()), "epoch": self._first_epoch, "carried": self._carried}
        return super().get_state() | own

    def can_take(self, state: Any) -> bool:
        return super().can_take(state) and "events" in state

    def set_state(self, state: dict[str, Any], ticket: Any, marks: Any) -> None:
        must_examine = self._check(marks, ticket)
        names = [name for name, _ in state["events"]]
        spans_epochs = names.count("on_epoch_begin") > names.count("pass") or (ticket and names[-1] == "on_epoch_end")
        if marks and spans_epochs and self.has_threads and self._adapter.num_batches:
            raise OtherData(
                "The order of a PyDataset with workers cannot be repeated where steps_per_epoch is less than its length"
            )
        self._counts, self._events, self._first_epoch = list(state["counts"]), list(state["events"]), state["epoch"]
        keras_data.set_epoch(self._adapter, self._first_epoch)
        self._carried = state.get("carried", self._carried)
        keras_data.carry_batches(self._adapter, self._carried)
        for name, detail in self._events:
            if name == "pass":
                self._repeat(detail, ticket, must_examine)
                continue
            if detail is not None:
                randomness.set_state(detail, self.generators)
            self._hooks[name]()
            self._is_begun = name == "on_epoch_begin"
            if not self._is_begun:
                keras_data.carry_batches(self._adapter, self._carried)
        self._set_generators(state["generators"])

    def _leaves_a_trace(self, number: int, resumed: Any) -> bool:
        """The batches that a pass begins with may be the end of the one before."""
        following = resumed["number"] if resumed else len(self._counts)
        return self._is_stream or (bool(self._carried) and number == following - 1)

    def _call(self, name: str) -> None:
        is_done, self._is_begun = self._is_begun and name == "on_epoch_begin", False
        if not is_done and self._events is not None:
            before, is_as_it_was = randomness.get_state(self.generators), self.settings == self.surroundings.settings()
            self._hooks[name]()
            if is_as_it_was:  # Hooks are repeated.
                self.settings = self.surroundings.settings()
            self._events.append([name, None if before == randomness.get_state(self.generators) else before])

    def _read(self, ticket: Any) -> Iterator[Any]:
        return itertools.chain(self._adapter.get_jax_iterator())

    def _jump(self, ticket: Any, skip: int) -> Iterator[Any]:
        return itertools.chain(keras_data.moved(self._adapter, ticket["epoch"], skip).get_jax_iterator())


def describe(batches: int | None) -> str:
    """The description of data of which only the length is known."""
    return "data of unknown length" if batches is None else f"{batches} batches"


def _length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # tf.data and PyTorch have a len() that may not know
        return None


def _results(function: Callable[[], Any]) -> Iterator[Any]:
    while True:
        try:
            element = function()
        except StopIteration:
            return
        yield element
