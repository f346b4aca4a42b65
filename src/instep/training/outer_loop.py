"""DiLoCo's outer loop (Douillard et al., 2023). Its weights and its momentum stay on the host."""

from collections.abc import Mapping, Sequence
from typing import Any

from instep.base.adapters import jax_arrays, keras_state, keras_trainer
from instep.checkpoint import kinds
from instep.checkpoint.settings import rates_of
from instep.cluster.devices import worker_of
from instep.engine.graph import accumulator
from instep.engine.residents import Resident
from instep.state.options import Bucketing, OuterSteps
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding import shards

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_BUCKETS = Bucketing(bytes_per_pack=2**26)


class OuterLoop(kinds.LaidOut):
    """That of one call of `fit`. A checkpoint holds each worker's own variables, as rows of one array."""

    def __init__(self, model: keras.Model, group: ReplicaGroup, settings: OuterSteps) -> None:
        self._model, self._workers, self._settings = model, group.workers, settings
        firsts = {worker_of(device): device for device in reversed(group.devices)}
        mesh = Mesh(np.array([firsts[rank] for rank in sorted(firsts)]), ("workers",))
        self._by_worker = NamedSharding(mesh, PartitionSpec("workers"))
        self._mean = jax.jit(lambda rows: rows.mean(0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._steps, self._are_apart = 0, False
        self._shared: list[np.ndarray] = []  # the trainable weights after the last outer step
        self._momenta: list[np.ndarray] = []
        self._restored: Sequence[Any] = ()

    def before_step(self) -> None:
        if not self._steps:
            self._begin()

    def after_step(self, variables: Sequence[keras.Variable]) -> None:
        """Count a worker's own step on these, and after each round take an outer one."""
        self._steps, self._are_apart = self._steps + 1, True
        for held in map(keras_state.held, variables):
            if isinstance(held, Resident):
                held.is_shared = True  # The chief's copy would otherwise replace it.
        if len(self._shared) != len(self._model.trainable_variables):  # The step has built the model.
            self.average()
            self._begin()
        if not self._steps % self._settings.every:
            self._step()

    def average(self) -> None:
        """Give all workers one model, their mean, and go on with the round."""
        if self._are_apart:
            variables = self._floats()
            self._assign(variables, self._means(list(map(_on_host, variables))))

    def average_logs(self, epoch: int, logs: dict[str, Any]) -> None:
        """Each worker has measured its own rows."""
        own = {name: float(value) for name, value in logs.items() if np.ndim(value) == 0 and np.isreal(value)}
        told = self._workers.gather(f"the logs of epoch {epoch + 1}", own)
        logs.update({name: float(np.mean([theirs[name] for theirs in told if name in theirs])) for name in own})

    def end(self, _: Any) -> None:
        """Training is over. Of the optimizer, the chief's state will count."""
        self.average()
        for held in map(keras_state.held, self._own_variables()):
            if isinstance(held, Resident):
                held.is_shared = False

    def get_state(self) -> dict[str, Any]:
        own = [self._stacked(_on_host(variable)) for variable in self._own_variables()]
        return {
            "steps": self._steps,
            "apart": self._are_apart,
            "shared": self._shared,
            "momenta": self._momenta,
            "own": own,
        }

    def state_layout(self) -> Any:
        count, own = self._workers.count, self._own_variables()
        return {"own": [jax.ShapeDtypeStruct((count, *v.shape), "float32", sharding=self._by_worker) for v in own]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._steps, self._are_apart, self._restored = state["steps"], state["apart"], list(state["own"])
        self._shared, self._momenta = ([np.array(own) for own in state[name]] for name in ("shared", "momenta"))

    def restore_own(self) -> None:
        """The checkpoint has given every worker the chief's variables. Other workers than were saved get their mean."""
        floats = set(map(id, self._floats()))
        for variable, rows in zip(self._own_variables(), self._restored, strict=False):
            if len(rows) == self._workers.count and shards.is_on_workers(rows):
                value = np.asarray(rows.addressable_data(0))[0]
            elif len(rows) != self._workers.count and id(variable) in floats:
                value = np.asarray(rows, accumulator(rows.dtype)).mean(0)
            else:
                value = np.asarray(rows)[self._workers.rank % len(rows)]
            _hold(variable, value)
        self._restored = ()

    def _begin(self) -> None:
        self._shared = [
            _on_host(own).astype(accumulator(jnp.dtype(own.dtype))) for own in self._model.trainable_variables
        ]
        self._momenta = list(map(np.zeros_like, self._shared))

    def _step(self) -> None:
        rate, momentum, variables = (
            self._settings.learning_rate,
            self._settings.momentum_at(self._steps),
            self._floats(),
        )
        count, values = len(self._shared), list(map(_on_host, variables))
        means = self._means([*(old - new for old, new in zip(self._shared, values, strict=False)), *values[count:]])
        self._momenta = [momentum * own + change for own, change in zip(self._momenta, means, strict=False)]
        triples = zip(self._shared, self._momenta, means, strict=False)
        self._shared = [old - rate * (change + momentum * own) for old, own, change in triples]
        self._assign(variables, [*self._shared, *means[count:]])

    def _floats(self) -> list[keras.Variable]:
        """The trainable weights, and then the others of trainable layers, such as statistics."""
        layers = keras_trainer.all_layers(self._model)
        frozen = {id(own) for layer in layers if not layer.trainable for own in layer.weights}
        others = [own for own in self._model.non_trainable_weights if id(own) not in frozen]
        return [*self._model.trainable_variables, *(own for own in others if jnp.issubdtype(own.dtype, jnp.floating))]

    def _own_variables(self) -> list[keras.Variable]:
        """A learning rate is the same on all, and one that the script has changed must not be put back."""
        rates = set(map(id, rates_of(self._model.optimizer).values()))
        frozen = {id(own) for own in self._model.weights} - set(map(id, self._floats()))
        return [own for own in keras_trainer.step_variables(self._model, "train") if id(own) not in rates | frozen]

    def _assign(self, variables: Sequence[keras.Variable], values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(variables, values, strict=True):
            _hold(variable, value)
        self._are_apart = False

    def _means(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        self._workers.gather(f"the workers' mean after step {self._steps}")
        means: list[np.ndarray] = []
        for bucket in _BUCKETS.split([array.nbytes for array in arrays]):
            own = [arrays[index] for index in bucket]
            flat = np.concatenate([array.astype(accumulator(array.dtype)).ravel() for array in own])
            with jax_arrays.in_lockstep():
                parts = np.split(shards.whole(self._mean(self._stacked(flat))), np.cumsum([a.size for a in own[:-1]]))
            means += [part.reshape(array.shape) for part, array in zip(parts, own, strict=True)]
        return means

    def _stacked(self, own: np.ndarray) -> jax.Array:
        shape = (self._workers.count, *own.shape)
        return jax.make_array_from_callback(shape, self._by_worker, lambda _: own[None])


def _on_host(variable: keras.Variable) -> np.ndarray:
    return np.array(shards.whole(jnp.asarray(keras_state.own_value(variable))))


def _hold(variable: keras.Variable, value: np.ndarray) -> None:
    array = jnp.array(value, keras_state.own_dtype(variable))
    keras_state.hold(variable, Resident(array, None, array, is_shared=True))
