"""The one interface through which replicas get their values and combine them, eager or compiled."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import jax_tracing
from instep.state.options import Bucketing
from instep.state.replica_group import ReplicaGroup

import jax
import jax.numpy as jnp
import numpy as np

ReplicaIds = tuple[int, ...]  # the ids of replicas that one pass through Python code stands for
Parts = list[tuple[ReplicaIds, Any]]  # one value that differs between replicas


def all_same(fingerprints: Sequence[Any]) -> bool:
    """Whether the replicas' fingerprints of an array show that all hold the same."""
    return None not in fingerprints and len(set(fingerprints)) == 1


def is_array(value: Any) -> bool:
    """Whether `value` is an array that a device can hold."""
    return isinstance(value, jax.Array) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcV")


def is_numeric(value: Any) -> bool:
    """Whether `value` is such an array, or a Python number."""
    return is_array(value) or isinstance(value, int | float | complex)


class CollectiveBackend(abc.ABC):
    """Each method takes a list of values, so that they can travel together. `place` names the step for errors."""

    def __init__(self, group: ReplicaGroup) -> None:
        self.group = group

    @abc.abstractmethod
    def groups(self, values: Sequence[Parts]) -> list[ReplicaIds]:
        """The passes that this worker needs to run a function on these arguments."""

    @abc.abstractmethod
    def local_parts(self, values: Sequence[Any]) -> Parts:
        """The parts of a value that is given as one for each of this worker's replicas."""

    @abc.abstractmethod
    def local_values(self, parts: Parts) -> list[Any]:
        """The reverse of `local_parts`."""

    def enter(self, ids: ReplicaIds) -> contextlib.AbstractContextManager[Any]:
        """The block in which a group computes."""
        return jax.default_device(self.group.devices[ids[0]])  # type: ignore[no-any-return]

    @abc.abstractmethod
    def replica_id(self, ids: ReplicaIds) -> jax.Array:
        """The id of the replica that is computing."""

    @abc.abstractmethod
    def bring(self, value: Any, ids: ReplicaIds) -> Any:
        """A value that all replicas share, for the use of one group."""

    @abc.abstractmethod
    def take(self, parts: Parts, ids: ReplicaIds) -> Any:
        """A group's own part of a value."""

    @abc.abstractmethod
    def is_common(self, array: Any) -> bool:
        """Whether an array that every group returned must have been made outside the replicas."""

    @abc.abstractmethod
    def tell(self, place: str, facts: Sequence[Parts]) -> list[list[Any]]:
        """For each fact, which JSON can hold, every replica's version."""

    @abc.abstractmethod
    def collect(self, place: str, values: Sequence[Parts]) -> list[list[Any]]:
        """For each value, every replica's array. Their shapes may differ."""

    @abc.abstractmethod
    def sum(
        self, place: str, values: Sequence[Parts], among: ReplicaIds, bucketing: Bucketing | None = None
    ) -> list[Any]:
        """For each value, the sum over the replicas `among`."""

    @abc.abstractmethod
    def agree(
        self, place: str, values: Sequence[Parts], among: ReplicaIds, complaints: Sequence[str | None]
    ) -> list[Any]:
        """For each value, what the replicas `among` hold. Where they differ, raise its complaint, or else average."""

    @abc.abstractmethod
    def fingerprint(self, array: Any) -> int | None:
        """A fact on which the replicas agree only if they all hold the same array. None is that they may differ."""

    def is_known_to_be_shared(self, array: Any) -> bool:
        """Whether one replica can tell by itself that all hold this array."""
        return isinstance(array, np.ndarray)

    def admit(self, argument: Any) -> Any:
        """An argument that all replicas share, in a form that each can use."""
        return jax_tracing.uncommitted(argument, self.group.device)

    def joint_work(self) -> contextlib.AbstractContextManager[None]:
        """A block whose error the other workers must hear of."""
        return contextlib.nullcontext()

    def one_by_one(self) -> "CollectiveBackend | None":
        """A slower backend in which each replica has a pass of its own, if this is not one."""
        return None

    def visible_id(self, ids: ReplicaIds) -> Any:
        """The replica's id, as the user's code gets it."""
        return self.replica_id(ids)

    def chiefs_values(self, place: str, values: Sequence[Any]) -> dict[int, Any]:
        """By position, the chief's version of each variable's value on which the workers differ."""
        return {}


class SingleReplicaBackend(CollectiveBackend):
    """One replica, which has nothing to exchange and so runs under any JAX transformation."""

    def groups(self, values: Sequence[Parts]) -> list[ReplicaIds]:
        return [(0,)]

    def local_parts(self, values: Sequence[Any]) -> Parts:
        return [((0,), values[0])]

    def local_values(self, parts: Parts) -> list[Any]:
        return [parts[0][1]]

    def replica_id(self, ids: ReplicaIds) -> jax.Array:
        return jnp.zeros((), "int32")

    def visible_id(self, ids: ReplicaIds) -> Any:
        return np.int32(0)

    def admit(self, argument: Any) -> Any:
        return super().admit(argument) if self.group.given_mesh is None else argument

    def bring(self, value: Any, ids: ReplicaIds) -> Any:
        return value

    def take(self, parts: Parts, ids: ReplicaIds) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_numeric(leaf) else leaf, parts[0][1])

    def is_common(self, array: Any) -> bool:
        return True

    def fingerprint(self, array: Any) -> int | None:
        return None

    def tell(self, place: str, facts: Sequence[Parts]) -> list[list[Any]]:
        return [[parts[0][1]] for parts in facts]

    def collect(self, place: str, values: Sequence[Parts]) -> list[list[Any]]:
        return self.tell(place, values)

    def sum(
        self, place: str, values: Sequence[Parts], among: ReplicaIds, bucketing: Bucketing | None = None
    ) -> list[Any]:
        return [parts[0][1] for parts in values]

    def agree(
        self, place: str, values: Sequence[Parts], among: ReplicaIds, complaints: Sequence[str | None]
    ) -> list[Any]:
        return self.sum(place, values, among)
