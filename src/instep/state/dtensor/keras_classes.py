"""`with_layout`: Keras classes that take layouts as arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from instep.base.adapters import keras_names
from instep.base.errors import InputError
from instep.state.dtensor.arrays import call_with_layout
from instep.state.dtensor.layout import Layout, check_is_layout
from instep.state.dtensor.mesh import Mesh
from instep.state.dtensor.variable import OnMesh
from instep.state.sharding.checks import one_mesh
from instep.state.sharding.keras_objects import remember, under_policy

import keras
from jax.sharding import NamedSharding

ClassT = TypeVar("ClassT", bound=type)
_SUFFIX = "_layout"


def with_layout(cls: ClassT) -> ClassT:
    """A subclass of a Keras class that takes layouts. It is saved as the class itself, and loads without instep.

    A layer gains `<weight>_layout=` for each of its weights, as in `kernel_layout=`; its other weights are replicated.
    An initializer gains `layout=`, when it is made or when it is called. An optimizer or a metric gains `mesh=`.
    """
    if not isinstance(cls, type) or not issubclass(cls, tuple(_ADDITIONS)):
        raise InputError(
            f"with_layout got {cls!r}. Give it the class of a Keras layer, initializer, optimizer or metric, as in "
            "with_layout(keras.layers.Dense)(10, kernel_layout=layout)."
        )
    return _subclass(cls)  # type: ignore[arg-type,return-value]


@functools.cache
def _subclass(cls: type) -> type:
    methods = next(add for base, add in _ADDITIONS.items() if issubclass(cls, base))(cls)
    # Keras reads the signature to make a config.
    vars(methods["__init__"])["__signature__"] = inspect.signature(cls.__init__)  # type: ignore[misc]
    subclass = type(cls)(cls.__name__, (cls,), {**methods, "__module__": cls.__module__, "__doc__": cls.__doc__})
    keras_names.save_as(subclass, cls)
    return subclass


class _ByName(OnMesh):
    """The weights of one layer, and of the layers that it is made of."""

    is_explicit = True

    def __init__(self, layouts: dict[str, Layout]) -> None:
        self._layouts = layouts
        self._mesh = next(iter(layouts.values())).mesh
        one_mesh([(f"{name}{_SUFFIX}", [], layout.mesh.jax_mesh) for name, layout in layouts.items()])

    def sharding_for(self, variable: keras.Variable) -> NamedSharding:
        names = self._names_for(variable)
        if len({self._layouts[name] for name in names}) > 1:
            raise InputError(f"{names[0]}{_SUFFIX} and {names[1]}{_SUFFIX} disagree about {variable.path}. Drop one.")
        layout = self._layouts[names[0]] if names else Layout.replicated(self._mesh, len(variable.shape))
        return layout.sharding_for(variable.shape, variable.path, pads=True)

    def check_layer(self, layer: keras.Layer) -> None:
        if unused := self._layouts.keys() - {name for weight in layer.weights for name in self._names_for(weight)}:
            known = ", ".join(dict.fromkeys(f"{weight.name}{_SUFFIX}" for weight in layer.weights)) or "none"
            raise InputError(f"{layer.name} has no weight for {min(unused)}{_SUFFIX}. It takes: {known}.")

    def _names_for(self, variable: keras.Variable) -> list[str]:
        """Keras names some weights after their initializers: `depthwise_initializer` fills `depthwise_kernel`."""
        own = {variable.name, variable.name.removesuffix("_kernel")}
        return [name for name in self._layouts if name in own or (name, variable.name) == ("depthwise", "kernel")]


class _Replicated(OnMesh):
    """All the variables of an optimizer or a metric."""

    is_explicit = True

    def __init__(self, mesh: Mesh) -> None:
        if not isinstance(mesh, Mesh):
            raise InputError(f"mesh is {mesh!r}. Give the result of dtensor.create_mesh, or leave it out.")
        self._mesh = mesh

    def take(self, variable: keras.Variable) -> bool:
        return True

    def sharding_for(self, variable: keras.Variable) -> NamedSharding:
        return Layout.replicated(self._mesh, len(variable.shape)).sharding_for(variable.shape)


def _for_layer(cls: Any) -> dict[str, Any]:
    def is_ours(name: str) -> bool:
        return name.endswith(_SUFFIX) and name not in inspect.signature(cls.__init__).parameters

    def new(own: type, *args: Any, **kwargs: Any) -> Any:
        return cls.__new__(own, *args, **{name: value for name, value in kwargs.items() if not is_ours(name)})

    def init(layer: Any, *args: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in list(filter(is_ours, kwargs))}
        layouts = {name.removesuffix(_SUFFIX): check_is_layout(v, name) for name, v in given.items() if v is not None}
        policy = _ByName(layouts) if layouts else None
        with under_policy(policy):
            cls.__init__(layer, *args, **kwargs)
        if policy is None:
            return
        build = layer.build

        @functools.wraps(build)
        def build_and_check(*args: Any, **kwargs: Any) -> None:
            build(*args, **kwargs)
            policy.check_layer(layer)

        layer.build = build_and_check
        if layer.built:
            policy.check_layer(layer)

    return {"__new__": new, "__init__": init}


def _for_initializer(cls: Any) -> dict[str, Any]:
    def init(initializer: Any, *args: Any, layout: Layout | None = None, **kwargs: Any) -> None:
        cls.__init__(initializer, *args, **kwargs)
        initializer.layout = None if layout is None else check_is_layout(layout)

    def call(initializer: Any, shape: Any, dtype: Any = None, layout: Layout | None = None) -> Any:
        return call_with_layout(cls.__call__, layout or initializer.layout, initializer, shape, dtype=dtype)

    return {"__init__": init, "__call__": call}


def _for_state(cls: Any) -> dict[str, Any]:
    def init(owner: Any, *args: Any, mesh: Mesh | None = None, **kwargs: Any) -> None:
        policy = None if mesh is None else _Replicated(mesh)
        remember(owner, policy)
        with under_policy(policy):
            cls.__init__(owner, *args, **kwargs)

    return {"__init__": init}


_ADDITIONS: dict[type, Callable[[Any], dict[str, Any]]] = {
    keras.Layer: _for_layer,
    keras.Initializer: _for_initializer,
    keras.Optimizer: _for_state,
    keras.Metric: _for_state,
}
