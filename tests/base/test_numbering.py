"""Numbers by which processes name objects."""

import copy

from instep.base.numbering import Numbering


class Thing:
    pass


def test_a_number_belongs_to_one_object_and_does_not_keep_it():
    numbering, first, second = Numbering(), Thing(), Thing()
    assert [numbering.add(own) for own in (first, second, first)] == [0, 1, 0]
    assert numbering.number_of(copy.copy(second)) is None
    del first
    later = [Thing() for _ in range(100)]  # One of these takes its place in memory.
    assert set(map(numbering.number_of, later)) == {None}
    assert (numbering.add(later[0]), numbering.alive(), numbering.count) == (2, {1: second, 2: later[0]}, 3)
