"""Give a model's weights their layouts by name, without touching its code."""

import contextlib
import re
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.state import context
from instep.state.dtensor.layout import UNSHARDED, Layout
from instep.state.dtensor.mapping import Mapped, other_mesh
from instep.state.dtensor.mesh import Mesh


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
        return context.policy_scope(Mapped(self, mesh, is_explicit=True))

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
