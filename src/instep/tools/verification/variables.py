"""Every variable and metric of the program, under names that are the same in both runs."""

import collections
import contextlib
from typing import Any, NamedTuple

from instep.base.adapters import jax_tracing, keras_state
from instep.base.adapters.keras_names import stem_of
from instep.engine.replicas.merging import rule_of
from instep.state.sharding.policy import sharding_of
from instep.state.variables.settings import Rule

import jax
import keras
import numpy as np


class Key(NamedTuple):
    stem: str  # a path without the counts that make it unique
    number: int | str  # or, for an array in a pytree, the step that takes it


class Variables:
    """It hears of each as it is made. A key without a variable is that of an array in a pytree."""

    def __init__(self) -> None:
        self.by_key: dict[Key, keras.Variable] = {}
        self._keys: dict[int, Key] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._metrics: dict[int, keras.Metric] = {}
        self.derived: set[Key] = set()  # an optimizer's state, which follows from the gradients
        self.plain_weights: set[Key] = set()

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        return {tuple(variable.shape) for variable in self.by_key.values() if variable.trainable}

    @property
    def devices(self) -> int:
        """The most that one variable is laid out on."""
        return max((len(own.device_set) for own in map(sharding_of, self.by_key.values()) if own), default=1)

    def key_of(self, variable: keras.Variable) -> Key | None:
        return self._keys.get(id(variable))

    def is_per_replica(self, key: Key) -> bool:
        return key in self.by_key and rule_of(self.by_key[key]) is Rule.ROWS

    def is_weight(self, key: Key) -> bool:
        return bool(self.by_key[key].trainable) if key in self.by_key else key in self.plain_weights

    def path_of(self, key: Key) -> str:
        return str(self.by_key[key].path) if key in self.by_key else key.stem

    def is_learned(self, key: Key) -> bool:
        """Whether a change of it is training, as that of a weight or of the centres of clusters."""
        if (variable := self.by_key.get(key)) is None:
            return key in self.plain_weights
        return bool(variable.trainable or ("float" in variable.dtype and variable.shape and key not in self.derived))

    def read(self) -> dict[Key, np.ndarray]:
        """Their values."""
        values = {}
        for key, variable in self.by_key.items():
            value = keras_state.own_value(variable)
            if isinstance(value, jax.Array) and not jax_tracing.is_traced(value) and not value.is_deleted():
                values[key] = np.array(value)
            if key in values and self.is_per_replica(key):
                combine: Any = {"sum": np.sum, "mean": np.mean}.get(variable.aggregation)
                values[key] = np.asarray(combine(values[key], axis=0) if combine else values[key][0])
        return values

    def results(self) -> dict[tuple[int, str], Any]:
        """Each metric's, by its number and its name."""
        results = {}
        for number, metric in enumerate(self._metrics.values(), 1):
            with contextlib.suppress(Exception):  # Some have none before their first update.
                results[number, f"the metric {metric.name}"] = metric.result()
        return results

    def enrol(self, variable: keras.Variable, owner: Any) -> None:
        """Those of metrics are left out. Their totals may rightly differ, as long as the result does not."""
        if owner is None and id(variable) not in self._keys:
            self._counts[stem := stem_of(variable.path)] += 1
            self._keys[id(variable)] = key = Key(stem, self._counts[stem])
            self.by_key[key] = variable
        elif isinstance(owner, keras.Metric):
            self._metrics[id(owner)] = owner
            self.by_key.pop(self._keys.pop(id(variable), Key("", 0)), None)
        elif isinstance(owner, keras.Optimizer):
            self.derived.update(filter(None, [self.key_of(variable)]))
