"""Keep the workers of one of Keras's loops in step, whatever each worker's own callbacks do."""

import contextlib

from instep.base.adapters import keras_trainer
from instep.base.errors import InputError
from instep.cluster.process_group import ProcessGroup
from instep.engine.agreement import agree
from instep.state.sharding import requests

import keras

_STOPS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Lockstep:
    """The chief's variables win, and any worker can stop a loop."""

    def __init__(self, model: keras.Model, workers: ProcessGroup) -> None:
        self._model = model
        self._workers = workers
        self._variables: dict[str, list[keras.Variable]] = {}  # of each kind of step
        self._stopping = dict.fromkeys(_STOPS, False)
        self._wants_stop = dict.fromkeys(_STOPS, False)

    def begin(self, kind: str, place: str) -> None:
        """Check that the workers built the same model, and then `reach`."""
        if self._workers.count == 1:
            return
        self._wants_stop[kind] = False
        variables = self._variables[kind] = keras_trainer.step_variables(self._model, kind)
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
        if keras_trainer.is_synced(model):  # A callback has had the model, and may have given it other variables.
            self._variables[kind] = keras_trainer.step_variables(model, kind)
        stop = self._wants_stop[kind] or bool(getattr(model, _STOPS[kind], False))
        stops = agree(self._workers, place, self._variables[kind], stop)
        self._wants_stop[kind], self._stopping[kind] = False, any(stops)
        setattr(model, _STOPS[kind], any(stops))

    def helping(self) -> contextlib.AbstractContextManager[None]:
        """A block for callbacks, in which one worker may read or assign sharded variables without the others."""
        if self._workers.count > 1 and requests.has_variables():
            return requests.serving()
        return contextlib.nullcontext()

    def hold_back_stop(self, kind: str) -> None:
        """Put off a stop from outside the callbacks, such as a signal handler, until the workers next meet."""
        if self._workers.count > 1 and not self._stopping[kind] and getattr(self._model, _STOPS[kind]):
            self._wants_stop[kind] = True
            setattr(self._model, _STOPS[kind], False)
