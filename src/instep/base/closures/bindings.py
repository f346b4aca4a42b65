"""The values that a trace took for constants. It holds for as long as they stay the same."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

from instep.base.closures.reach import ABSENT, PLAIN, Binding, OfLayer, Reach, is_same, leaves_of

import jax
import numpy as np


class Bindings:
    """What `roots` can reach now. A root is a function, or an object that is called or passed to one."""

    def __init__(self, *roots: Any) -> None:
        search = Reach(roots)
        self.reached, self.compared_bytes = search.reached, sum(search.sizes.values())
        self._stored, self._attributes = search.stored, [(own, set(own)) for own in search.attributes.values()]
        self._contents = [(binding, binding.read()) for binding in search.contents.values()]
        self._names = list(search.names.values())
        self._reads = [binding.read for binding in self._names]
        self._values = list(map(operator.call, self._reads))

    def changes(self) -> list[tuple[Binding, Any]]:
        """Each binding whose value is another by now, with the earlier value."""
        found = [(binding, value) for binding, value in self._contents if binding.read() != value]
        if not all(map(operator.is_, map(operator.call, self._reads), self._values)):
            pairs = zip(self._names, self._values, strict=True)
            found += [(binding, value) for binding, value in pairs if not is_same(binding.read(), value)]
        return found

    def accept(self, changes: list[tuple[Binding, Any]]) -> None:
        """Take the present value wherever one of `changes` began at the value that is recorded here."""
        before = {binding.place: value for binding, value in changes}
        for index, binding in enumerate(self._names):
            if binding.place in before and is_same(before[binding.place], self._values[index]):
                self._values[index] = binding.read()
        for index, (binding, value) in enumerate(self._contents):
            if binding.place in before and before[binding.place] == value:
                self._contents[index] = (binding, binding.read())

    def holder_of(self, is_sought: Callable[[Any], bool]) -> str | None:
        """The name of a place that holds such a value. A layer's own attribute is passed over."""
        pairs = zip(self._names, self._values, strict=True)
        held = itertools.chain(pairs, ((binding, binding.read()) for binding in self._stored))
        return next((b.name for b, value in held if is_sought(value) and not isinstance(b.place, OfLayer)), None)

    def undo(self, is_unwanted: Callable[[Any], bool]) -> bool:
        """Put back what stood in each place that now holds an unwanted value, and say whether there was any."""
        undone = False
        for binding, value in self.changes():
            if binding.write is not None and is_unwanted(binding.read()):
                binding.write(value)
                undone = True
        for attributes, keys in self._attributes:
            for key in [key for key in attributes if key not in keys and is_unwanted(attributes[key])]:
                del attributes[key]
                undone = True
        return undone


def is_data(value: Any) -> bool:
    """Whether `value` is made of numbers, text and arrays alone, and so is no model, variable or function."""
    return value is ABSENT or all(isinstance(v, (*PLAIN, np.ndarray, jax.Array)) for v in leaves_of(value))
