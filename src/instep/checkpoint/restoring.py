"""Match a checkpoint with the program's objects, and only then change them."""

import base64
import copy
import dataclasses
import functools
import random
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.base.adapters import keras_state
from instep.base.errors import InputError
from instep.checkpoint import arrays, kinds, settings
from instep.checkpoint.fetching import Copies
from instep.checkpoint.snapshots.finding import Snapshot
from instep.data import randomness
from instep.data.layers import learned
from instep.data.position import Resumable
from instep.state import context
from instep.state.sharding import padding
from instep.state.sharding.policy import sharding_of
from instep.state.variables.moving_average import ExponentialMovingAverage
from instep.state.variables.variable import fit_rows, stored

import jax
import keras
import numpy as np

_Make = Callable[[], Any]  # gives the restored value, changing it in place where it can


class Restoration:
    """It raises if the checkpoint does not fit `state`. Nothing but unbuilt objects has changed by then."""

    def __init__(
        self,
        source: Copies | Snapshot,
        content: Mapping[str, Any],
        rank: int,
        state: dict[str, Any],
        own: settings.Settings,
    ) -> None:
        self.step: int = content["step"]
        self.changes: list[str] = []  # the settings that the script has changed, in words
        self._settings = own
        self._positions: list[tuple[Resumable, _Make]] = []
        self.snapshot = source if isinstance(source, Snapshot) else None
        self._source, self._index, self._state = source, content["arrays"], state
        self._nodes = content["workers"][rank % len(content["workers"])]
        self._variables: dict[str, list[keras.Variable]] = {}  # by the name of their array
        self._wanted: dict[str, Any] = {}  # the other arrays, and their shardings
        self._found: dict[str, Any] = {}
        self._given: dict[int, weakref.ref[Any]] = {}  # by variable, the array that it got
        self._followers: list[Callable[[], None]] = []
        self._finishers: list[Callable[[], None]] = []
        saved = self._nodes["state"]
        if missing := [name for name in state if name not in saved]:
            raise self._misfit(f"it holds {', '.join(saved) or 'nothing'}, and no {missing[0]}")
        self._makers = {name: self._plan(saved[name], value, name) for name, value in state.items()}
        for follow in self._followers:
            follow()

    def fetch(self) -> None:
        """Get what this worker needs from a bucket or from other hosts. Damage shows before anything has changed."""
        for wanted in (self._wanted, _shardings(self._variables)):
            self._source.fetch(wanted)

    def seek(self, accepts_change: bool) -> None:
        """Go to the positions in the data, which may be refused."""
        self._found = self._source.read(self._wanted)
        for owner, make in self._positions:
            owner.set_state(make(), accepts_change)

    def apply(self, with_random: bool = True) -> None:
        """Then set everything else. A later call undoes what has changed since."""
        stale = {name: own for name, own in self._variables.items() if not all(map(self._is_set, own))}
        wanted = _shardings(stale)
        # Sharded variables are set a few at a time, so that the state is never there twice.
        sharded = [name for name, sharding in wanted.items() if sharding is not None]
        found = self._source.read({n: None for n in wanted if wanted[n] is None})
        self._state.update({name: make() for name, make in self._makers.items()})
        for names in (list(found), *arrays.in_batches(sharded, self._index)):
            found = found or self._source.read({name: wanted[name] for name in names})
            for name in names:
                value = found.pop(name)
                for variable in stale[name]:
                    self._set(variable, value)
        for finish in self._finishers:
            finish()
        if with_random:
            randomness.set_state(self._nodes["random"])

    def close(self) -> None:
        """There will be no further `apply`."""
        self._source.close()

    def _is_set(self, variable: keras.Variable) -> bool:
        given = self._given.get(id(variable))
        return given is not None and (value := given()) is not None and keras_state.holds(stored(variable), value)

    def _set(self, variable: keras.Variable, value: Any) -> None:
        target = stored(variable)
        if isinstance(value, jax.Array):
            keras_state.hold(target, padding.Stored(value, target.shape))
        elif target is not variable and value.shape != target.shape:
            fit_rows(variable, value)
        else:
            keras_state.set_own_value(target, jax.device_put(np.array(value)))  # This compiles nothing.
        self._given[id(variable)] = weakref.ref(keras_state.held(target))

    def _misfit(self, cause: str) -> InputError:
        return InputError(
            f"T{self._source.name[1:]} does not fit this program: {cause}. Build the model and the optimizer that "
            "were saved, or start anew in another folder."
        )

    def _plan(self, node: Any, current: Any, path: str) -> _Make:
        kind = next(iter(node)) if isinstance(node, dict) else None
        if kind == "variables" and isinstance(current, kinds.OWNERS):
            self._owner(node, current, path)
            return lambda: current
        if kind == "state" and isinstance(current, Resumable):
            self._positions.append((current, self._plan(node["state"], None, path)))
            return lambda: current
        if kind == "state" and (isinstance(current, kinds.GENERATORS) or kinds.has_state(current)):
            like = current.state_layout() if isinstance(current, kinds.LaidOut) else None
            return functools.partial(_set_state, current, self._plan(node["state"], like, path))
        if kind == "tree":
            return self._tree(node["tree"], current, path)
        if kind == "dict" and (isinstance(current, dict) or kinds.has_fields(current) or not kinds.is_live(current)):
            return self._dict(node["dict"], current, path)
        if kind in ("list", "tuple") and (isinstance(current, list | tuple) or not kinds.is_live(current)):
            return self._sequence(node[kind], list if kind == "list" else tuple, current, path)
        if kind in ("variables", "state") or kinds.is_live(current):
            saved = {"variables": "variables", "state": "an object's state"}.get(kind or "", "a plain value")
            raise self._misfit(f"it holds {saved} as {path}, where this program has {type(current).__name__}")
        if kind in ("array", "data"):
            return self._array(node, current, path)
        if kind is None:
            return lambda: node
        if kind in ("float", "bytes"):
            return lambda: float(node[kind]) if kind == "float" else base64.b64decode(node[kind])
        inner = self._plan({"list": node["set"]} if kind == "set" else node[kind], None, path)
        if kind == "key":
            return lambda: jax.random.wrap_key_data(inner(), impl=node["kind"])
        return lambda: set(inner()) if kind == "set" else np.array(inner(), node["dtype"])

    def _dict(self, pairs: list[Any], current: Any, path: str) -> _Make:
        has_fields = kinds.has_fields(current)
        own = kinds.fields_of(current) if has_fields else current if isinstance(current, dict) else {}
        nodes = {self._plan(key, None, path)(): node for key, node in pairs}
        if missing := [
            key for key in own if key not in nodes and (kinds.is_live(own[key]) or _has_parameters(own[key]))
        ]:
            raise self._misfit(f"it has no {path}[{missing[0]!r}]")
        makers = {key: self._plan(node, own.get(key), f"{path}[{key!r}]") for key, node in nodes.items()}

        def make() -> Any:
            values = {key: maker() for key, maker in makers.items()}
            if has_fields:
                is_frozen = dataclasses.is_dataclass(current) and current.__dataclass_params__.frozen  # type: ignore[union-attr]
                target = copy.copy(current) if is_frozen else current
                for name in values.keys() & own.keys() if dataclasses.is_dataclass(current) else values:
                    object.__setattr__(target, name, values[name])
                return target
            if not isinstance(current, dict):
                return values
            current.clear()
            for key, value in values.items():  # A Counter's `update` would add.
                current[key] = value
            return current

        return make

    def _tree(self, nodes: dict[str, Any], current: Any, path: str) -> _Make:
        """Only the program knows the classes, so it must bring a tree of the same structure."""
        own = kinds.leaves_of(current)
        if other := next((key for key in (*own, *nodes) if key not in own or key not in nodes), None):
            raise self._misfit(f"only {'it' if other in nodes else 'this program'} has {path}{other}")
        if not kinds.is_pytree(current):
            raise self._misfit(f"it holds a pytree as {path}, where this program has {type(current).__name__}")
        makers = [self._plan(nodes[key], leaf, path + key) for key, leaf in own.items()]
        return lambda: kinds.with_leaves(current, [maker() for maker in makers])

    def _sequence(self, nodes: list[Any], kind: type, current: Any, path: str) -> _Make:
        own = current if isinstance(current, list | tuple) else ()
        if kinds.is_live(own) and len(own) != len(nodes):
            raise self._misfit(f"it has {len(nodes)} item(s) in {path}, and this program has {len(own)}")
        makers = [self._plan(node, own[i] if i < len(own) else None, f"{path}[{i}]") for i, node in enumerate(nodes)]

        def make() -> Any:
            values = [maker() for maker in makers]
            if isinstance(current, list):
                current[:] = values
                return current
            return current._make(values) if hasattr(current, "_make") and len(own) == len(nodes) else kind(values)

        return make

    def _array(self, node: dict[str, Any], current: Any, path: str) -> _Make:
        entry = self._index[node["array"]] if "array" in node else node
        is_sized = isinstance(current, np.ndarray | jax.Array) and current.ndim and current.size
        if is_sized and list(current.shape) != entry["shape"]:
            raise self._misfit(f"{path} was saved with shape {tuple(entry['shape'])}, and has {current.shape}")
        is_placed = isinstance(current, jax.ShapeDtypeStruct) or (isinstance(current, jax.Array) and current.committed)
        has_place = is_placed and list(current.shape) == entry["shape"]
        sharding = current.sharding if has_place and node["as"] == "jax" else None
        if "array" in node:
            self._wanted[node["array"]] = sharding

        def make() -> Any:
            if "array" in node:
                value = self._found[node["array"]]
            else:
                value = randomness.from_text(node["data"], jax.numpy.dtype(node["dtype"])).reshape(node["shape"])
                value = value if sharding is None else padding.cut(value, sharding)
            if node["as"] == "jax":
                return jax.numpy.asarray(value)
            if (
                isinstance(current, np.ndarray)
                and current.flags.writeable
                and (current.shape, current.dtype) == (value.shape, value.dtype)
            ):
                current[...] = value
                return current
            return value[()] if node["as"] == "scalar" else value

        return make

    def _owner(self, node: dict[str, Any], owner: Any, path: str) -> None:
        if isinstance(owner, keras.Optimizer | ExponentialMovingAverage):
            self._followers.append(functools.partial(self._follower, node, owner, path))
            return
        if isinstance(owner, keras.Model):
            owner.state_sync()
        if isinstance(owner, keras.Layer) and not owner.built and node.get("input_shapes"):
            owner.build_from_config(self._plan(node["input_shapes"], None, path)())
        self._match(node["variables"], kinds.variables_of(owner), path)
        if isinstance(owner, keras.Layer):
            self._changed(node, owner, path)
            for name, optimizer in kinds.optimizers_of(owner).items():
                if name in node.get("optimizers", ()):
                    self._owner(node["optimizers"][name], optimizer, f"{path}.{name}")
            # Keras builds a model's compiled metrics on its first batch, and resets them before it uses them.
            if [self._index[n]["shape"] for n in node.get("metrics", ())] == [
                list(v.shape) for v in owner.metrics_variables
            ]:
                self._match(node.get("metrics", ()), owner.metrics_variables, f"{path}.metrics")
            if not learned.fits(owner, node.get("learned")):
                raise self._misfit(f"{path} was saved with other lookup or Discretization layers")
            self._finishers.append(functools.partial(learned.relearn, owner, node.get("learned")))
            self._finishers.append(functools.partial(kinds.refresh, owner))

    def _follower(self, node: dict[str, Any], owner: Any, path: str) -> None:
        """An optimizer and a moving average make their variables when they are first used, or else now."""
        if node.get("class") != type(owner).__name__:
            raise self._misfit(f"{path} was {node.get('class', 'something else')}, and is {type(owner).__name__}")
        is_new = not (owner.built if isinstance(owner, keras.Optimizer) else owner.variables)
        if is_new and node.get("follows"):
            if not all(name in self._variables for name in node["follows"]):
                raise self._misfit(f"{path} is not built, and the variables that it belongs to are not being restored")
            variables = [self._variables[name][0] for name in node["follows"]]
            place = context.here()
            with context.at(place, group=getattr(variables[0], "_instep_group", None) or place.group):
                (owner.build if isinstance(owner, keras.Optimizer) else owner.apply)(variables)
        names, variables, changed = node["variables"], kinds.variables_of(owner), self._changed(node, owner, path)
        for setting, rate in settings.rates_of(owner).items() if changed else ():
            if setting in changed:
                names = [name for name in names if name != node["rates"].get(setting)]
                variables = [variable for variable in variables if variable is not rate]
        self._match(names, variables, path)

    def _changed(self, node: dict[str, Any], owner: Any, path: str) -> list[str]:
        """The names of its settings that the script has changed."""
        saved, own = node.get("settings", {}), self._settings.of(owner) or {}
        names = settings.changes(saved, own)
        self.changes += [f"{name} of {path} was {saved[name]}, and is now {own[name]}" for name in names]
        return names

    def _match(self, names: Sequence[str], variables: Sequence[keras.Variable], path: str) -> None:
        for name, variable in zip(names, variables, strict=False):
            entry, is_split = self._index[name], stored(variable) is not variable
            saved = f"{entry['dtype']}{entry['shape'][is_split:]}"
            own = f"{jax.dtypes.canonicalize_dtype(keras_state.own_dtype(variable)).name}{list(variable.shape)}"
            if saved != own:
                raise self._misfit(f"{name} was saved as {saved}, and {variable.path} is {own}")
            if is_split and variable.aggregation == "none" and entry["shape"][0] != stored(variable).shape[0]:
                raise self._misfit(
                    f"{variable.path} has no aggregation, and was saved on {entry['shape'][0]} replica(s)"
                )
            if not any(variable is known for known in self._variables.setdefault(name, [])):
                self._variables[name].append(variable)
        if len(names) != len(variables):
            raise self._misfit(f"{path} was saved with {len(names)} variable(s), and now has {len(variables)}")


def _shardings(variables: Mapping[str, Sequence[keras.Variable]]) -> dict[str, Any]:
    return {name: sharding_of(own[0]) if len(own) == 1 else None for name, own in variables.items()}


def _has_parameters(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) and leaf.ndim for leaf in jax.tree.leaves(value))


def _set_state(owner: Any, make: _Make) -> Any:
    if isinstance(owner, np.random.Generator):
        owner.bit_generator.state = make()
    else:
        (owner.setstate if isinstance(owner, random.Random) else owner.set_state)(make())
    return owner
