"""Where a thread is: outside every strategy, in a scope, or in a replica."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from instep.base.adapters import jax_tracing, keras_state
from instep.state.replica_group import ReplicaGroup

import jax


class Batch(NamedTuple):
    """A distributed batch on which a step computes as one array."""

    rows: int
    group: ReplicaGroup


@dataclass(frozen=True)
class ExecutionContext:
    """A thread's surroundings. A replica starts with those of the call to `run`."""

    group: ReplicaGroup | None = None
    thread: Any = None  # the engine's ReplicaThread, inside `strategy.run`
    call: Any = (
        None  # the Keras layer, loss or metric that the replica thread is in, which behaves as on the global batch
    )
    batch: Batch | None = None
    cross_replica: bool = False
    building: bool = False  # a layer is making its variables, which is no part of the step
    updating: bool = False  # an optimizer is assigning values that need no aggregation
    creators: tuple[Callable[..., Any], ...] = ()
    created: list[Any] | None = None  # collects the new variables
    policy: Any = None  # how new variables are sharded
    variable_prefix: str = ""
    reuse: Any = False


class _Thread(threading.local):
    place = ExecutionContext()


_thread = _Thread()


def here() -> ExecutionContext:
    """This thread's place."""
    return _thread.place


@contextlib.contextmanager
def at(place: ExecutionContext, **changes: Any) -> Iterator[None]:
    """A block in which this thread is at `place`, with `changes`."""
    thread = _thread  # A scope that is never left ends at exit, when the module's names are gone.
    outer, thread.place = thread.place, dataclasses.replace(place, **changes)
    try:
        yield
    finally:
        thread.place = outer


def replica_thread() -> Any:
    """The running replica, if it is one of several and the code is the user's own for one replica."""
    place = _thread.place
    return place.thread if place.thread and place.thread.group.size > 1 and not (place.building or place.call) else None


def global_batch() -> Batch | None:
    """The batch of the running step, unless the code is in a replica."""
    return None if _thread.place.thread else _thread.place.batch


def speak_of_replicas() -> None:
    """Say that the running code is written for one replica. A Keras object that does so is left to itself."""
    if _thread.place.call is not None:
        _thread.place.call.speak_of_replicas()


def check_entry(group: ReplicaGroup, what: str) -> None:
    """Refuse to do `what` for `group` inside a replica, or inside another strategy's scope."""
    place = _thread.place
    if place.thread is not None:
        raise RuntimeError(
            f"{what} cannot be used inside strategy.run. Move it out of the replica's function, or into a function "
            "that you give to get_replica_context().merge_call. To combine values in a replica, use "
            "get_replica_context().all_reduce or all_gather."
        )
    if place.group not in (None, group) and place.group is not None and not place.group.is_default:
        raise RuntimeError(
            f"{what} of {group!r} cannot be used inside the scope of {place.group!r}. Leave that one first."
        )


@contextlib.contextmanager
def scope(group: ReplicaGroup) -> Iterator[None]:
    """The block of `Strategy.scope`."""
    check_entry(group, "The scope")
    with (
        at(here(), group=group, cross_replica=not group.is_default),
        jax.default_device(group.device),
        policy_scope(group.policy),
    ):
        yield


@contextlib.contextmanager
def policy_scope(standing: Any) -> Iterator[None]:
    """A block whose new variables follow a policy. Its end checks that each rule has found a use."""
    around = here().policy
    # A layout that the user has chosen outranks a strategy's.
    stays = around is not None and standing is not None and around.is_explicit and not standing.is_explicit
    if standing is None or stays or (around is not None and around.source is standing.source):
        yield
        return
    policy = standing.for_block()
    with at(here(), policy=policy):
        yield
    policy.check(in_use=False)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """A block that computes at once and assigns the variables themselves, even while a step is being traced."""
    with at(here(), building=True), keras_state.use_scope(None), jax_tracing.use_trace(jax_tracing.EAGER):
        yield


def in_cross_replica_context() -> bool:
    """Whether this thread is in a strategy's scope, or in a merge function, and not in a replica."""
    return _thread.place.cross_replica
