"""Read and assign arrays that are sharded over several workers, without ever waiting for one that will not come.

As a rule all workers must ask for the same thing, and one that asks alone gets an error. Inside `serving`, any worker
may ask for a variable, because the others stay to help until all have reached the end of the block.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters import keras_state
from instep.base.errors import ClusterError
from instep.base.frames import call_site, own_line
from instep.base.host_arrays import is_in_a_file
from instep.base.numbering import Numbering
from instep.cluster import job
from instep.state import context
from instep.state.exchange import checksum, chiefs_versions, from_chief, share_arrays
from instep.state.scopes import StateScope
from instep.state.sharding import hdf5, padding, shards

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding

_PLACE = "an exchange of shards"
# Each is added when its sharding is decided, which all workers do together. A worker's own variables do not count.
joint_variables: Numbering[keras.Variable] = Numbering()
_SAMPLES = 61
_serving = 0  # open blocks


def require_all(what: str, which: Any = None) -> None:
    """Raise unless every worker has come to do `what`, to the same thing. In a replica they all have."""
    if context.here().thread is None and not job.workers().all_came(f"{what} ({which})"):
        raise alone(what)


def run_together(program: str) -> None:
    """Raise unless every worker has come to run one of JAX's programs, whose collectives could not be interrupted."""
    workers, place, in_replica = job.workers(), f"{program} at {call_site()}", context.here().thread is not None
    if _serving and not (in_replica or workers.is_side_thread()):
        wishes = _round(["run", place])[0]
        while any(wish[0] not in ("run", "wait") for wish in wishes):  # Another worker needs help first.
            wishes = _round(["run", place])[0]
        have_come = wishes.count(["run", place]) == len(wishes)
    else:
        have_come = workers.all_came(place, takes_turns=in_replica, kind="a JAX program")
    if not have_come:
        raise ClusterError(
            f"{workers.names[workers.rank]} runs {program} at {own_line() or 'an unknown line'} on an array that spans "
            "the workers, and the others have not come to do the same. Make this call on every worker, from the main "
            "thread, and not under `if strategy.is_chief`."
        )


def has_variables() -> bool:
    """Whether any variable has been sharded over several workers. Each collects its garbage at a time of its own."""
    return bool(joint_variables.count)


def chiefs(what: str, values: list[Any], which: Any = None) -> list[Any]:
    """The chief's version of arrays that each worker has made by itself."""
    workers = job.workers()
    require_all(what, which)
    with workers.joint_work():
        settled, _ = chiefs_versions(workers, what, values)
    return [settled.get(index, value) for index, value in enumerate(values)]


@hdf5.needed_by_drafts()
def read(array: jax.Array) -> np.ndarray:
    """The whole of an array."""
    number = next((n for n, own in joint_variables.alive().items() if keras_state.holds(own, array)), None)
    name = "an array" if number is None else joint_variables[number].name
    what = f"read {name} of shape {array.shape}"
    if number is None or not _serving:
        require_all(what, call_site() if number is None else number)
        with job.workers().joint_work():
            return shards.join(job.workers(), what, array)
    return _round(["read", number])[1][number]  # type: ignore[no-any-return]


def assign(variable: keras.Variable, value: Any, sharding: NamedSharding) -> Any:
    """A whole value, as the shards that the variable is to hold."""
    number, what = joint_variables.add(variable), f"assign {variable.name} of shape {variable.shape}"
    if _serving:
        _round(["assign", number, _fingerprint(value)], value)
        return keras_state.held(variable)
    require_all(what, number)
    with job.workers().joint_work():
        if len(set(job.workers().gather(what, _fingerprint(value)))) > 1:
            value = from_chief(job.workers(), what, np.asarray(value, _dtype(variable)))
    return in_shards(variable, value, sharding)


def in_shards(variable: keras.Variable, value: Any, sharding: NamedSharding) -> Any:
    """This worker's shards of a whole value, as the variable holds them."""
    return padding.Stored(padding.cut(value, sharding, _dtype(variable)), variable.shape)


def _dtype(variable: keras.Variable) -> Any:
    return jax.dtypes.canonicalize_dtype(keras_state.own_dtype(variable))


def _fingerprint(value: Any) -> int:
    """Of an array in a file, which no worker is to read whole, only some evenly spread entries count."""
    if not is_in_a_file(value) or value.size <= _SAMPLES:
        return checksum(value)
    return checksum(value[np.unravel_index(np.linspace(0, value.size - 1, _SAMPLES).astype(int), value.shape)])


def is_serving() -> bool:
    """Whether this is inside `serving`."""
    return bool(_serving)


def compute(variable: keras.Variable) -> None:
    """Inside `serving`, have all workers give the variable its first value."""
    _round(["compute", joint_variables.add(variable)])


def write_once(path: str, write: Callable[[], None]) -> None:
    """As `ProcessGroup.write_once`, for a file that holds sharded variables."""
    if not _serving:
        require_all("save a model")
    with serving():
        wishes, _ = _round(["write", path])
        if job.workers().is_chief or wishes[0] != ["write", path]:
            with keras_state.use_scope(scope := _WholeValues()):
                write()
            scope.commit()


class _WholeValues(StateScope):
    """The writer computes on whole values of its own, as when a layer adds its LoRA factors to its kernel."""

    _latest: tuple[Any, Any] = (None, None)

    def read_below(self, variable: keras.Variable) -> Any:
        array = padding.stored_array(variable) if self.parent is None else super().read_below(variable)
        if not isinstance(array, jax.Array) or len(array.sharding.device_set) == 1:
            return array
        if array is not self._latest[0]:
            self._latest = (None, None)
            value = padding.cropped(shards.whole(array), variable.shape)
            self._latest = array, jax.device_put(value, jax.local_devices()[0])
        return self._latest[1]


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """A block in which one worker may read or assign a variable alone."""
    global _serving
    _serving += 1
    try:
        with job.workers().joint_work():
            yield
            _wait(2 * _serving)
    finally:
        _serving -= 1


@contextlib.contextmanager
def _not_serving() -> Iterator[None]:
    global _serving
    depth, _serving = _serving, 0
    try:
        yield
    finally:
        _serving = depth


def wait_for_all() -> None:
    """Inside `serving`, help the others until they have come this far."""
    if _serving:
        _wait(2 * _serving + 1)


def _wait(depth: int) -> None:
    """Help until all wait. Those in the innermost block leave first."""
    while not all(theirs[0] == "wait" and theirs[1] <= depth for theirs in _round(["wait", depth])[0]):
        pass


def _round(wish: list[Any], value: Any = None) -> tuple[list[list[Any]], dict[int, Any]]:
    """Say what this worker wants, and help with what each does. Return all wishes, and this worker's reading."""
    workers, found = job.workers(), {}
    wishes = workers.gather(_PLACE, wish)
    for action, number in sorted({(w[0], w[1]) for w in wishes if w[0] in ("read", "assign", "compute")}, reverse=True):
        variable = joint_variables[number]
        with _not_serving():
            array = padding.stored_array(variable)  # It computes a first value.
        if action == "compute":
            continue
        if action == "read":
            whole = shards.join(workers, _PLACE, array, [r for r, own in enumerate(wishes) if own == [action, number]])
            found.update({number: whole} if wish == [action, number] else {})
            continue
        whole = value
        if any(theirs != wish for theirs in wishes):
            giver = next(rank for rank, theirs in enumerate(wishes) if theirs[:2] == [action, number])
            offered = [np.asarray(value, array.dtype)] if workers.rank == giver else []
            (whole,), _ = share_arrays(workers, _PLACE, offered)[giver]
        keras_state.hold(variable, in_shards(variable, whole, array.sharding))
    return wishes, found


def alone(what: str) -> ClusterError:
    """The error for a worker that wants to do `what` by itself."""
    workers = job.workers()
    return ClusterError(
        f"{workers.names[workers.rank]} wants to {what}, which is sharded over the workers, and the others have not "
        "come to do the same. Make this call on every worker, from the main thread, and not under `if "
        "strategy.is_chief`. A file is still written only once."
    )
