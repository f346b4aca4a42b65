"""Find out which arrays of a call of a Keras object hold rows of the batch, and how many each replica has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from instep.base.adapters import jax_tracing
from instep.base.errors import InputError
from instep.base.host_arrays import is_typed_key
from instep.engine.keras_calls.arguments import Rows
from instep.engine.replicas.backend import Parts, all_same
from instep.engine.replicas.threads import ReplicaThread

import keras
import numpy as np


class _Told(NamedTuple):
    """What the replicas know of one array."""

    sizes: list[tuple[int, ...]]  # for each dimension, on each replica
    is_same: bool
    is_constant: bool  # All its rows are equal, as in a mask of ones.


def first_guess(thread: ReplicaThread, arrays: Sequence[Any]) -> Rows:
    """Every array has its rows first. All replicas guess alike, and so agree on whether they have to meet."""
    return estimate(thread, arrays)._replace(dimensions=tuple(0 if _may_hold_rows(array) else None for array in arrays))


def estimate(thread: ReplicaThread, arrays: Sequence[Any]) -> Rows:
    """The rows as far as one replica can tell: it takes the others' to be in proportion to their batches."""
    first, batch = next(filter(_may_hold_rows, arrays), None), thread.batch_rows
    size, own = 1 if first is None else len(first), batch[thread.ids[0]] if batch else 0
    dimensions = tuple(0 if _may_hold_rows(array) and len(array) == size else None for array in arrays)
    primal = jax_tracing.primal(first)
    if (
        batch
        and jax_tracing.is_traced(primal)
        and thread.backend.is_known_to_be_shared(primal)
        and not _is_constant(primal)
    ):
        return Rows((None,) * len(arrays), batch)
    if first is None or batch is None or size == own:
        return Rows(dimensions, batch if batch and first is not None else (size,) * thread.group.size)
    if size == sum(batch) or thread.backend.is_known_to_be_shared(primal):
        return Rows((None,) * len(arrays), batch)
    if own and own in first.shape[1:2] and size % own:  # The steps of a sequence come first.
        return Rows(tuple(1 if array.shape[:2] == first.shape[:2] else None for array in arrays), batch)
    is_folded = own and not size % own
    return Rows(dimensions, tuple(count * size // own for count in batch) if is_folded else (size,) * thread.group.size)


def choices(thread: ReplicaThread, owner: Any, arrays: Sequence[Any]) -> list[Rows]:
    """Meet the others, and list the ways in which the arrays may hold rows, the likeliest first.

    With none, they are no pieces of one batch.
    """
    batch, told = thread.batch_rows, _survey(thread, type(owner).__name__, arrays)
    if any(_is_key(array) and not facts.is_same for array, facts in zip(arrays, told, strict=True)):
        return []
    own = [index for index, facts in enumerate(told) if _may_hold_rows(arrays[index]) and not facts.is_same]
    if not own:
        # Equal pieces of a batch may hold equal values, and so may a table of that length.
        fitting = [index for index, facts in enumerate(told) if facts.sizes[:1] == [batch]]
        has_equal_pieces = fitting and all(
            f.is_same for f in _survey(thread, "a step", thread.arguments, knows_own=False)
        )
        own = fitting if has_equal_pieces or all(told[index].is_constant for index in fitting) else []
        if not own:
            return [Rows((None,) * len(told), batch or (1,) * thread.group.size)]
    # Rows come first, unless a layer is given the steps of a sequence first.
    leading, *later = told[own[0]].sizes
    is_layer = isinstance(owner, keras.Layer)
    is_later = leading != batch and batch in later and (is_layer or len(set(batch or ())) > 1)
    if is_layer and batch and not is_later and arrays[own[0]].ndim == 1 and len(set(leading)) == 1 and leading != batch:
        return []  # It is given one row at a time.
    found = []
    for counts in [batch, leading] if batch and is_later else [leading]:
        at = [facts.sizes.index(counts) if counts in facts.sizes else None for facts in told]
        if all(at[index] is not None for index in own):
            # A loss's labels are rows even where all replicas have the same. A layer may be given a table.
            every = tuple(d if n in own or (d == 0 and _may_hold_rows(arrays[n])) else None for n, d in enumerate(at))
            likely = tuple(d if n in own or told[n].is_constant else None for n, d in enumerate(every))
            found += [
                Rows(dimensions, counts) for dimensions in dict.fromkeys([likely, every] if is_layer else [every])
            ]
    return found


def are_same(thread: ReplicaThread, place: str, values: Sequence[Parts]) -> bool:
    """Between the replicas: whether all hold the same of each value."""
    told = thread.backend.tell(place, [[(ids, thread.backend.fingerprint(a)) for ids, a in parts] for parts in values])
    return all(map(all_same, told))


def _survey(thread: ReplicaThread, name: str, arrays: Sequence[Any], knows_own: bool = True) -> list[_Told]:
    place = f"a call of {name}"

    def resolve(offers: Parts) -> list[_Told]:
        if len({len(offer) for _, offer in offers}) > 1:
            raise InputError(f"The replicas give {name} different numbers of arrays. Give each the same ones.")
        facts = [[(ids, describe(*offer[index])) for ids, offer in offers] for index in range(len(arrays))]
        return [
            _Told(list(zip(*shapes, strict=False)), all_same(marks), all(constant))
            for shapes, marks, constant in (zip(*own, strict=True) for own in thread.backend.tell(place, facts))
        ]

    def describe(array: Any, is_own: bool) -> list[Any]:
        mark = None if is_own and knows_own else thread.backend.fingerprint(array)
        return [list(array.shape), mark, mark is not None and _may_hold_rows(array) and _is_constant(array)]

    offer = [(array, any(array is own for own in thread.arguments)) for array in map(jax_tracing.primal, arrays)]
    return thread.meet(place, offer, resolve)  # type: ignore[no-any-return]


def _is_constant(array: Any) -> bool:
    if not jax_tracing.is_traced(array):
        values = np.asarray(array)
        return bool((values == values[:1]).all())
    sources = jax_tracing.ancestry(array, lambda source, _: not source.ndim)
    varying = (not made_by or made_by.startswith(("instep", "iota", "random")) for own, made_by in sources if own.ndim)
    return not any(varying)


def _is_key(array: Any) -> bool:
    return is_typed_key(array) or _is_raw_key(array)


def _is_raw_key(array: Any) -> bool:
    return bool(array.dtype == "uint32" and array.shape == (2,))


def _may_hold_rows(array: Any) -> bool:
    return bool(array.ndim) and not _is_raw_key(array)
