"""Iterators from which a compiled function may take elements, as a function that is scheduled on a worker does."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.errors import OutOfRangeError

import jax

_MOST = 256  # elements in one trace
_ENDED = "This worker's dataset has ended. Make it endless with repeat()."
_STEPS = "For several steps in a call, give instep.function(step, steps=n) a step that takes one batch."


class Tap:
    """An iterator that takes back what a call has not used."""

    def __init__(self, elements: Iterator[Any]) -> None:
        self._elements = elements
        self._ahead: collections.deque[Any] = collections.deque()

    def __iter__(self) -> "Tap":
        return self

    def __next__(self) -> Any:
        if not self.peek(1):
            raise OutOfRangeError(_ENDED)
        return self._ahead.popleft()

    get_next = __next__

    def peek(self, count: int) -> list[Any]:
        """The next elements, or as many as are left."""
        self._ahead.extend(itertools.islice(self._elements, max(count - len(self._ahead), 0)))
        return list(itertools.islice(self._ahead, count))


class _WantsMore(BaseException):
    """It passes through the user's handlers."""


@jax.tree_util.register_pytree_node_class
class _Drawn:
    """Elements that were read before the call, as its arguments. In the trace it gives them one by one."""

    def __init__(self, place: int, elements: Sequence[Any]) -> None:
        self.place, self.elements, self.given = place, list(elements), 0

    def __next__(self) -> Any:
        if jax_tracing.plain_trace() is not keras_state.current_scope().root.trace:
            raise RuntimeError(f"A compiled loop or branch is traced once, and would reuse one element. {_STEPS}")
        if self.given == len(self.elements):
            raise _WantsMore(self.place)
        self.given += 1
        return self.elements[self.given - 1]

    def __iter__(self) -> "_Drawn":
        return self

    get_next = __next__

    def tree_flatten(self) -> tuple[list[Any], int]:
        return self.elements, self.place

    @classmethod
    def tree_unflatten(cls, place: int, elements: Sequence[Any]) -> "_Drawn":
        return cls(place, elements)


def has_taps(arguments: Any) -> bool:
    return any(isinstance(leaf, Tap) for leaf in jax.tree.leaves(arguments))


class Tapping:
    """Calls `compile_(fn)` with as many elements of each Tap as its trace may take, and uses up those that it does."""

    def __init__(self, fn: Callable[..., Any], compile_: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        @functools.wraps(fn, updated=())
        def counting(arguments: Any, drawn: dict[int, _Drawn]) -> Any:
            leaves, structure = jax.tree.flatten(arguments)
            args, kwargs = jax.tree.unflatten(structure, [drawn.get(n, leaf) for n, leaf in enumerate(leaves)])
            return fn(*args, **kwargs), {place: own.given for place, own in drawn.items()}

        self._compiled = compile_(counting)
        self._counts: dict[int, int] = collections.defaultdict(lambda: 1)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        taps = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tap)}
        others = jax.tree.unflatten(structure, [0 if place in taps else leaf for place, leaf in enumerate(leaves)])
        while True:
            drawn = {place: _Drawn(place, tap.peek(self._counts[place])) for place, tap in taps.items()}
            try:
                result, used = self._compiled(others, drawn)
                break
            except _WantsMore as wish:
                self._grant(wish.args[0], len(drawn[wish.args[0]].elements))
        for place, tap in taps.items():
            collections.deque(itertools.islice(tap, used[place]), 0)
        return result

    def _grant(self, place: int, given: int) -> None:
        if given < self._counts[place]:
            raise OutOfRangeError(_ENDED) from None
        if given >= _MOST:
            raise RuntimeError(
                f"A compiled function takes more than {_MOST} elements of an iterator. {_STEPS}"
            ) from None
        self._counts[place] *= 2
