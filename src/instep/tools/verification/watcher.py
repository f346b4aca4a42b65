"""The observers of a run, which hand each of the library's events to the part of `verify` that needs it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from instep.base.errors import InputError
from instep.base.observer import Observer, StepName
from instep.base.storage import AnyPath
from instep.state.replica_group import ReplicaGroup
from instep.tools.verification.checker import Checker
from instep.tools.verification.draws import Draws
from instep.tools.verification.side import Side
from instep.tools.verification.steps import Steps
from instep.training.strategies.base import Strategy

import jax
import keras

_STATISTICS = (
    "Expected: each replica normalises its own rows, so batch normalisation differs from that of one device. For the "
    'comparison, it used the whole batch. To train that way, leave out batch_statistics="replica".'
)
_ROUNDED = (
    "Expected: gradients travel in bfloat16, and so differ from those of one device. For the comparison, they kept "
    "their type. To train that way, leave out gradient_dtype."
)


class Guard(Observer):
    """For any run, even one that is not compared. `aside` says where a change to a path goes."""

    def __init__(self, aside: Callable[[AnyPath], str | None]) -> None:
        self._aside = aside

    def created(self, thing: Any, owner: Any = None, settings: dict[str, Any] | None = None) -> None:
        if isinstance(thing, Strategy):  # The others announce only their replica groups.
            raise InputError(
                "Parameter servers train asynchronously, so no two runs are alike. Verify the program under "
                "instep.create_strategy()."
            )

    def checkpoint_folder(self, path: AnyPath) -> AnyPath:
        """Orbax writes from C++, and a run that resumed a finished job would train no more."""
        return Path(self._aside(path) or path)


class Watcher(Guard):
    """For a run that is compared."""

    def __init__(self, aside: Callable[[AnyPath], str | None], side: Side, steps: Steps) -> None:
        super().__init__(aside)
        self._side, self._steps, self._draws = side, steps, Draws(side, lambda: steps.pieces)
        self._normalisations: list[keras.Layer] = []
        self._wants_own_statistics = False

    def step(self, name: StepName, group: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        self._note_statistics()
        if name in ("train", "test", "predict"):
            return self._steps.of_keras(name, group, run, *arguments)
        return self._steps.of_a_strategy(name, group, run, arguments)

    def function(self, name: str, run: Callable[[list[Any]], Any], calls: list[Any]) -> Any:
        return [self._steps.watch(name, lambda own: run([own]), call) for call in calls][-1]

    def execution(self, step: Any, arrays: list[list[Any]]) -> Any:
        self._note_statistics()
        return self._steps.execute(step, *arrays)

    def keras_loop(self, method: str, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        return self._steps.loop_of_keras(method, arguments)

    def keras_pass(self, source: Any, group: Any, batches: Iterator[Any]) -> Iterator[Any]:
        return self._steps.inputs.of_keras(source, batches, group.workers)

    def distributed_pass(self, dataset: Any, steps: Iterator[Any]) -> Iterator[Any]:
        return self._steps.inputs.of_a_dataset(dataset, steps)

    def gradient(self, function: Callable[..., Any], variables: Any, has_aux: bool, reduce: bool) -> Callable[..., Any]:
        return self._steps.probes.with_loss(function, variables, has_aux, reduce)

    def update(self, optimizer: Any, gradients: Sequence[Any], variables: Any, run: Callable[[], Any]) -> Any:
        apply = functools.partial(self._steps.probes.with_gradients, optimizer, gradients, variables, run)
        return self._steps.watch("optimizer.apply", lambda _: apply())

    def average(self, divisor: Any) -> None:
        self._steps.probes.note_divisor(divisor)

    def added_loss(self, loss: Any) -> None:
        self._steps.probes.note_added_loss(loss)

    def seed(self, common: Any, own: Any) -> Any:
        self._draws.note_own_key()
        return common

    def replica_id(self, value: Any) -> None:
        self._draws.note_replica_id(value)

    def created(self, thing: Any, owner: Any = None, settings: dict[str, Any] | None = None) -> None:
        super().created(thing)
        if isinstance(thing, keras.Variable):
            self._side.variables.enrol(thing, owner)
        elif isinstance(thing, keras.Layer):
            self._normalisations += [thing] * isinstance(thing, keras.layers.BatchNormalization)
            if thing.compute_dtype in ("bfloat16", "float16"):
                self._side.allow_half_precision()
        elif isinstance(thing, keras.Optimizer):
            self._side.outcome.optimizers.append(_numbers_in(dict(settings or {})))
        elif isinstance(thing, ReplicaGroup) and not thing.is_default:
            # The difference is by request, and must hide no other.
            self._wants_own_statistics |= thing.batch_statistics == "replica"
            if thing.gradient_dtype:
                self._side.outcome.note(_ROUNDED)
            self._steps.group, thing.batch_statistics, thing.gradient_dtype = thing, "global", None

    def parallelism(self, options: Any) -> Any:
        """One device runs the plain step, so that the options are checked too."""
        return type(options)() if isinstance(self._side, Checker) else options

    def _note_statistics(self) -> None:
        if self._wants_own_statistics and any(own.trainable and not own.synchronized for own in self._normalisations):
            self._side.outcome.note(_STATISTICS)


def _numbers_in(settings: dict[str, Any]) -> dict[str, float]:
    """An optimizer's. A schedule or a limit may begin to matter only after the steps that are compared."""
    schedule = getattr(settings.pop("learning_rate", None), "__dict__", {})
    found = jax.tree.flatten_with_path({**schedule, **settings})[0]
    return {jax.tree_util.keystr(path, simple=True, separator=" "): n for path, n in found if type(n) in (int, float)}
