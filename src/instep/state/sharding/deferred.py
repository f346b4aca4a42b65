"""Compute a new array straight into its shards."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.adapters.jax_lowerings import unrolled_random_bits
from instep.base.adapters.jaxprs import Operation, Slot, flatten, prune
from instep.base.host_arrays import is_typed_key
from instep.state import context
from instep.state.scopes import trace_with_writes
from instep.state.sharding import padding, requests

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

_SMALL = 2**20  # bytes. Below this, making the array whole costs less than compiling for the mesh.


class DeferredInit:
    """The work of `function()`, to be done later. Its Python runs now, and so draws its seeds in the usual order.

    The operations run one by one, as they do on one device, and so round alike under any sharding.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        with context.building():
            try:
                traced, _, written = trace_with_writes(lambda: jnp.asarray(function()))
                operations, (self._result, *new_values) = flatten(traced, [], inline=False)
            except jax_tracing.NEEDS_A_VALUE:  # It computes with NumPy, and so needs the whole array.
                value = jnp.asarray(function())
                operations, self._result, new_values, written = [], Slot(value.shape, value.dtype, value), [], []
            for operation in prune(operations, new_values, effects=False):
                operation.run()
            for variable, slot in zip(written, new_values, strict=True):
                keras_state.set_own_value(variable, slot.value)
        self._operations = prune(operations, [self._result])
        self.shape = self._result.shape

    def into(self, sharding: NamedSharding, what: str) -> jax.Array:
        """Do the work, once, with any padding. On several workers all must, and the chief's seeds and constants win."""
        result, made = self._result, {slot for operation in self._operations for slot in operation.outputs}
        uses = collections.Counter([result, *(slot for operation in self._operations for slot in operation.inputs)])
        is_large = not sharding.is_fully_replicated and result.nbytes >= _SMALL
        with context.building(), unrolled_random_bits():
            if not sharding.is_fully_addressable:
                given = [s for s in uses if s not in made and not is_typed_key(s)]
                for slot, value in zip(given, requests.chiefs(what, [slot.value for slot in given]), strict=True):
                    slot.value = value
            on_mesh: set[Slot] = set()
            for operation in self._operations:
                if is_large and any(
                    s in on_mesh or s.shape == result.shape for s in operation.inputs + operation.outputs
                ):
                    self._run_on_mesh(operation, sharding, on_mesh)
                else:
                    operation.run()
                uses.subtract(operation.inputs)
                for slot in operation.inputs:
                    slot.value = slot.value if uses[slot] else None
            value, result.value = result.value, None
            return value if result in on_mesh else padding.cut(value, sharding)

    def _run_on_mesh(self, operation: Operation, sharding: NamedSharding, on_mesh: set[Slot]) -> None:
        def placed(slot: Slot) -> Any:
            return padding.cut(slot.value, sharding) if slot.shape == self.shape and slot not in on_mesh else slot.value

        whole = NamedSharding(sharding.mesh, PartitionSpec())
        shardings = tuple(sharding if slot.shape == self.shape else whole for slot in operation.outputs)
        program = _compiled(_Work(operation), tuple(slot.shape for slot in operation.inputs), shardings)
        for slot, value in zip(operation.outputs, program(*map(placed, operation.inputs)), strict=True):
            slot.value = value
        on_mesh.update(operation.outputs)


class _Work:
    """An operation without its values, so that weights of one shape share a compilation."""

    def __init__(self, operation: Operation) -> None:
        self.apply = Operation(operation.equation, [], []).apply
        self._key = (operation.name, *sorted(operation.params.items()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Work) and self._key == other._key


@functools.lru_cache(256)
def _compiled(work: _Work, shapes: tuple[tuple[int, ...], ...], shardings: tuple[NamedSharding, ...]) -> Any:
    def run(*values: Any) -> list[Any]:
        return list(map(padding.with_padding, work.apply(*map(padding.cropped, values, shapes)), shardings))

    return jax.jit(run, out_shardings=list(shardings))
