"""Watch each step that the program takes: its variables before and after, and its results."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.frames import own_line
from instep.cluster import job
from instep.data.keras_input import rows_in
from instep.engine.passes.global_batch import GlobalBatch
from instep.engine.replicas.backend import is_array
from instep.engine.replicas.values import Spread, flatten
from instep.engine.step import Step
from instep.state.mesh import DeviceMesh, split_rows
from instep.state.replica_group import ReplicaGroup
from instep.tools.verification.inputs import Inputs
from instep.tools.verification.probes import Probes
from instep.tools.verification.pytrees import Pytrees
from instep.tools.verification.side import Moment, Observation, Side, Values
from instep.tools.verification.variables import Key

import jax
import numpy as np

_WATCHED = 4  # calls at each line, in times the steps of a first pass. Later, each power of two is.
_OF_RESULTS = ("strategy.reduce", "strategy.gather", "optimizer.apply")
_LENGTHS = ("epochs", "steps_per_epoch", "validation_steps", "steps")
_METHODS = {"train": "fit", "test": "evaluate"}


class Enough(BaseException):
    """Ends the program. Its own handlers of errors let this pass."""


class Steps:
    """A step is a call from outside all others: of a compiled function, a strategy, an optimizer or a Keras loop."""

    def __init__(self, side: Side) -> None:
        self.running: Observation | None = None
        self.pieces: Sequence[int] = ()  # each replica's rows, in the latest step that had any
        self.group: ReplicaGroup | None = None  # the latest to be made or to run
        self.inputs, self.probes = Inputs(side), Probes(side.variables)
        self._side, self._pytrees = side, Pytrees(side)
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._calls = 0
        self._with_parts: set[str] = set()  # the steps whose results may be a replica's own
        self._skipped = 0  # the latest call that went unwatched
        self._meshes: dict[str, DeviceMesh] = {}  # by a step's name, the replicas that it uses
        self._before: Values | None = None  # the variables before the running step, if that is watched

    @property
    def has_skipped(self) -> bool:
        """Whether any call has gone unwatched."""
        return self._skipped > 0

    def watch(self, name: str, call: Callable[[Any], Any], arguments: Any = None, is_of_keras: bool = False) -> Any:
        """`call(arguments)` as a step."""
        if self.running or jax_tracing.current_trace() is not jax_tracing.EAGER or keras_state.current_scope():
            return call(arguments)
        side, line, self._before = self._side, own_line(), None
        self._counts[name, line] += 1
        step = Observation(name, line, self._counts[name, line])
        is_joint = job.workers().all_came(f"a step of {name} at {line}")
        self._calls += is_joint
        if (name, line) in side.outcome.calls:
            side.outcome.calls[name, line] = step.number
        self.pieces = (is_joint and _pieces_in(arguments)) or self.pieces
        if is_joint and not self._is_skipped(step):
            step.earlier = self._results(None, is_of_keras=False) if self._skipped else {}
            arguments, step.pieces = self.inputs.by_hand(step, arguments, self.group), tuple(self.pieces)
            self._before = self._settle(step, side.variables.read(), "start")
        self.running = step
        result = call(arguments)
        self.probes.empty_into(step)
        self.running = None
        state = self._pytrees.follow(step, result)
        return result if self._before is None else self._conclude(step, self._before, state, result, is_of_keras)

    def of_a_strategy(self, method: str, group: ReplicaGroup, run: Callable[..., Any], arguments: Any) -> Any:
        """`run(*arguments)`, for one of a strategy's methods."""
        name = f"strategy.{method}"
        if method == "local_results":
            self._with_parts.update([self.running.name] if self.running else [])
            return run(*arguments)
        if method != "run":
            self._meshes[name] = group.mesh
        elif not (self.running and self.running.name in _METHODS.values()):
            self.group, self._meshes[self.running.name if self.running else name] = group, group.mesh
        return self.watch(name, lambda own: run(*own), arguments)

    def of_keras(self, kind: str, group: ReplicaGroup, run: Callable[[Any], Any], data: Any) -> Any:
        """`run(data)`, for a step of one of Keras's loops."""
        if kind not in _METHODS:
            return run(data)
        self._meshes[_METHODS[kind]] = group.mesh
        self.pieces = _pieces_in(data) or list(map(len, split_rows(rows_in(data), group.size)))
        return self.watch(_METHODS[kind], lambda _: run(data), is_of_keras=True)

    def loop_of_keras(self, method: str, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Shorten it."""
        if method in _METHODS.values():
            self._counts[f"a whole {method}", line := own_line()] += 1
            lengths = {name: arguments.get(name) for name in _LENGTHS}
            self._side.start_loop(
                (method, line, self._counts[f"a whole {method}", line]), f"{method} ({line})", lengths
            )
        if method == "fit" and not self._side.settings.is_in_full:
            arguments["epochs"] = min(arguments["epochs"], arguments["initial_epoch"] + 2)
        # Training may be about to use the predictions.
        return self.inputs.whole(method == "predict_on_batch" or (method == "predict" and not self._side.outcome.steps))

    def execute(self, compiled: Step, arrays: list[Any]) -> Any:
        """Run a compiled function, on the other run's state if that is among its arguments."""
        step = self.running
        if step is None or step.name != compiled.name or self._before is None:
            return compiled([self._pytrees.stand_ins(arrays)])
        if compiled.group is not None:
            self._meshes[step.name] = compiled.group.mesh
            step.is_global = compiled.signature.batch is not None and isinstance(compiled.partitioner, GlobalBatch)
        if state := self._pytrees.before(step, compiled, arrays):
            self._before |= self._settle(step, state, "compiled")
        return compiled([self._pytrees.stand_ins(arrays)])

    def _conclude(
        self, step: Observation, before: Values, state: dict[Key, Any], result: Any, is_of_keras: bool
    ) -> Any:
        """Compare what the step has done. `state` has the results that are new values of its arguments."""
        side, mesh = self._side, self._meshes.get(step.name) or self._meshes.get("strategy.run")
        step.replicas = mesh.replicas if mesh else 1
        step.results = self._results(None if step.name in self._with_parts else result, is_of_keras, state.values())
        values = side.variables.read() | {key: np.array(array) for key, array in state.items()}
        has_gradients = bool(step.gradients)
        step.gradients += filter(None, [state and self._pytrees.gradients(step, values)])
        after = self._settle(step, values, "end")
        weights = (key for key in before.keys() & after.keys() if side.variables.is_learned(key))
        if has_gradients or any(before[key].tobytes() != after[key].tobytes() for key in weights):
            side.outcome.calls[step.name, step.line] = step.number
            side.has_trained(step, max(mesh.jax_mesh.size if mesh else 1, side.variables.devices))
        if not state:
            return result
        leaves, structure = jax.tree.flatten(result)
        self._pytrees.follow(step, result := jax.tree.unflatten(structure, self._pytrees.stand_ins(leaves)))
        return result

    def _is_skipped(self, step: Observation) -> bool:
        """A line's later calls only lead on to the rest of the program. This ends the run when they take too long."""
        side, follows = self._side, 0 < self._skipped == self._calls - 1 and step.name in _OF_RESULTS
        is_late = step.number > _WATCHED * side.settings.steps
        is_skipped = not side.settings.is_in_full and (follows or (is_late and step.number.bit_count() > 1))
        if (is_late or is_skipped) and not side.may_go_on(self._calls, not is_skipped):
            side.outcome.stop = f"verify stopped the program at {step}. What comes later was not checked."
            raise Enough
        self._skipped = self._calls if is_skipped else self._skipped
        return is_skipped

    def _settle(self, step: Observation, values: Values, moment: Moment) -> Values:
        assigned, variables = self._side.settle(step, values, moment), self._side.variables.by_key
        for key in assigned.keys() & variables:
            keras_state.set_own_value(variables[key], jax.numpy.array(assigned[key]))
        self._pytrees.assign(assigned)
        return values | assigned

    def _results(self, result: Any, is_of_keras: bool, state: Iterable[Any] = ()) -> dict[tuple[int, str], np.ndarray]:
        """Those that are the same on all replicas. A metric has a number, which tells it from others of its name."""
        left_out = set(map(id, state))
        if is_of_keras and isinstance(result, dict):
            named = {(0, f"the metric {name}"): value for name, value in result.items()}
        else:
            named = {(0, "the result"): result, **self._side.variables.results()}
        return {
            (number, name + jax.tree_util.keystr(path)): np.array(leaf)
            for (number, name), value in named.items()
            for path, leaf in jax.tree.flatten_with_path(value)[0]
            if is_array(leaf) and id(leaf) not in left_out and not jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        }


def _pieces_in(arguments: Any) -> list[int]:
    """Each replica's rows, where the arguments hold a batch."""
    for leaf in flatten(arguments)[0]:
        if isinstance(leaf, Spread) and leaf.is_input and leaf.stackable() and all(shapes := leaf.signature()[0]):
            return [shape[0] for shape in shapes]
    return []
