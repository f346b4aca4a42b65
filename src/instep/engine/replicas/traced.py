"""Replicas in a trace. The trace shows what one device computes, with a marker wherever replicas exchange values."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import jax_tracing
from instep.base.adapters.jaxprs import define_primitive
from instep.base.host_arrays import is_typed_key
from instep.engine.replicas.backend import CollectiveBackend, Parts, ReplicaIds, is_numeric
from instep.engine.replicas.summed import is_marked
from instep.engine.replicas.values import check_alike, signature, unpadded
from instep.state.exchange import checksum
from instep.state.mesh import block_shape, padded
from instep.state.options import Bucketing
from instep.state.replica_group import ReplicaGroup

import jax
import jax.numpy as jnp
import numpy as np

# Each marker but the first has one input for each of its `groups`, of which a device uses the one of its own replica.
ID, CHOOSE, SUM, STACK, AGREE = (f"instep_{name}" for name in ("id", "choose", "sum", "stack", "agree"))
JOIN = "instep_join"  # from a replica's block of a batch to the global batch, whose pieces have `counts` rows
_join = define_primitive(JOIN, lambda block, counts: ((sum(counts), *block.shape[1:]), block.dtype))
_id = define_primitive(ID, lambda: ((), np.dtype("int32")))
_choose = define_primitive(CHOOSE, lambda first, *_, groups: (first.shape, first.dtype))
_sum = define_primitive(SUM, lambda first, *_, groups, bucketing: (first.shape, first.dtype))
_stack = define_primitive(STACK, lambda first, *_, groups, size: ((size, *first.shape), first.dtype))
_agree = define_primitive(AGREE, lambda first, *_, groups, complaint: (first.shape, first.dtype))


class TracedBackend(CollectiveBackend):
    """Replicas whose arguments have the same shapes share a pass, so tracing does not grow with their number."""

    def __init__(self, group: ReplicaGroup, notes: list[Any], each_alone: bool = False) -> None:
        super().__init__(group)
        self._notes = notes  # assumptions about the other workers, which they compare
        self._each_alone = each_alone
        self._trace = jax_tracing.plain_trace()

    def groups(self, values: Sequence[Parts]) -> list[ReplicaIds]:
        kinds = self.tell("", [[(ids, _kind(piece)) for ids, piece in parts] for parts in values])
        alike: dict[Any, list[int]] = {}
        for replica in range(self.group.size):
            key = replica if self._each_alone else tuple(kind[replica] for kind in kinds)
            alike.setdefault(key, []).append(replica)
        return [tuple(replicas) for replicas in alike.values()]

    def local_parts(self, values: Sequence[Any]) -> Parts:
        """Each worker compiles its own constants, and takes it that the others' pieces are like its own."""
        self._notes.append([[signature(leaf) for leaf in jax.tree.leaves(value)] for value in values])
        places = [self.group.devices[replica].process_index for replica in range(self.group.size)]
        position = [places[:replica].count(worker) % len(values) for replica, worker in enumerate(places)]
        return [(tuple(r for r, at in enumerate(position) if at == index), value) for index, value in enumerate(values)]

    def local_values(self, parts: Parts) -> list[Any]:
        def own(replica: int, leaf: Any, position: int) -> Any:
            if not jax_tracing.is_traced(leaf):
                return leaf
            if position not in collected:
                by_ids = [(ids, jax.tree.leaves(value)[position]) for ids, value in parts]
                collected[position] = self.collect("strategy.local_results", [by_ids])[0]
            pieces = collected[position]
            if len(self.group.local) == self.group.size or len({piece.shape for piece in pieces}) > 1:
                return pieces[replica]
            return jax.lax.select_n(np.int32(replica), *pieces)  # The workers' traces differ in a constant alone.

        collected: dict[int, list[Any]] = {}
        (by_replica,) = self.tell("", [parts])
        flat = [(replica, *jax.tree.flatten(by_replica[replica])) for replica in self.group.local]
        return [
            jax.tree.unflatten(tree, [own(r, leaf, i) for i, leaf in enumerate(leaves)]) for r, leaves, tree in flat
        ]

    def enter(self, ids: ReplicaIds) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def replica_id(self, ids: ReplicaIds) -> jax.Array:
        with jax_tracing.use_trace(self._trace):
            return _id()  # type: ignore[no-any-return]

    def visible_id(self, ids: ReplicaIds) -> Any:
        return np.int32(ids[0]) if self._each_alone else self.replica_id(ids)

    def one_by_one(self) -> CollectiveBackend | None:
        return None if self._each_alone else TracedBackend(self.group, self._notes, each_alone=True)

    def bring(self, value: Any, ids: ReplicaIds) -> Any:
        return value

    def take(self, parts: Parts, ids: ReplicaIds) -> Any:
        parts = _among(parts, ids)

        def own(*pieces: Any) -> Any:
            if not is_numeric(pieces[0]):
                return pieces[0]
            if self._each_alone and not jax_tracing.is_traced(pieces[0]):
                return np.asarray(pieces[0], jnp.result_type(pieces[0]))[()]
            return choose([(replicas, piece) for (replicas, _), piece in zip(parts, pieces, strict=True)])

        return jax.tree.map(own, *(value for _, value in parts))

    def is_common(self, array: Any) -> bool:
        return isinstance(array, jax.Array) and not jax_tracing.is_traced(array)

    def fingerprint(self, array: Any) -> int | None:
        if not jax_tracing.is_traced(array):
            return 0 if is_typed_key(array) else checksum(array)

        def is_everyones(array: Any, made_by: str) -> bool:
            return made_by in (SUM, STACK, AGREE) or is_marked(array)

        has_met = False
        for source, made_by in jax_tracing.ancestry(array, is_everyones):
            if is_everyones(source, made_by):
                has_met = True
            elif made_by in (ID, CHOOSE):
                return None
        return 0 if has_met or not self._each_alone else None  # Passes of their own may have constants of their own.

    def is_known_to_be_shared(self, array: Any) -> bool:
        is_visible = not jax_tracing.is_traced(array) or jax_tracing.is_from(array, [self._trace])
        return is_visible and not self._each_alone and self.fingerprint(array) is not None

    def tell(self, place: str, facts: Sequence[Parts]) -> list[list[Any]]:
        by_replica = [{replica: fact for ids, fact in parts for replica in ids} for parts in facts]
        return [[versions[replica] for replica in range(self.group.size)] for versions in by_replica]

    def collect(self, place: str, values: Sequence[Parts]) -> list[list[Any]]:
        results = []
        for parts in values:
            blocks, shapes = self.as_blocks(place, parts)
            stacked = _bind(_stack, blocks, size=self.group.size)
            results.append([unpadded(stacked[replica], shape) for replica, shape in enumerate(shapes)])
        return results

    def as_blocks(self, place: str, parts: Parts) -> tuple[Parts, tuple[tuple[int, ...], ...]]:
        """The parts padded to one shape, and each replica's true shape."""
        (signatures,) = self.tell(place, [[(ids, signature(piece)) for ids, piece in parts]])
        check_alike(place, signatures, same_from=None)
        shapes = tuple(tuple(shape) for _, shape in signatures)
        return [(ids, padded(jnp.asarray(piece), block_shape(shapes))) for ids, piece in parts], shapes

    def sum(
        self, place: str, values: Sequence[Parts], among: ReplicaIds, bucketing: Bucketing | None = None
    ) -> list[Any]:
        return [_bind(_sum, _among(parts, among), bucketing=bucketing) for parts in values]

    def agree(
        self, place: str, values: Sequence[Parts], among: ReplicaIds, complaints: Sequence[str | None]
    ) -> list[Any]:
        pairs = zip(values, complaints, strict=True)
        return [_bind(_agree, _among(parts, among), complaint=complaint) for parts, complaint in pairs]


def choose(parts: Parts) -> jax.Array:
    """On each device, the part of its own replica."""
    return _bind(_choose, parts)


def join(block: jax.Array, shapes: Sequence[tuple[int, ...]]) -> jax.Array:
    """The global batch, from a replica's block of it."""
    return _join(block, counts=tuple(shape[0] for shape in shapes))  # type: ignore[no-any-return]


def from_first_replica(value: Any) -> jax.Array:
    """Replica 0's value, on every device."""
    return _bind(_sum, [((0,), value)], bucketing=None)


def from_all_replicas(parts: Parts, count: int, bucketing: Bucketing | None) -> jax.Array:
    """The parts of so many replicas, which have one shape, one below the other."""
    return _bind(_sum, [(ids, among_zeros(own, 0, _id(), count)) for ids, own in parts], bucketing=bucketing)


def among_zeros(block: jax.Array, dimension: int, replica: Any, replicas: int) -> jax.Array:
    """A replica's part of a sum that joins the blocks of all."""
    shape = [size * replicas if d == dimension else size for d, size in enumerate(block.shape)]
    start = replica * block.shape[dimension]
    return jax.lax.dynamic_update_slice_in_dim(jnp.zeros(shape, block.dtype), block, start, dimension)


def cut_up(block: jax.Array, shapes: Sequence[tuple[int, ...]]) -> Parts:
    """The parts of a stacked argument, from a device's block of it."""
    replicas = sorted(range(len(shapes)), key=shapes.__getitem__, reverse=True)
    return [(tuple(ids), unpadded(block, shape)) for shape, ids in itertools.groupby(replicas, shapes.__getitem__)]


def _bind(marker: Any, parts: Parts, **params: Any) -> jax.Array:
    values = [jnp.asarray(value) for _, value in parts]
    return marker(*values, groups=tuple(ids for ids, _ in parts), **params)  # type: ignore[no-any-return]


def _among(parts: Parts, replicas: ReplicaIds) -> Parts:
    overlaps = [(tuple(replica for replica in ids if replica in replicas), value) for ids, value in parts]
    return [(ids, value) for ids, value in overlaps if ids]


def _kind(value: Any) -> Any:
    leaves, structure = jax.tree.flatten(value)
    return structure, tuple(str(signature(leaf)) if is_numeric(leaf) else id(leaf) for leaf in leaves)
