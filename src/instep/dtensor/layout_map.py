"""Give a model's weights their layouts by name, without touching its code."""

import contextlib
import difflib
import re
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

from instep.adapters import keras_names
from instep.dtensor.layout import UNSHARDED, Layout
from instep.dtensor.mesh import Mesh
from instep.dtensor.variable import OnMesh
from instep.errors import InputError
from instep.replica import context
from instep.sharding.arrangement import Arrangement, Unborn, arrangement_of, born, rearrange, sharding_of
from instep.sharding.births import Birth
from instep.sharding.shards import describe_mesh

import keras
from jax.sharding import NamedSharding

_LISTED = 40  # paths in a message


class LayoutMap(MutableMapping[str, Any]):
    """From regular expressions to layouts. Weights that no rule matches are replicated.

    A rule matches a weight if it is found in its Keras path, such as `block/dense/kernel`, or in the attributes that
    lead to it from the model, such as `blocks.0.dense.kernel`. A rule that matches no weight is an error, and so are
    two that give one weight different layouts.

    Args:
        mesh: The mesh. With it, a rule may be given as a tuple of axes and Nones, such as `(None, "model")`.
    """

    def __init__(self, mesh: Mesh | None = None) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise InputError(f"The mesh of a LayoutMap is {mesh!r}. Give the result of dtensor.create_mesh.")
        self._mesh = mesh
        self._rules: dict[str, Layout] = {}

    def get_default_mesh(self) -> Mesh | None:
        """The mesh that was given, or else that of the rules."""
        return self._mesh or next((layout.mesh for layout in self._rules.values()), None)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """A block whose layers follow the rules, also if they are built later. It does not split batches."""
        if (mesh := self.get_default_mesh()) is None:
            raise InputError("This LayoutMap has neither a mesh nor a rule. Make it with LayoutMap(mesh).")
        return context.arranged_by(Mapped(self, mesh))

    def match(self, names: Sequence[str]) -> dict[str, Layout]:
        """The rules that match a weight with these names."""
        found = {r: layout for r, layout in self._rules.items() if any(r == n or re.search(r, n) for n in names)}
        rules = list(found)
        if other := next((rule for rule in rules if found[rule] != found[rules[0]]), None):
            first, second = (f'"{rule}" gives {found[rule].sharding_specs}' for rule in (rules[0], other))
            raise InputError(
                f"Two rules disagree about {' or '.join(names)}: {first}, and {second}. Narrow one, for example with ^ "
                "and $, so that one layout is left."
            )
        return found

    def __getitem__(self, key: str) -> Layout | None:
        """The layout of a rule or of a weight's path. None means that no rule matches."""
        return self._rules.get(key) or next(iter(self.match([key]).values()), None)

    def __setitem__(self, key: str, layout: Any) -> None:
        try:
            re.compile(key if isinstance(key, str) else None)
        except (re.error, TypeError) as error:
            raise InputError(
                f'The rule {key!r} is no regular expression: {error}. Write one such as "dense.*kernel".'
            ) from None
        if key in self._rules:
            raise InputError(
                f'The rule "{key}" already has the layout {self._rules[key].sharding_specs}. Delete it first.'
            )
        mesh = self.get_default_mesh()
        if isinstance(layout, tuple | list) and mesh is not None:
            try:
                layout = Layout([UNSHARDED if spec is None else spec for spec in layout], mesh)
            except InputError as error:
                raise InputError(f'In the rule "{key}": {error}') from None
        if not isinstance(layout, Layout):
            raise InputError(
                f'The rule "{key}" got {layout!r}. Give a dtensor.Layout, or a tuple in a LayoutMap(mesh).'
            )
        if mesh not in (None, layout.mesh):
            raise other_mesh(key, layout, mesh)
        self._rules[key] = layout

    def __delitem__(self, key: str) -> None:
        del self._rules[key]

    def __contains__(self, key: object) -> bool:
        return key in self._rules

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        return f"LayoutMap({ {rule: layout.sharding_specs for rule, layout in self._rules.items()} })"


def other_mesh(rule: str, layout: Layout, mesh: Mesh) -> InputError:
    """The error for a rule that is not on `mesh`."""
    return InputError(
        f'The rule "{rule}" is on the mesh {describe_mesh(layout.mesh.jax_mesh)}, and the model on '
        f"{describe_mesh(mesh.jax_mesh)}. Make all layouts on one mesh."
    )


class Mapped(OnMesh):
    """The layers of one scope. Their weights stay unborn until they are needed, when the models are complete."""

    def __init__(self, rules: LayoutMap, mesh: Mesh, is_block: bool = False) -> None:
        self._rules, self._mesh, self._is_block = rules, mesh, is_block
        self._layers: list[weakref.ref[keras.Layer]] = []
        self._variables: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()
        self._attributes: dict[int, list[str]] = {}
        self._is_checked = False

    @property
    def source(self) -> object:
        return self._rules

    def for_block(self) -> Arrangement:
        return Mapped(self._rules, self._mesh, is_block=True)

    def take(self, variable: keras.Variable) -> bool:
        if is_taken := super().take(variable):
            self._variables[id(variable)] = variable
            self._attributes.pop(id(variable), None)
            self._is_checked = False
        return is_taken

    def take_layer(self, layer: keras.Layer) -> None:
        self._layers.append(weakref.ref(layer))

    def first_value(self, variable: keras.Variable, initialize: Callable[[], Any]) -> Any:
        birth = Birth(initialize)
        return Unborn(variable, lambda own: born(own, birth, sharding_of(own)))  # type: ignore[arg-type]

    def sharding_for(self, variable: keras.Variable) -> NamedSharding:
        for rule, layout in self._rules.match(self._names(variable)).items():
            if layout.mesh != self._mesh:
                raise other_mesh(rule, layout, self._mesh)
            return layout.sharding_for(variable.shape, f'{variable.path}, which the rule "{rule}" matches,')
        return Layout.replicated(self._mesh, len(variable.shape)).sharding_for(variable.shape)

    def check(self, in_use: bool) -> None:
        layers = [layer for reference in self._layers if (layer := reference()) is not None]
        waiting = [layer for layer in keras_names.outermost(layers) if not layer.built] if not self._is_checked else []
        if self._is_checked or not self._variables or (waiting and not in_use):
            return
        self._attributes = keras_names.attribute_paths(layers)
        weights = {id(w): w for layer in keras_names.outermost(layers) for w in layer.weights} | dict(self._variables)
        used = set()
        for weight in weights.values():
            for rule, layout in self._rules.match(self._names(weight)).items():
                used.add(rule)
                if arrangement_of(weight).is_explicit and sharding_of(weight) != layout.sharding_for(
                    weight.shape, weight.path
                ):
                    raise InputError(
                        f'{weight.path} has a layout of its own, and the rule "{rule}" gives it '
                        f"{layout.sharding_specs}. Drop one of the two."
                    )
        # A model that is not built yet may be the one that a rule is for.
        is_whole = self._is_block and bool(layers) and not any(isinstance(layer, keras.Model) for layer in waiting)
        if is_whole and (unused := [rule for rule in self._rules if rule not in used]):
            raise self._unused(unused[0], list(weights.values()))
        for variable in self._variables.values():
            if arrangement_of(variable) is self:
                self._settle(variable)
        self._is_checked = not waiting

    def _settle(self, variable: keras.Variable) -> None:
        """A weight that was read before its model was complete may have got the wrong layout."""
        if sharding_of(variable) != self.sharding_for(variable):
            rearrange(variable, self)

    def _names(self, variable: keras.Variable) -> list[str]:
        if id(variable) not in self._attributes:
            self._attributes = keras_names.attribute_paths([own for r in self._layers if (own := r()) is not None])
        return [variable.path, *self._attributes.setdefault(id(variable), [])]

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
