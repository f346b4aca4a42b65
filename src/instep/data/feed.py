"""Carry the batches of any Keras input to the replicas, and check that all workers hold the same ones."""

import collections
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from instep.adapters import keras_data
from instep.cluster.peers import Peers
from instep.data.columns import Column, Rows, fingerprint
from instep.data.dataset import shuffles_of
from instep.data.keras_input import ENDLESS, NO_ROWS, DatasetAdapter, has_rows, read_whole, rows_in
from instep.errors import InputError
from instep.replica.placement import Placement

import jax
import numpy as np


class Placed(NamedTuple):
    """A global batch on the devices."""

    data: Any
    rows: int
    split: tuple[bool, ...]  # for each array: spread by rows and padded, or else whole on every replica


class Batches:
    """One pass. A step takes placed batches; plain iteration gives host batches, from which Keras builds a model."""

    def __init__(self, batches: Iterator[Any], placement: Placement) -> None:
        self._batches = batches
        self._placement = placement
        self._ready: collections.deque[Placed] = collections.deque()
        # A copy to an accelerator can run beside the step before it. The CPU has no copy to hide.
        self._depth = 1 if placement.devices[0].platform == "cpu" else 2

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        return read_whole(next(self._batches))

    def take(self, split: bool) -> Placed | None:
        """The next batch, spread over the replicas if `split`. None is the end of the data."""
        while len(self._ready) < self._depth and (batch := next(self._batches, None)) is not None:
            self._ready.append(self._place(batch, split))
        return self._ready.popleft() if self._ready else None

    def _place(self, batch: Any, split: bool) -> Placed:
        rows = rows_in(batch)
        leaves, structure = jax.tree.flatten(batch)
        flags = tuple(split and has_rows(leaf) and len(leaf) == rows for leaf in leaves)
        placed = [
            self._placement.split_rows(_reader(leaf), rows)
            if flag
            else self._placement.replicate(_checked(np.array(read_whole(leaf))))
            for leaf, flag in zip(leaves, flags, strict=True)
        ]
        return Placed(jax.tree.unflatten(structure, placed), rows, flags)


def check_validation_data(data: Any, steps: int | None) -> None:
    """Refuse now what Keras would refuse after an epoch of training. To look at a generator would use it up."""
    if data is not None and not isinstance(data, types.GeneratorType):
        _check_length(keras_data.adapter_for(data, steps), steps)


def open_input(adapter: Any, steps: int | None, placement: Placement, peers: Peers) -> Callable[[], Batches]:
    """Check a Keras data adapter, and return the function that starts a pass over it."""
    _check_length(adapter, steps)
    if arrays := keras_data.Arrays.inside(adapter):
        columns = arrays.columns(lambda read: Column(read, arrays.rows))
        if peers.count > 1:
            plan = f"in batches of {arrays.order[0]}, shuffle={arrays.order[1]}, steps={steps}"
            _compare(peers, "the arrays", [*(column.fingerprint for column in jax.tree.leaves(columns)), plan])
        return lambda: Batches(arrays.batches(columns, Rows), placement)

    own = isinstance(adapter, DatasetAdapter)
    shuffles = shuffles_of(adapter.dataset) if own else ()
    offers = peers.gather(
        "the start of a dataset", [adapter.num_batches, steps, [[s.seed, s.passes] for s in shuffles]]
    )
    _require_equal(peers, "the dataset", [[f"{count} batches", f"steps={limit}"] for count, limit, _ in offers])
    for shuffle, state in zip(shuffles, offers[0][2], strict=False):
        shuffle.seed, shuffle.passes = state
    passes = 0

    def one_pass() -> Iterator[Any]:
        nonlocal passes
        passes += 1
        yield from agreed(adapter.unread_batches() if own else adapter.get_jax_iterator(), peers, passes == 1)

    return lambda: Batches(one_pass(), placement)


def agreed(batches: Any, peers: Peers, must_have_rows: bool = False) -> Iterator[Any]:
    """The batches on the host, each compared with the other workers' before it is used."""
    number = 0
    for number, batch in enumerate(batches, 1):
        batch = jax.tree.map(_on_host, batch, is_leaf=lambda leaf: hasattr(leaf, "shape"))
        if peers.count > 1:
            leaves = jax.tree.leaves(batch)
            prints = [leaf.fingerprint if isinstance(leaf, Rows) else fingerprint(leaf) for leaf in leaves]
            _compare(peers, f"batch {number}", prints)
        yield batch
    _compare(peers, f"batch {number + 1}", ["the end of its data"])
    if must_have_rows and not number:
        raise InputError(NO_ROWS)


def _check_length(adapter: Any, steps: int | None) -> None:
    if not steps and keras_data.is_endless(adapter):
        raise InputError(ENDLESS)
    if adapter.num_batches == 0:
        raise InputError(NO_ROWS)


def _on_host(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Rows) else _numeric(keras_data.dense(leaf))


def _reader(leaf: Rows | np.ndarray) -> Callable[[int, int], Any]:
    if isinstance(leaf, Rows):
        return lambda start, stop: _checked(leaf.read(start, stop))
    # A generator may refill its array while the step that reads it is still waiting to run.
    return lambda start, stop: _checked(leaf[start:stop].copy())


def _checked(array: np.ndarray) -> Any:
    return keras_data.keep_wide_types(_numeric(array))


def _numeric(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "OUSM":
        raise InputError(f"Expected numbers in a batch, received {array.dtype} values. Convert them before the model.")
    return array


def _compare(peers: Peers, what: str, prints: list[str]) -> None:
    _require_equal(peers, what, peers.gather("a batch of data", prints))


def _require_equal(peers: Peers, what: str, prints: list[list[str]]) -> None:
    for name, theirs in zip(peers.names, prints, strict=True):
        if theirs != prints[0]:
            pairs = zip([*prints[0], "nothing more"], [*theirs, "nothing more"], strict=False)
            first, second = next(pair for pair in pairs if pair[0] != pair[1])
            raise InputError(
                f"The workers' data differ at {what}: {peers.names[0]} has {first}, and {name} has {second}. "
                "Every worker must be given the same global batches in the same order, and takes its own rows of each. "
                "The usual cause is a shuffle or an augmentation without a seed: call keras.utils.set_random_seed "
                "(and torch.manual_seed for a DataLoader) before making the data, and do not shard it by worker."
            )
