"""An operation with which a rewrite says how one model axis is to cut a value from there on."""

import functools
from collections.abc import Callable, Iterable

from instep.base.adapters.jaxprs import Operation, Slot, define_marker
from instep.engine.graph import traced_like
from instep.engine.passes.dimensions import Dimensions, carry

RESHARD = "instep_reshard"
_reshard = define_marker(RESHARD)


def reshard(slot: Slot, axis: str, dimension: int | None, like: Operation) -> Operation:
    """With None, each device along the axis gets all of the value. The operation belongs to the layer of `like`."""
    bind = functools.partial(_reshard, axis=axis, dimension=dimension)
    return traced_like(like, lambda value: [bind(value)], [slot])[0][0]


def carry_axis(
    operations: Iterable[Operation], known: Dimensions, axis: str, accepts: Callable[[Slot, int], bool]
) -> Dimensions:
    """As `carry`, for one model axis."""
    for operation in operations:
        if operation.name != RESHARD or operation.params["axis"] != axis:
            carry([operation], known, accepts)
        elif (dimension := operation.params["dimension"]) is not None:
            known[operation.outputs[0]] = dimension
    return known
