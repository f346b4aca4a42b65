"""Apply a LayoutMap's rules to the layers of one scope, and check that each rule has found a use."""

import difflib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from instep.base.adapters import keras_names, keras_trainer
from instep.base.errors import InputError
from instep.state.dtensor.layout import Layout
from instep.state.dtensor.mesh import Mesh
from instep.state.dtensor.variable import OnMesh
from instep.state.sharding.policy import ShardingPolicy, later, policy_of, reshard, sharding_of
from instep.state.sharding.sharded_state import ShardedState
from instep.state.sharding.shards import describe_mesh

import keras
from jax.sharding import NamedSharding

_LISTED = 40  # paths in a message
_ATTRIBUTES = "_instep_attributes"


class Rules(Protocol):
    """A LayoutMap."""

    def match(self, names: Sequence[str]) -> dict[str, Layout]: ...

    def __iter__(self) -> Iterator[str]: ...


class Mapped(OnMesh):
    """Weights stay uninitialized until they are needed, by when the attributes that a rule may name are set."""

    def __init__(
        self,
        rules: Rules,
        mesh: Mesh,
        is_explicit: bool = False,
        is_block: bool = False,
        state: ShardedState | None = None,
    ) -> None:
        """`state` shards further what the rules have cut."""
        self._state = state
        self._rules, self._mesh, self.is_explicit, self._is_block = rules, mesh, is_explicit, is_block
        self._layers: list[weakref.ref[keras.Layer]] = []
        self._variables: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()
        self._is_checked = False

    @property
    def source(self) -> object:
        return self._rules

    def for_block(self) -> ShardingPolicy:
        return Mapped(self._rules, self._mesh, self.is_explicit, True, self._state)

    def take(self, variable: keras.Variable) -> bool:
        if is_taken := super().take(variable):
            self._variables[id(variable)], self._is_checked = variable, False
        return is_taken

    def take_layer(self, layer: keras.Layer) -> None:
        self._layers.append(weakref.ref(layer))

    def first_value(self, variable: keras.Variable, initialize: Callable[[], Any]) -> Any:
        return later(variable, initialize)

    def sharding_for(self, variable: keras.Variable) -> NamedSharding:
        if self._state is not None and self._state.shards_weights:
            return self.sharding_for_slots(variable)
        return self._by_rules(variable)

    def sharding_for_slots(self, variable: keras.Variable) -> NamedSharding:
        own = self._by_rules(variable)
        return self._state.in_shards(variable.shape, own) if self._state and self._state.take(variable) else own

    def sharding_for_argument(
        self, shape: Sequence[int], dtype: Any, is_weight: bool, cut: int | None = None
    ) -> NamedSharding | None:
        return self._state.sharding_for_argument(shape, dtype, is_weight, cut) if self._state else None

    def _by_rules(self, variable: keras.Variable) -> NamedSharding:
        for rule, layout in self._rules.match(self._names(variable)).items():
            if layout.mesh != self._mesh:
                raise other_mesh(rule, layout, self._mesh)
            return layout.sharding_for(variable.shape, f'{variable.path}, which the rule "{rule}" matches,', pads=True)
        return Layout.replicated(self._mesh, len(variable.shape)).sharding_for(variable.shape)

    def check(self, in_use: bool) -> None:
        if self._is_checked or not self._variables:
            return
        models = self._outermost()
        waiting = [model for model in models if not model.built]
        if waiting and not in_use:
            return
        weights = list((self._name_all() | dict(self._variables)).values())
        used = {rule for weight in weights for rule in self._settle(weight)}
        # A model that is not built yet may be the one that a rule is for.
        is_complete = self._is_block and bool(models) and not any(map(_may_gain_weights, waiting))
        if is_complete and (unused := [rule for rule in self._rules if rule not in used]):
            raise self._unused(unused[0], weights)
        self._is_checked = True

    def _settle(self, weight: keras.Variable) -> list[str]:
        """The rules that match. A weight that was read before its model was complete may have to move."""
        rules, own = self._rules.match(self._names(weight)), policy_of(weight)
        if own is self and sharding_of(weight) != self.sharding_for(weight):
            reshard(weight, self)
        elif rules and own.is_explicit and sharding_of(weight) != self.sharding_for(weight):
            raise InputError(
                f'{weight.path} has a layout of its own, and the rule "{next(iter(rules))}" gives it another. Drop one '
                "of the two."
            )
        return list(rules)

    def _outermost(self) -> list[keras.Layer]:
        return keras_names.outermost([layer for reference in self._layers if (layer := reference()) is not None])

    def _name_all(self) -> dict[int, keras.Variable]:
        """Note the attributes that lead to each weight, and return the weights."""
        models = self._outermost()
        paths, weights = keras_names.attribute_paths(models), {id(w): w for model in models for w in model.weights}
        for key, weight in weights.items():
            vars(weight)[_ATTRIBUTES] = paths.get(key, [])
        return weights

    def _names(self, variable: keras.Variable) -> list[str]:
        if _ATTRIBUTES not in vars(variable):
            self._name_all()
        return [variable.path, *vars(variable).get(_ATTRIBUTES, [])]

    def _unused(self, rule: str, weights: Sequence[keras.Variable]) -> InputError:
        names = [self._names(weight) for weight in weights]
        lines = [f"  {' or '.join(own[:2])} {weight.shape}" for own, weight in zip(names, weights, strict=True)]
        near = difflib.get_close_matches(rule, [name for own in names for name in own], 1, 0.5)
        listed = "\n".join([*lines[:_LISTED], *[f"  and {len(lines) - _LISTED} more"] * (len(lines) > _LISTED)])
        hint = f"; the nearest is {near[0]}" if near else ""
        return InputError(
            f'The rule "{rule}" matches no weight{hint}. Correct or delete it, and make all the models that a '
            f"LayoutMap is for in one scope block. This one has:\n{listed}"
        )


def other_mesh(rule: str, layout: Layout, mesh: Mesh) -> InputError:
    """The error for a rule that is not on `mesh`."""
    return InputError(
        f'The rule "{rule}" is on the mesh {describe_mesh(layout.mesh.jax_mesh)}, and the model on '
        f"{describe_mesh(mesh.jax_mesh)}. Make all layouts on one mesh."
    )


def _may_gain_weights(layer: keras.Layer) -> bool:
    """A GAN has no `call` and is never built, but its parts are."""
    parts = keras_trainer.all_layers(layer)[1:]
    return isinstance(layer, keras.Model) and not (parts and all(part.built for part in parts))
