"""The kinds of object that a checkpoint holds."""

import abc
import dataclasses
import random
import types
from collections.abc import Iterator
from typing import Any

from instep.base.adapters import keras_trainer
from instep.state.variables.moving_average import ExponentialMovingAverage

import jax
import keras
import numpy as np

OWNERS = (
    keras.Variable,
    keras.Layer,
    keras.Optimizer,
    keras.Metric,
    keras.random.SeedGenerator,
    ExponentialMovingAverage,
)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class LaidOut(abc.ABC):
    """An object with a state of which each worker needs only its shards."""

    @abc.abstractmethod
    def state_layout(self) -> Any:
        """A part of what `get_state` gives, with a `jax.ShapeDtypeStruct` for each array. Another shape comes whole."""


def has_state(value: Any) -> bool:
    """Whether it has `get_state()` and `set_state(state)`, as iterators over datasets do."""
    return all(callable(getattr(value, name, None)) for name in ("get_state", "set_state"))


def has_fields(value: Any) -> bool:
    """Whether it is a dataclass or a namespace."""
    return isinstance(value, types.SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def fields_of(value: Any) -> dict[str, Any]:
    """Its fields, by name. Those that hold a pytree's code, such as a `TrainState`'s optimizer, are no state."""
    names = vars(value) if isinstance(value, types.SimpleNamespace) else [f.name for f in dataclasses.fields(value)]
    fields = {name: getattr(value, name) for name in names}
    return {name: own for name, own in fields.items() if not _is_code(own)} if _is_registered(value) else fields


def _is_code(value: Any) -> bool:
    leaves = jax.tree.leaves(value)
    return all(callable(leaf) and not is_live(leaf) for leaf in leaves) if leaves else _is_registered(value)


def is_pytree(value: Any) -> bool:
    """Whether a library has registered its class with JAX, as for a Flax model, and it is no dataclass."""
    return not has_fields(value) and _is_registered(value)


def _is_registered(value: Any) -> bool:
    return not (value is None or isinstance(value, dict | list | tuple) or jax.tree_util.all_leaves([value]))


def leaves_of(tree: Any) -> dict[str, Any]:
    """Those of a pytree, by their paths."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.flatten_with_path(tree)[0]}


def contents_of(value: Any) -> Iterator[Any]:
    """What it holds at any depth. JAX would sort a dict's keys, which may be of several types."""
    if has_fields(value) or is_pytree(value):
        value = (fields_of if has_fields(value) else leaves_of)(value)
    if not isinstance(value, dict | list | tuple):
        yield value
        return
    for own in value.values() if isinstance(value, dict) else value:
        yield from contents_of(own)


def with_leaves(tree: Any, leaves: list[Any]) -> Any:
    """The pytree with other leaves. An object that can change does so in place."""
    new = jax.tree.unflatten(jax.tree.structure(tree), leaves)
    if not hasattr(tree, "__dict__"):
        return new
    vars(tree).update(vars(new))
    return tree


def is_live(value: Any) -> bool:
    """Whether it holds something that can only be restored in place."""
    if isinstance(value, dict | list | tuple):
        return any(map(is_live, value.values() if isinstance(value, dict) else value))
    return isinstance(value, OWNERS + GENERATORS) or has_state(value) or has_fields(value)


def variables_of(owner: Any) -> list[keras.Variable]:
    """The variables of one of OWNERS. A model's optimizers and metrics are apart."""
    if isinstance(owner, keras.random.SeedGenerator):
        return [owner.state]
    return [owner] if isinstance(owner, keras.Variable) else list(owner.variables)


def optimizers_of(layer: keras.Layer) -> dict[str, keras.Optimizer]:
    """The compiled optimizer, and any other that is an attribute of a model, as a GAN's are."""
    found: dict[int, tuple[str, keras.Optimizer]] = {}
    models = [own for own in keras_trainer.all_layers(layer) if isinstance(own, keras.Model)]
    for number, model in enumerate(models):
        for name, value in vars(model).items():
            members = (
                list(value.values() if isinstance(value, dict) else value)
                if isinstance(value, dict | list | tuple)
                else [value]
            )
            for place, member in enumerate(members):
                if isinstance(member, keras.Optimizer):
                    path = f"{number}/" * bool(number) + name + f"/{place}" * (member is not value)
                    found.setdefault(id(member), (path, member))
    return dict(found.values())


def refresh(layer: keras.Layer) -> None:
    """Its variables have been assigned. A Normalization works from copies of its own."""
    for own in keras_trainer.all_layers(layer):
        if isinstance(own, keras.layers.Normalization):
            own.finalize_state()
