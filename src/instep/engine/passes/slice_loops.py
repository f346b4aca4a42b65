"""A loop over slices of some rows, with each sum over them as a running total."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from instep.base.adapters.jaxprs import Slot
from instep.engine.graph import accumulator
from instep.engine.passes.slicing import Form, Slicing
from instep.engine.passes.splits import PART, REDUCTIONS

import jax
import jax.numpy as jnp
import numpy as np

_COMBINE: dict[Any, Any] = {
    "max": jnp.maximum,
    "min": jnp.minimum,
    "prod": jnp.multiply,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
}


class Slices(NamedTuple):
    """`length` slices of `size` rows each, from row `start` of `count` on.

    Their rows are evenly spaced, so that each replica's come from its own.
    """

    count: int  # type: ignore[assignment]
    start: int
    size: int
    length: int

    @classmethod
    def of(cls, count: int, at_once: int) -> list["Slices"]:
        """The rows that are left over go first."""
        turns, left = divmod(count, at_once)
        return [cls(count, count - left, left, 1)] * bool(left) + [cls(count, 0, at_once, turns)]

    @property
    def ids(self) -> np.ndarray:
        """The numbers of each one's rows."""
        return np.arange(self.start, self.start + self.size * self.length, dtype="int32").reshape(self.size, -1).T

    def stacked(self, whole: Any, dimension: Any) -> jax.Array:
        """Their blocks of a value."""
        each, (_, start, size, length) = whole.shape[dimension] // self.count, self
        own = jax.lax.slice_in_dim(whole, start * each, (start + size * length) * each, axis=dimension)
        before, after = own.shape[:dimension], own.shape[dimension + 1 :]
        own = jnp.moveaxis(own.reshape(*before, size, length, each, *after), dimension + 1, 0)
        return own.reshape(length, *before, size * each, *after)

    def unstacked(self, value: jax.Array, dimension: Any) -> jax.Array:
        """The reverse."""
        before, after = value.shape[1 : dimension + 1], value.shape[dimension + 2 :]
        each = value.shape[dimension + 1] // self.size
        own = jnp.moveaxis(value.reshape(len(value), *before, self.size, each, *after), 0, dimension + 1)
        return own.reshape(*before, self.size * len(value) * each, *after)


class SliceLoop:
    """`run` gives the `results` from the values of `inputs`, in a scope of this `name`."""

    def __init__(self, slicing: Slicing, results: Sequence[Slot], count: int, at_once: int, name: str) -> None:
        self._slicing, self._slices, self._name = slicing, Slices.of(count, at_once), name
        self._results: list[Form] = [(slot, slicing.rows.get(slot)) for slot in results]
        self._work = slicing.work_for(self._results)
        self.inputs = list(dict.fromkeys(slot for slot, _ in self._work.given))

    def run(self, *values: Any) -> list[Any]:
        wholes = dict(zip(self.inputs, values, strict=True))
        totals = {form[0]: first_total(self._slicing, form[0]) for form in self._results if not has_rows(form)}
        rows: dict[Slot, list[Any]] = collections.defaultdict(list)
        for slices in self._slices:
            state, stacked = self._scan(wholes, list(totals.values()), slices)
            totals = dict(zip(totals, state, strict=True))
            for (slot, dimension), value in zip(filter(has_rows, self._results), stacked, strict=True):
                rows[slot].insert(0, slices.unstacked(value, dimension))
        return [
            totals[slot].astype(slot.dtype) if slot in totals else jnp.concatenate(rows[slot], dimension)
            for slot, dimension in self._results
        ]

    def _scan(self, wholes: dict[Slot, Any], state: list[Any], slices: Slices) -> Any:
        forms = list(filter(has_rows, self._work.given))

        def turn(state: list[Any], items: Any) -> tuple[list[Any], list[Any]]:
            given: dict[Form, Any] = {(slot, None): value for slot, value in wholes.items()}
            given.update(zip(forms, items[1], strict=True))
            found = list(zip(self._results, self._slicing.run(self._work, given, self._results, items[0]), strict=True))
            parts = zip([(form[0], value) for form, value in found if not has_rows(form)], state, strict=True)
            totals = [next_total(self._slicing, slot, total, part) for (slot, part), total in parts]
            return totals, [value for form, value in found if has_rows(form)]

        with jax.named_scope(self._name):
            return jax.lax.scan(turn, state, (slices.ids, [slices.stacked(wholes[slot], d) for slot, d in forms]))


def has_rows(form: Form) -> bool:
    """Whether it is a block of its value."""
    return form[1] not in (None, PART)


def first_total(slicing: Slicing, slot: Slot) -> jax.Array:
    """That of a result without rows, before any slice."""
    how, is_part = REDUCTIONS.get(slicing.makers[slot].name), slot in slicing.rows
    if how is None or not is_part:
        return jnp.zeros(slot.shape, accumulator(slot.dtype) if is_part else slot.dtype)
    nothing = jnp.zeros((0, *slot.shape), slot.dtype)
    return getattr(jax.lax, f"reduce_{how}")(nothing, (0,))  # type: ignore[no-any-return]


def next_total(slicing: Slicing, slot: Slot, total: Any, part: Any) -> Any:
    """That total, with one more slice's part."""
    if slot not in slicing.rows:  # It is the same in each slice.
        return jnp.asarray(part, total.dtype)
    return _COMBINE.get(REDUCTIONS.get(slicing.makers[slot].name), jnp.add)(total, part.astype(total.dtype))
