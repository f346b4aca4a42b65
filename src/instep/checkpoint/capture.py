"""Describe state as JSON and arrays. docs/checkpoints.md gives the form of each node."""

import base64
import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

from instep.base.adapters import keras_state, keras_trainer
from instep.base.errors import InputError
from instep.base.host_arrays import is_typed_key
from instep.checkpoint import kinds
from instep.checkpoint.divergence import Roles
from instep.checkpoint.settings import Settings, rates_of
from instep.data import randomness
from instep.data.layers import learned
from instep.state.sharding import padding, shards
from instep.state.variables.moving_average import ExponentialMovingAverage, averaged_by
from instep.state.variables.variable import stored

import jax
import keras
import numpy as np

_LARGEST_INLINE = 4096  # bytes


class Capture:
    """The state as it is now. Its arrays are not yet copies. Unless it `reads`, the variables stand for their own."""

    def __init__(self, state: Mapping[str, Any], settings: Settings, reads: bool = True) -> None:
        self.arrays: dict[str, Any] = {}
        self._reads = reads
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the values in those that are padded
        self.watched: dict[str, Any] = {}  # the arrays, small ones too, that diverging training would ruin
        self.weights: set[str] = set()  # the names of the trainable ones
        self.plain: set[str] = set()  # the names of those that are no variables
        self._settings, self._depth = settings, 0  # in objects with a state of their own
        self._names: dict[int, str] = {}  # of the variables
        self._read: list[keras.Variable] = []
        self._followers: list[tuple[dict[str, Any], list[keras.Variable]]] = []
        self.nodes = {"state": {name: self._node(value, name) for name, value in state.items()}}
        self.nodes["random"] = randomness.get_state()
        for node, variables in self._followers:
            node["follows"] = [self._names.get(id(variable)) for variable in variables]

    @property
    def roles(self) -> Roles:
        """Of the watched arrays."""
        sizes = {name: array.size for name, array in self.watched.items()}
        return Roles(
            self.weights, {name: sizes[name] for name in self.plain}, sum(map(sizes.__getitem__, self.weights))
        )

    def keep(self) -> None:
        """Have the arrays outlast the next step."""
        for variable in self._read:
            padding.lend(variable)

    def _node(self, value: Any, path: str) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is dict:  # A snapshot may come at each step, and most of its nodes are these.
            return self._dict(value, path)
        if type(value) is list:
            return self._sequence(list, value, path)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array(value, path)
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, kinds.OWNERS):
            return self._owner(value, path)
        if isinstance(value, np.random.Generator):
            return {"state": self._node(value.bit_generator.state, path)}
        if isinstance(value, random.Random) or kinds.has_state(value):
            self._depth += 1
            node = self._node(value.getstate() if isinstance(value, random.Random) else value.get_state(), path)
            self._depth -= 1
            return {"state": node}
        if kinds.is_pytree(value):
            return {"tree": {key: self._node(leaf, path + key) for key, leaf in kinds.leaves_of(value).items()}}
        if isinstance(value, Mapping) or kinds.has_fields(value):
            return self._dict(value if isinstance(value, Mapping) else kinds.fields_of(value), path)
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return self._sequence(kind, value, path)
        raise InputError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold, since it never pickles. Give Keras "
            "objects, variables, datasets or their iterators, arrays, numbers and text, in dicts, lists and other "
            "pytrees, or an object with get_state() and set_state(state)."
        )

    def _dict(self, items: Mapping[Any, Any], path: str) -> dict[str, Any]:
        return {"dict": [[self._node(key, path), self._node(own, f"{path}[{key!r}]")] for key, own in items.items()]}

    def _sequence(self, kind: type, items: Iterable[Any], path: str) -> dict[str, Any]:
        return {kind.__name__: [self._node(own, f"{path}[{index}]") for index, own in enumerate(items)]}

    def _array(self, value: Any, path: str) -> dict[str, Any]:
        if is_typed_key(value):
            return {"key": self._array(jax.random.key_data(value), path), "kind": str(jax.random.key_impl(value))}
        if value.dtype.kind in "OUS":
            return {"texts": self._node(value.tolist(), path), "dtype": value.dtype.kind}
        if value.dtype.names:
            raise InputError(
                f"{path} is an array of records, which a checkpoint cannot hold. Give a dict of its columns."
            )
        node = {"as": "jax" if isinstance(value, jax.Array) else "numpy" if isinstance(value, np.ndarray) else "scalar"}
        if isinstance(value, jax.Array) and value.ndim and not self._depth:
            self.watched[path] = value
            self.plain.add(path)
        is_whole = not isinstance(value, jax.Array) or value.is_fully_replicated
        if (is_whole and value.nbytes <= _LARGEST_INLINE) or value.dtype.kind in "mM":
            data = randomness.to_text(np.asarray(value, value.dtype.name))
            return {"data": data, "shape": list(value.shape), "dtype": value.dtype.name, **node}
        self.arrays[path] = value
        return {"array": path, **node}

    def _owner(self, owner: Any, path: str) -> dict[str, Any]:
        if isinstance(owner, keras.Model):
            owner.state_sync()
        node: dict[str, Any] = {"variables": self._variables(kinds.variables_of(owner), path)}
        if isinstance(owner, keras.Layer | keras.Optimizer) or getattr(owner, "trainable", False):
            for name, variable in zip(node["variables"], kinds.variables_of(owner), strict=True):
                self.watched[name] = self.arrays[name]
                self.weights.update([name] * (variable.trainable and not isinstance(owner, keras.Optimizer)))
        if (settings := self._settings.of(owner)) is not None:
            node["settings"] = settings
        if isinstance(owner, keras.Optimizer | ExponentialMovingAverage):
            node["class"] = type(owner).__name__
        if isinstance(owner, keras.Optimizer):
            self._followers.append((node, keras_trainer.optimized_by(owner)))
            node["rates"] = {name: self._names.get(id(rate)) for name, rate in rates_of(owner).items()}
        elif isinstance(owner, ExponentialMovingAverage):
            self._followers.append((node, averaged_by(owner)))
        elif isinstance(owner, keras.Layer):
            optimizers = kinds.optimizers_of(owner)
            node["optimizers"] = {name: self._owner(own, f"{path}.{name}") for name, own in optimizers.items()}
            node["metrics"] = self._variables(owner.metrics_variables, f"{path}.metrics")
            node["learned"] = learned.learned_by(owner)
            node["input_shapes"] = self._node(keras.Layer.get_build_config(owner), path)
        return node

    def _variables(self, variables: list[keras.Variable], path: str) -> list[str]:
        for index, variable in enumerate(variables):
            if id(variable) not in self._names:
                if (keeper := keras_state.keeper_of(variable)) is not None:
                    keeper.settle()
                name = self._names[id(variable)] = f"{path}/{index}/{variable.name}"
                if not self._reads:
                    self.arrays[name] = stored(variable)
                    continue
                array = self.arrays[name] = padding.stored_array(own := stored(variable))
                self._read.append(own)
                if array.shape != own.shape and shards.is_joint(array.sharding):
                    self.shapes[name] = own.shape
                elif array.shape != own.shape:
                    self.arrays[name] = padding.cropped(shards.whole(array), own.shape)
        return [self._names[id(variable)] for variable in variables]
