"""Iterators from which a compiled function may take elements, as a function that is scheduled on a worker does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.errors import OutOfRangeError

import jax


class Tap:
    """An iterator that is worth such handling."""

    def __init__(self, elements: Iterator[Any]) -> None:
        self._elements = elements

    def __iter__(self) -> "Tap":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._elements)
        except StopIteration:
            raise OutOfRangeError("This worker's dataset has ended. Make it endless with repeat().") from None

    get_next = __next__


class _WantsMore(BaseException):
    """It passes through the user's handlers."""


@jax.tree_util.register_pytree_node_class
class _Drawn:
    """Elements that were taken before the call, as its arguments. In the trace it gives them one by one."""

    def __init__(self, place: int, elements: Sequence[Any]) -> None:
        self.place, self.elements, self._given = place, list(elements), 0

    def __next__(self) -> Any:
        if self._given == len(self.elements):
            raise _WantsMore(self.place)
        self._given += 1
        return self.elements[self._given - 1]

    def __iter__(self) -> "_Drawn":
        return self

    get_next = __next__

    def tree_flatten(self) -> tuple[list[Any], int]:
        return self.elements, self.place

    @classmethod
    def tree_unflatten(cls, place: int, elements: Sequence[Any]) -> "_Drawn":
        return cls(place, elements)


def call_with_elements(call: Callable[[Any], Any], arguments: Any, counts: dict[int, int]) -> Any:
    """`call(arguments)`, with as many elements of each Tap as its trace takes. `counts` remembers how many."""
    leaves, structure = jax.tree.flatten(arguments)
    drawn = {n: _Drawn(n, []) for n, leaf in enumerate(leaves) if isinstance(leaf, Tap)}
    while True:
        for place, own in drawn.items():
            own.elements += [next(leaves[place]) for _ in range(counts.get(place, 1) - len(own.elements))]
        try:
            return call(jax.tree.unflatten(structure, [drawn.get(n, leaf) for n, leaf in enumerate(leaves)]))
        except _WantsMore as wish:
            counts[wish.args[0]] = counts.get(wish.args[0], 1) + 1
