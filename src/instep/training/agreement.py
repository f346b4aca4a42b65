"""Keep the workers' copies of a model equal, whatever each worker's own code does to it between steps."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import keras_trainer
from instep.base.errors import InputError
from instep.cluster.process_group import ProcessGroup
from instep.state.exchange import checksum, settle_disputes
from instep.state.sharding import requests
from instep.state.sharding.policy import is_joint

import keras

_STOPS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Agreement:
    """The chief's variables win, and any worker can stop a loop."""

    def __init__(self, model: keras.Model, workers: ProcessGroup) -> None:
        self._model = model
        self._workers = workers
        self._shared: dict[int, weakref.ref[Any]] = {}  # by variable, the value that all workers are known to hold
        self._stopping = dict.fromkeys(_STOPS, False)
        self._wants_stop = dict.fromkeys(_STOPS, False)

    def note_shared(self, variables: Sequence[keras.Variable]) -> None:
        """Record that every worker holds these variables' present values."""
        if self._workers.count > 1:
            self._shared.update((id(variable), weakref.ref(variable.value)) for variable in variables)

    def begin(self, kind: str, place: str) -> None:
        """Check that the workers built the same model, and then `reach`."""
        if self._workers.count == 1:
            return
        self._wants_stop[kind] = False
        variables = keras_trainer.step_variables(self._model, kind)
        signatures = self._workers.gather(place, [f"{v.name} {v.dtype}{list(v.shape)}" for v in variables])
        for name, signature in zip(self._workers.names, signatures, strict=True):
            pairs = zip([*signatures[0], "nothing"], [*signature, "nothing"], strict=False)
            # Generated names differ when one worker has made more layers, so only types and shapes count.
            if pair := next((p for p in pairs if p[0].rpartition(" ")[2] != p[1].rpartition(" ")[2]), None):
                raise InputError(
                    f"The workers built different models: {self._workers.names[0]} has {pair[0]} where {name} has "
                    f"{pair[1]}. Build and compile the same model on every worker."
                )
        self.reach(kind, place)

    def reach(self, kind: str, place: str) -> None:
        """Share the decision to stop, and the variables that any worker has assigned since the last step."""
        if self._workers.count == 1:
            return
        model = self._model
        variables = keras_trainer.step_variables(model, kind) if keras_trainer.variables_are_current(model) else []
        changed = {str(index): checksum(v.value) for index, v in enumerate(variables) if not self._is_shared(v)}
        stop = self._wants_stop[kind] or bool(getattr(model, _STOPS[kind], False))
        stops, changes = zip(*self._workers.gather(place, [stop, changed]), strict=True)
        self._wants_stop[kind], self._stopping[kind] = False, any(stops)
        setattr(model, _STOPS[kind], any(stops))
        if any(theirs != changes[0] for theirs in changes):
            keras_trainer.settle(model)
            variables = keras_trainer.step_variables(model, kind)
            for index, value in settle_disputes(self._workers, place, changes, lambda i: variables[i].value).items():
                variables[index].assign(value)
        self.note_shared(variables)

    def helping(self) -> contextlib.AbstractContextManager[None]:
        """A block for callbacks, in which one worker may read or assign sharded variables without the others."""
        if self._workers.count > 1 and requests.has_variables():
            return requests.serving(self._model.state_sync)
        return contextlib.nullcontext()

    def hold_back_stop(self, kind: str) -> None:
        """Put off a stop from outside the callbacks, such as a signal handler, until the workers next meet."""
        if self._workers.count > 1 and not self._stopping[kind] and getattr(self._model, _STOPS[kind]):
            self._wants_stop[kind] = True
            setattr(self._model, _STOPS[kind], False)

    def _is_shared(self, variable: keras.Variable) -> bool:
        shared = self._shared.get(id(variable))
        # The workers assign a sharded variable together.
        return is_joint(variable) or (shared is not None and shared() is variable.value)
