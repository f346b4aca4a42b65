"""Take out of a loop the products that need not wait for its turns, and do each as one large product.

In a recurrent layer those are the inputs' projection, its gradient, and the gradients of the kernels.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, body_of, flatten, prune
from instep.engine.graph import Graph, accumulator, is_float, reached_from, replay, sources_of
from instep.engine.keras_calls.dependence import ELEMENTWISE
from instep.engine.kernels.rewriting import with_kernels

import jax
import jax.numpy as jnp

_PRODUCT = "dot_general"
_COPIES = ("transpose", "convert_element_type")
# What gives the same numbers for all turns at once.
_VECTORIZED = ELEMENTWISE - {"optimization_barrier", "sharding_constraint"} | {_PRODUCT, "reduce_sum", "gather"}
_VECTORIZED |= {"broadcast_in_dim", "concatenate", "pad", "reshape", "slice", "split", "squeeze", "transpose"}


def with_hoisted_products(graph: Graph) -> Graph:
    """What a loop stacks for that is at most twice what it stacks already."""
    operations: list[Operation] = []
    renamed: dict[Slot, Slot] = {}
    for operation in graph.operations:
        if not renamed.keys().isdisjoint(operation.inputs):
            operation = dataclasses.replace(operation, inputs=[renamed.get(slot, slot) for slot in operation.inputs])
        if operation.name != "scan" or operation.has_effects or not (loop := _Loop(operation)).is_worthwhile:
            operations.append(operation)
            continue
        traced = jax.make_jaxpr(loop.run)(*(jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in operation.inputs))
        own, outputs = flatten(with_kernels(traced), operation.inputs)
        operations += [dataclasses.replace(op, is_backward=operation.is_backward, scope=operation.scope) for op in own]
        renamed.update(zip(operation.outputs, outputs, strict=True))
    return graph.with_operations(operations, [renamed.get(slot, slot) for slot in graph.outputs]) if renamed else graph


class _Loop:
    def __init__(self, scan: Operation) -> None:
        self._scan, (constants, carries) = scan, scan.loop_counts
        inputs, body, outputs = body_of(scan.params["jaxpr"])
        self._inputs, self._outputs, self._body = inputs, outputs, body
        self._constants, self._items = inputs[:constants], inputs[constants + carries :]
        self._carried = dict(zip(inputs[constants:], outputs[:carries], strict=False))
        from_state, self._varying = reached_from(body, self._carried), reached_from(body, inputs[constants:])

        def is_by_weights(operation: Operation) -> bool:
            return operation.name == _PRODUCT and sum(slot in self._varying for slot in operation.inputs) == 1

        self._totals = self._running_totals()
        self._state = [first for first in self._carried if first not in self._totals]
        self._stacked = outputs[carries:]
        self._early = [op.outputs[0] for op in body if is_by_weights(op) and from_state.isdisjoint(op.inputs)]
        factors = [slot for chain in self._totals.values() for slot in chain[0].inputs]
        in_turn = sources_of(body, lambda op: not set(op.outputs).isdisjoint(map(self._carried.get, self._state)))
        in_turn |= {*self._carried.values(), *factors, *(s for op in prune(body, factors) for s in op.inputs)}
        late = [op.outputs[0] for op in body if is_by_weights(op) and op.outputs[0] not in (*in_turn, *self._early)]
        behind = reached_from(body, late)
        self._after = [op for op in prune(body, self._stacked) if not behind.isdisjoint(op.outputs)]
        needed = [*factors, *self._stacked, *(slot for operation in self._after for slot in operation.inputs)]
        kept = [slot for slot in dict.fromkeys(needed) if slot in self._varying and slot not in behind]
        self._kept = [slot for slot in kept if slot not in (*self._items, *self._early)]
        self.is_worthwhile = bool(self._early or self._totals or late) and self._is_exact_and_fits()

    def _running_totals(self) -> dict[Slot, list[Operation]]:
        """For each state that adds up a product: that product, and what follows it up to the addition."""
        users = collections.Counter([*self._outputs, *(slot for operation in self._body for slot in operation.inputs)])
        makers = {slot: operation for operation in self._body for slot in operation.outputs}
        totals = {}
        for first, last in self._carried.items():
            add = makers.get(last)
            if not (
                add and add.name in ("add", "add_any") and first in add.inputs and users[first] == users[last] == 1
            ):
                continue
            chain, term = list[Operation](), add.inputs[add.inputs[0] is first]
            while is_float(term) and users[term] == 1 and term in makers and makers[term].name in (*_COPIES, _PRODUCT):
                chain.insert(0, makers[term])
                if makers[term].name == _PRODUCT:
                    if self._varying.issuperset(chain[0].inputs) and chain[-1].outputs[0].shape == first.shape:
                        totals[first] = chain
                    break
                term = makers[term].inputs[0]
        return totals

    def _is_exact_and_fits(self) -> bool:
        at_once = [
            op for op in (*prune(self._body, self._early), *self._after) if not self._varying.isdisjoint(op.outputs)
        ]
        between = {slot for op in at_once for slot in op.outputs} - {*self._early, *self._stacked}
        more = sum(slot.nbytes for slot in (*self._early, *self._kept) if slot not in self._stacked)
        more += max((slot.nbytes for slot in between), default=0)
        fits = more <= 2 * sum(slot.nbytes for slot in (*self._items, *self._stacked))
        return fits and self._scan.params["length"] > 1 and all(op.name in _VECTORIZED for op in at_once)

    def run(self, *values: Any) -> list[Any]:
        given, params = dict(zip(self._inputs, values, strict=True)), self._scan.params
        stacks = {slot: given[slot] for slot in self._items}

        def compute(known: Sequence[Slot], wanted: Sequence[Slot], own: Sequence[Any]) -> list[Any]:
            operations = prune([op for op in self._body if set(op.outputs).isdisjoint(known)], wanted)
            return replay(operations, [*self._constants, *known], wanted, [*map(given.get, self._constants), *own])

        def for_all_turns(wanted: Sequence[Slot]) -> dict[Slot, Any]:
            each = jax.vmap(functools.partial(compute, list(stacks), wanted), axis_size=params["length"])
            return dict(zip(wanted, each(list(stacks.values())), strict=True))

        stacks |= for_all_turns(self._early)
        read = [*map(self._carried.__getitem__, self._state), *self._kept]
        used = {
            *read,
            *(s for op in prune([o for o in self._body if o.outputs[0] not in stacks], read) for s in op.inputs),
        }
        items = [slot for slot in stacks if slot in used]

        def turn(state: list[Any], own: list[Any]) -> tuple[list[Any], list[Any]]:
            found = compute([*self._state, *items], read, [*state, *own])
            return found[: len(state)], found[len(state) :]

        start, sliced = [given[slot] for slot in self._state], [stacks[slot] for slot in items]
        state, kept = jax.lax.scan(turn, start, sliced, params["length"], params["reverse"], params["unroll"])
        stacks |= dict(zip(self._kept, kept, strict=True))
        ends = dict(zip(self._state, state, strict=True))
        for first, (product, *copies) in self._totals.items():
            summed, batched = ([[d + 1 for d in side] for side in own] for own in product.params["dimension_numbers"])
            numbers = tuple((0, *side) for side in summed), tuple(map(tuple, batched))
            wide = accumulator(jnp.promote_types(product.outputs[0].dtype, first.dtype))
            factors = map(stacks.get, product.inputs)
            (total,) = product.apply(*factors, dimension_numbers=numbers, preferred_element_type=wide)
            for transpose in (copy for copy in copies if copy.name == "transpose"):
                (total,) = transpose.apply(total)
            ends[first] = (jnp.asarray(given[first]) + total).astype(first.dtype)
        stacks |= for_all_turns([slot for slot in dict.fromkeys(self._stacked) if slot not in stacks])
        return [*map(ends.get, self._carried), *map(stacks.get, self._stacked)]
