"""Number objects, so that processes can name them to each other."""

import weakref
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Numbering(Generic[_T]):
    """One series of numbers, which keeps nothing alive. A number is never given twice.

    Workers that add the same objects in the same order count alike, whatever else each of them makes.
    """

    def __init__(self) -> None:
        self.count = 0  # of the numbers so far
        self._objects: weakref.WeakValueDictionary[int, _T] = weakref.WeakValueDictionary()
        self._numbers: dict[int, int] = {}  # by id

    def add(self, value: _T) -> int:
        """The object's number, which it gets now unless it has one."""
        if (number := self.number_of(value)) is None:
            number, self.count = self.count, self.count + 1
            self._objects[number], self._numbers[id(value)] = value, number
        return number

    def number_of(self, value: object) -> int | None:
        """None for an object that has not been added, such as a copy of one that has."""
        return self.number_at(id(value))

    def number_at(self, address: int) -> int | None:
        """That of the object which has this `id` now."""
        number = self._numbers.get(address)
        # While an object lives, no other has its id.
        return number if number is not None and number in self._objects else None

    def get(self, number: int) -> _T | None:
        """None if the object has gone."""
        return self._objects.get(number)

    def __getitem__(self, number: int) -> _T:
        return self._objects[number]

    def alive(self) -> dict[int, _T]:
        """Those that are still there, by number."""
        return dict(self._objects.items())
