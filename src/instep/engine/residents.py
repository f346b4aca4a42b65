"""Keep state on the mesh from one call of a program to the next."""

from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.state.mesh import DeviceMesh

import jax
import keras

_COPIES = "_instep_copies"


class Resident(keras_state.Held):
    """A value as a program left it. Nobody else has its memory until it is read, so the next program may reuse that."""

    __slots__ = ("array", "is_shared", "mesh", "show", "shown")

    def __init__(
        self, array: jax.Array, mesh: DeviceMesh | None, shown: Any = None, is_shared: bool = False, show: Any = None
    ) -> None:
        self.array, self.mesh, self.shown, self.is_shared, self.show = array, mesh, shown, is_shared, show or as_local

    def read(self) -> Any:
        if self.shown is None:
            self.shown = self.show(self.array, self.mesh)
        return self.shown

    def signature(self) -> Any:
        return self.array

    def __reduce__(self) -> tuple[Any, ...]:
        return jax.numpy.asarray, (self.read(),)


def is_shared(variable: keras.Variable) -> bool:
    """Whether all workers are known to hold the variable's value."""
    return type(held := keras_state.held(variable)) is Resident and held.is_shared


def as_local(array: jax.Array, mesh: DeviceMesh | None) -> jax.Array:
    """One copy of a replicated array, which this worker can use without the others."""
    return array if mesh is None else jax_tracing.on_device(array, mesh.local.devices[0])


def as_copies(array: jax.Array, mesh: DeviceMesh | None) -> jax.Array:
    """As `as_local`, with the copies on all of this worker's devices."""
    return array if mesh is None else mesh.localize(array)


def as_result(array: jax.Array, mesh: DeviceMesh) -> jax.Array:
    """`as_local`, of an array that may come back as an argument."""
    if (local := as_local(array, mesh)) is not array:
        vars(local)[_COPIES] = array
    return local


def as_argument(value: Any, mesh: DeviceMesh) -> jax.Array:
    """`value` on the mesh. An earlier result is there already."""
    copies = getattr(value, _COPIES, None)
    return mesh.admit(value if copies is None or copies.is_deleted() else copies)
