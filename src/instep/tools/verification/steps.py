"""Watch each step that the program takes: its variables before and after, and its results."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import instep
from instep.base.adapters import jax_tracing, keras_hooks, keras_state
from instep.base.adapters.patching import wrap
from instep.base.frames import own_line
from instep.cluster import job
from instep.data.keras_input import rows_in
from instep.engine.function import Function
from instep.engine.replicas.backend import is_array
from instep.engine.replicas.values import Spread, flatten
from instep.state.mesh import DeviceMesh, split_rows
from instep.state.replica_group import ReplicaGroup
from instep.tools.verification.inputs import Inputs
from instep.tools.verification.probes import Probes
from instep.tools.verification.side import Observation, Side, Values
from instep.training import steps
from instep.training.driver import ModelDriver
from instep.training.strategies.base import Strategy

import jax
import keras
import numpy as np

instep.Strategy  # noqa: B018 - The probes lie above the aliases that this loads.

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
        self._side, self._inputs, self._probes = side, Inputs(side), Probes(side.variables)
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._calls = 0
        self._with_parts: set[str] = set()  # the steps whose results may be a replica's own
        self._skipped = 0  # the latest call that went unwatched
        self._group: ReplicaGroup | None = None  # of the latest scope or run
        self._meshes: dict[str, DeviceMesh] = {}  # by a step's name, the replicas that it uses
        wrap(Strategy, "scope", self._scope)
        wrap(Strategy, "run", self._run)
        wrap(Strategy, "reduce", functools.partial(self._combine, "strategy.reduce"))
        wrap(Strategy, "gather", functools.partial(self._combine, "strategy.gather"))
        wrap(Strategy, "local_results", self._local_results)
        wrap(keras.optimizers.Optimizer, "__init__", self._new_optimizer)
        wrap(Function, "_run_calls", self._call)
        wrap(steps.ModelSteps, "_run", self._step_of_keras)
        wrap(ModelDriver, "run", self._loop_of_keras)
        keras_hooks.intercept("apply_gradients")(self._apply)

    @property
    def has_skipped(self) -> bool:
        """Whether any call has gone unwatched."""
        return self._skipped > 0

    def _watch(self, name: str, call: Callable[[Any], Any], arguments: Any = None, is_of_keras: bool = False) -> Any:
        """`call(arguments)` as a step."""
        if self.running or jax_tracing.current_trace() is not jax_tracing.EAGER or keras_state.current_scope():
            return call(arguments)
        side, line = self._side, own_line()
        self._counts[name, line] += 1
        step = Observation(name, line, self._counts[name, line])
        is_joint = job.workers().all_came(f"a step of {name} at {line}")
        self._calls += is_joint
        if (name, line) in side.outcome.calls:
            side.outcome.calls[name, line] = step.number
        is_watched = is_joint and not self._is_skipped(step)
        if is_watched:
            step.earlier = self._results(None, is_of_keras=False) if self._skipped else {}
            arguments = self._inputs.by_hand(step, arguments, self._group)
            self.pieces = _pieces_in(arguments) or self.pieces
            step.is_uneven, step.rows = len(set(self.pieces)) > 1, sum(self.pieces)
            before = self._settle(step, is_over=False)
        self.running = step
        result = call(arguments)
        self._probes.empty_into(step)
        self.running = None
        if is_watched:
            mesh = self._meshes.get(name) or self._meshes.get("strategy.run")
            step.replicas = mesh.replicas if mesh else 1
            step.results = self._results(None if name in self._with_parts else result, is_of_keras)
            after = self._settle(step, is_over=True)
            weights = (key for key in before.keys() & after.keys() if side.variables.is_learned(key))
            if step.gradients or any(before[key].tobytes() != after[key].tobytes() for key in weights):
                side.outcome.calls[name, line] = step.number
                side.has_trained(step, max(mesh.jax_mesh.size if mesh else 1, side.variables.devices))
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

    def _settle(self, step: Observation, is_over: bool) -> Values:
        values = self._side.variables.read()
        assigned = self._side.settle(step, values, is_over)
        for key, value in assigned.items():
            keras_state.set_own_value(self._side.variables.by_key[key], jax.numpy.array(value))
        return values | assigned

    def _results(self, result: Any, is_of_keras: bool) -> dict[tuple[int, str], np.ndarray]:
        """Those that are the same on all replicas. A metric has a number, which tells it from others of its name."""
        if is_of_keras and isinstance(result, dict):
            named = {(0, f"the metric {name}"): value for name, value in result.items()}
        else:
            named = {(0, "the result"): result, **self._side.variables.results()}
        return {
            (number, name + jax.tree_util.keystr(path)): np.array(leaf)
            for (number, name), value in named.items()
            for path, leaf in jax.tree.flatten_with_path(value)[0]
            if is_array(leaf) and not jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        }

    def _scope(self, stock: Any, strategy: Strategy) -> Any:
        self._group = self._group if self.running else strategy._group
        return stock(strategy)

    def _run(
        self, stock: Any, strategy: Strategy, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None
    ) -> Any:
        if not (self.running and self.running.name in _METHODS.values()):
            self._group = strategy._group
            self._meshes[self.running.name if self.running else "strategy.run"] = strategy._group.mesh
        return self._watch("strategy.run", lambda own: stock(strategy, fn, *own, options), (args, kwargs))

    def _combine(self, name: str, stock: Any, strategy: Strategy, *args: Any, **kwargs: Any) -> Any:
        self._meshes[name] = strategy._group.mesh
        return self._watch(name, lambda _: stock(strategy, *args, **kwargs))

    def _local_results(self, stock: Any, strategy: Strategy, value: Any) -> Any:
        self._with_parts.update([self.running.name] if self.running else [])
        return stock(strategy, value)

    def _new_optimizer(self, stock: Any, optimizer: keras.Optimizer, *args: Any, **settings: Any) -> None:
        """A schedule or a limit may begin to matter only after the steps that are compared."""
        stock(optimizer, *args, **settings)
        schedule = getattr(settings.pop("learning_rate", None), "__dict__", {})
        found = jax.tree.flatten_with_path({**schedule, **settings})[0]
        numbers = {jax.tree_util.keystr(path, simple=True, separator=" "): own for path, own in found}
        self._side.outcome.optimizers.append({name: own for name, own in numbers.items() if type(own) in (int, float)})

    def _call(self, stock: Any, function: Function, calls: list[Any]) -> Any:
        name = getattr(function, "__name__", "instep.function")
        return [self._watch(name, lambda own: stock(function, [own]), call) for call in calls][-1]

    def _apply(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        return self._watch("optimizer.apply", lambda _: stock(*args, **kwargs))

    def _loop_of_keras(self, stock: Any, driver: ModelDriver, method: str, loop: Any, arguments: Any) -> Any:
        if method in _METHODS.values():
            self._counts[f"a whole {method}", line := own_line()] += 1
            lengths = {name: arguments.get(name) for name in _LENGTHS}
            self._side.start_loop(
                (method, line, self._counts[f"a whole {method}", line]), f"{method} ({line})", lengths
            )
        if method == "fit" and not self._side.settings.is_in_full:
            arguments["epochs"] = min(arguments["epochs"], arguments["initial_epoch"] + 2)
        # Training may be about to use the predictions.
        with self._inputs.whole(method == "predict_on_batch" or (method == "predict" and not self._side.outcome.steps)):
            return stock(driver, method, loop, arguments)

    def _step_of_keras(self, stock: Any, step: steps.ModelSteps, data: Any) -> Any:
        if step._kind not in _METHODS:
            return stock(step, data)
        self._meshes[_METHODS[step._kind]] = step._group.mesh
        self.pieces = _pieces_in(data) or list(map(len, split_rows(rows_in(data), step._group.size)))
        return self._watch(_METHODS[step._kind], lambda _: stock(step, data), is_of_keras=True)


def _pieces_in(arguments: Any) -> list[int]:
    """Each replica's rows, where the arguments hold a batch."""
    for leaf in flatten(arguments)[0]:
        if isinstance(leaf, Spread) and leaf.is_input and leaf.stackable() and all(shapes := leaf.signature()[0]):
            return [shape[0] for shape in shapes]
    return []
