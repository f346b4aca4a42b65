"""Replicas that hold real arrays. Between workers these take the hosts' channel, so a failure is heard at once."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.adapters.jax_tracing import is_traced, on_device
from instep.base.errors import InputError
from instep.engine.graph import accumulator
from instep.engine.replicas.backend import (
    CollectiveBackend,
    Parts,
    ReplicaIds,
    SingleReplicaBackend,
    is_numeric,
)
from instep.state.exchange import checksum, chiefs_versions, share_arrays
from instep.state.options import Bucketing
from instep.state.replica_group import ReplicaGroup

import jax
import jax.numpy as jnp


class EagerBackend(CollectiveBackend):
    """Each local replica has a pass of its own, on its own device."""

    @functools.cached_property
    def _joined(self) -> dict[int, tuple[Any, Any]]:
        return {}

    def groups(self, values: Sequence[Parts]) -> list[ReplicaIds]:
        return [(replica,) for replica in self.group.local]

    def local_parts(self, values: Sequence[Any]) -> Parts:
        return list(zip(self.groups(()), values, strict=True))

    def local_values(self, parts: Parts) -> list[Any]:
        return [value for _, value in parts]

    def replica_id(self, ids: ReplicaIds) -> jax.Array:
        return jnp.asarray(ids[0], "int32")

    def bring(self, value: Any, ids: ReplicaIds) -> Any:
        return jax.tree.map(lambda leaf: on_device(self._whole(leaf), self.group.devices[ids[0]]), value)

    def _whole(self, value: Any) -> Any:
        """The workers join a sharded array once, however many replicas each has."""
        if not isinstance(value, jax.Array) or is_traced(value) or value.is_fully_replicated:
            return value
        if id(value) not in self._joined:
            self._joined[id(value)] = (value, on_device(value, self.group.device))
        return self._joined[id(value)][1]

    def take(self, parts: Parts, ids: ReplicaIds) -> Any:
        with self.enter(ids):
            value = jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_numeric(leaf) else leaf, dict(parts)[ids])
        return self.bring(value, ids)

    def is_common(self, array: Any) -> bool:
        return len(self.group.local) > 1

    def fingerprint(self, array: Any) -> int | None:
        return checksum(array)

    def joint_work(self) -> contextlib.AbstractContextManager[None]:
        return self.group.workers.joint_work()

    def tell(self, place: str, facts: Sequence[Parts]) -> list[list[Any]]:
        return self._by_replica(place, self.group.workers.gather(place, [self.local_values(parts) for parts in facts]))

    def collect(self, place: str, values: Sequence[Parts]) -> list[list[Any]]:
        own = [[on_device(array, self.group.device) for _, array in parts] for parts in values]
        offers = share_arrays(self.group.workers, place, list(itertools.chain(*own)), list(map(len, own)))
        by_worker = [(iter(arrays), counts) for arrays, counts in offers]
        return self._by_replica(place, [[list(itertools.islice(a, n)) for n in counts] for a, counts in by_worker])

    def sum(
        self, place: str, values: Sequence[Parts], among: ReplicaIds, bucketing: Bucketing | None = None
    ) -> list[Any]:
        if bucketing and bucketing.dtype and self.group.size > 1:
            narrow = [[(ids, array.astype(bucketing.dtype)) for ids, array in parts] for parts in values]
            found = zip(self.collect(place, narrow), values, strict=True)
            return [_total([arrays[r].astype(parts[0][1].dtype) for r in among]) for arrays, parts in found]
        sizes = [parts[0][1].nbytes for parts in values]
        packs = bucketing.split(sizes) if bucketing else [list(range(len(values)))] * bool(values)
        collected = [arrays for pack in packs for arrays in self.collect(place, [values[index] for index in pack])]
        return [_total([arrays[replica] for replica in among]) for arrays in collected]

    def agree(
        self, place: str, values: Sequence[Parts], among: ReplicaIds, complaints: Sequence[str | None]
    ) -> list[Any]:
        sums = self.tell(place, [[(ids, checksum(array)) for ids, array in parts] for parts in values])
        # Another kind of device rounds in its own way.
        platform = self.group.devices[among[0]].platform
        comparable = [replica for replica in among if self.group.devices[replica].platform == platform]
        for checks, complaint in zip(sums, complaints, strict=True):
            if complaint and len({checks[replica] for replica in comparable}) > 1:
                raise InputError(complaint)
        agreed = [parts[0][1] for parts in values]
        if disputed := [index for index, checks in enumerate(sums) if len(set(checks)) > 1]:
            for index, arrays in zip(disputed, self.collect(place, [values[i] for i in disputed]), strict=True):
                if complaints[index] or len({sums[index][replica] for replica in among}) == 1:
                    agreed[index] = jnp.asarray(arrays[among[0]])
                else:
                    agreed[index] = _total([arrays[replica] for replica in among], divisor=len(among))
        return agreed

    def chiefs_values(self, place: str, values: Sequence[Any]) -> dict[int, Any]:
        return chiefs_versions(self.group.workers, place, values)[0]

    def _by_replica(self, place: str, by_worker: list[list[list[Any]]]) -> list[list[Any]]:
        counts = [len(values) for values in by_worker]
        if len(set(counts)) > 1:
            raise InputError(
                f"The workers bring different numbers of values to {place}: {counts}. Give each the same structure."
            )
        return [self.group.by_replica(value) for value in zip(*by_worker, strict=True)]


def _total(arrays: Sequence[Any], divisor: int = 1) -> jax.Array:
    """Add in replica order, so that every worker gets the same bits."""
    dtype = arrays[0].dtype
    total = functools.reduce(jnp.add, [jnp.asarray(array, accumulator(dtype)) for array in arrays])
    return (total if divisor == 1 else total / divisor).astype(dtype)


def backend_for(group: ReplicaGroup, what: str) -> CollectiveBackend:
    """How `group`'s replicas run at this point of the program."""
    scope = keras_state.current_scope()
    traced = None if scope is None or group.is_default else scope.root.backend(group)
    if group.size == 1:
        return SingleReplicaBackend(group)
    if jax_tracing.current_trace() is not (jax_tracing.EAGER if traced is None else scope.root.trace):
        raise RuntimeError(
            f"{what} cannot be used inside a JAX transformation such as jax.jit, jax.grad or lax.scan. Compile with "
            "instep.function, differentiate inside the replica with instep.value_and_grad, and loop with "
            "instep.function(steps=n)."
        )
    return traced or EagerBackend(group)
