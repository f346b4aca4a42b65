"""Route the reads, writes and creation of Keras variables, and carry Keras's thread-local state to other threads.

`keras.StatelessScope` could route reads and writes too, but a nested scope hides the outer one, and it changes how
variables are created and losses are collected. The scope here sits beneath it, where a variable keeps its value.
"""

import abc
import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from instep.base.adapters import jax_tracing

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask as mask_of
from keras.src.backend.common.masking import set_keras_mask as set_mask
from keras.src.backend.common.name_scope import current_path
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.random.seed_generator import draw_seed

__all__ = ["current_path", "draw_seed", "in_stateless_scope", "in_symbolic_scope", "mask_of", "set_mask"]

_OWN_IN_EACH_THREAD = ("name_scope_stack", "object_name_uids", "remat_scope_stack", "uninitialized_variables")
_stock_init = keras.Variable.__init__
_ARGUMENTS = list(inspect.signature(_stock_init).parameters)[1:-1]
variables_made = 0  # While it stays the same, no layer or optimizer has gained one.


class StateScope(Protocol):
    """Stands in for the variables' own storage."""

    def read(self, variable: keras.Variable) -> Any: ...

    def write(self, variable: keras.Variable, value: Any) -> None: ...


class Held(abc.ABC):
    """A variable's own value, in a form that must be converted before Keras sees it."""

    @abc.abstractmethod
    def read(self) -> Any:
        """The value as an array."""

    def signature(self) -> Any:
        """Something with the value's shape and dtype."""
        return self.read()

    def compute(self) -> None:  # noqa: B027
        """If the value is yet to be computed, have the variable hold it."""


class Keeper(abc.ABC):
    """Puts each value of one variable where it belongs."""

    is_elsewhere = False  # in another process, so that no array lies where it should

    @abc.abstractmethod
    def keep(self, variable: keras.Variable, value: Any) -> Any:
        """What the variable holds once `value` is assigned to it."""

    def take(self, variable: keras.Variable, value: np.ndarray) -> Any:
        """As `keep`, for an array on the host, which Keras would first put on one device. None leaves it to Keras."""
        return None

    def on_host(self, variable: keras.Variable) -> np.ndarray | None:
        """The variable's own value, where there is a better way than through one array. Otherwise None."""
        return None

    def settle(self) -> None:  # noqa: B027
        """Return when nothing that is under way elsewhere can change the variable."""

    def first_value(self, variable: keras.Variable, initialize: Callable[[], Any]) -> Any:
        """What it holds at first, where Keras would hold `initialize()`."""
        return self.keep(variable, initialize())


class _Thread(threading.local):
    scope: Any = None


_thread = _Thread()


def current_scope() -> Any:
    """The scope that this thread's reads and writes go to, or None."""
    return _thread.scope


def is_compiling() -> bool:
    """Whether this thread is tracing the body of an `instep.function`."""
    scope = current_scope()
    return scope is not None and scope.root.trace is not jax_tracing.EAGER


@contextlib.contextmanager
def use_scope(scope: StateScope | None) -> Iterator[None]:
    """A block whose reads and writes go to `scope`."""
    outer, _thread.scope = _thread.scope, scope
    try:
        yield
    finally:
        _thread.scope = outer


def current_value(variable: keras.Variable) -> Any:
    """The value that this thread sees, before any cast for mixed precision."""
    return variable._value


def held(variable: keras.Variable) -> Any:
    """What the variable itself holds: an array or a `Held`."""
    return variable.__dict__.get("_value")


def computed(variable: keras.Variable) -> Any:
    """As `held`, once the value has been computed."""
    if isinstance(own := held(variable), Held):
        own.compute()
    return held(variable)


def wants_shapes_alone() -> bool:
    """Whether Keras is tracing a layer to learn the shapes of its outputs."""
    return bool(in_symbolic_scope()) and jax_tracing.current_trace() is not jax_tracing.EAGER


def hold(variable: keras.Variable, value: Any) -> None:
    """Give the variable a `Held`, or an array that lies where it should."""
    if "_instep_keeper" in variable.__dict__ and is_elsewhere(variable):
        set_own_value(variable, value.read() if isinstance(value, Held) else value)
    else:
        variable.__dict__["_value"] = value


def is_elsewhere(variable: keras.Variable) -> bool:
    """Whether the variable lives in another process."""
    keeper = keeper_of(variable)
    return keeper is not None and keeper.is_elsewhere


def holds(variable: keras.Variable, array: Any) -> bool:
    """Whether `array` is the variable's own value."""
    return held(variable) is array or getattr(held(variable), "array", None) is array


def own_dtype(variable: keras.Variable) -> str:
    """The type that the variable is stored in, which mixed precision hides during a call."""
    return variable._dtype  # type: ignore[no-any-return]


def keeper_of(variable: keras.Variable) -> Keeper | None:
    """The variable's keeper, if it has one."""
    return variable.__dict__.get("_instep_keeper")  # type: ignore[no-any-return]


def set_keeper(variable: keras.Variable, keeper: Keeper | None) -> None:
    """Have `keeper` see the variable's later values."""
    variable.__dict__["_instep_keeper"] = keeper


def own_value(variable: keras.Variable) -> Any:
    """The variable's value, beneath every scope."""
    value = variable.__dict__.get("_value")
    return value.read() if isinstance(value, Held) else value


def signature_of(variable: keras.Variable) -> Any:
    """Something with the shape and the dtype of `own_value`, which need not be fetched for that."""
    value = variable.__dict__.get("_value")
    return value.signature() if isinstance(value, Held) else value


def set_own_value(variable: keras.Variable, value: Any) -> None:
    """Set the variable's value, beneath every scope."""
    home, keeper = home_of(variable), keeper_of(variable)
    if keeper is not None and value is not None:
        value = keeper.keep(variable, value)
    variable.__dict__["_value"] = value if home is None else jax_tracing.on_device(value, home)


def home_of(variable: keras.Variable) -> Any:
    """The device that the variable is kept on, if it has one."""
    return variable.__dict__.get("_instep_home")


def keep_on(variable: keras.Variable, device: Any) -> None:
    """Keep the variable's present and later values on `device`."""
    variable.__dict__["_instep_home"] = device
    set_own_value(variable, own_value(variable))


def initialize(variable: keras.Variable, **arguments: Any) -> None:
    """Run Keras's constructor on a blank object."""
    global variables_made
    variables_made += 1
    _stock_init(variable, **arguments)


def describe(variable: keras.Variable, shape: Sequence[int], dtype: Any, path: str, **settings: Any) -> None:
    """Tell a blank variable what it is going to be, ahead of Keras's constructor."""
    dtype, name = keras.backend.standardize_dtype(dtype), path.rpartition("/")[2]
    known = {"shape": tuple(shape), "dtype": dtype, "path": path, "name": name, "autocast": False, **settings}
    vars(variable).update({f"_{key}": value for key, value in known.items()})


def rename(variable: keras.Variable, name: str) -> None:
    """Set the name and the path. Keras's constructor refuses a name with a slash."""
    variable._name = variable._path = name


class ComputedVariable(keras.Variable):
    """A variable that keeps no value of its own."""

    def _get(self) -> Any:
        raise NotImplementedError

    def _set(self, value: Any) -> None:
        raise NotImplementedError

    def _describe_as(self, other: keras.Variable, shape: tuple[int, ...], **changes: Any) -> None:
        """Take the dtype and the settings of `other`. This stands in for the constructor."""
        self.__dict__.update({name: v for name, v in vars(other).items() if "instep" not in name and name != "_value"})
        self.__dict__.update({f"_{name}": value for name, value in changes.items()}, _shape=shape, _ndim=len(shape))

    _value = property(lambda self: self._get(), lambda self, value: self._set(value))


def install(is_watched: Callable[[], bool], create: Callable[[dict[str, Any]], Any]) -> None:
    """Patch Keras, once. While `is_watched()`, `keras.Variable(...)` returns `create(arguments)`."""

    def read(variable: keras.Variable) -> Any:
        scope = _thread.scope
        if scope is None or variable.__dict__.get("_value") is None:
            return own_value(variable)
        return scope.read(variable)

    def write(variable: keras.Variable, value: Any) -> None:
        scope = _thread.scope
        if scope is None or value is None or variable.__dict__.get("_value") is None:
            set_own_value(variable, value)
        else:
            scope.write(variable, value)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is keras.Variable and (args or kwargs) and is_watched():
            return create({**dict(zip(_ARGUMENTS, args, strict=False)), **kwargs})
        return object.__new__(cls)

    @functools.wraps(_stock_init)
    def init(variable: keras.Variable, *args: Any, **kwargs: Any) -> None:
        global variables_made
        variables_made += 1
        if "_path" not in vars(variable):  # `create` has made it already
            _stock_init(variable, *args, **kwargs)

    stock_fill = keras.Variable._initialize_with_initializer

    def fill(variable: keras.Variable, initializer: Any) -> None:
        def first() -> Any:
            return keras.ops.convert_to_tensor(initializer(variable.shape, dtype=variable._dtype), variable._dtype)

        with jax_tracing.use_trace(jax_tracing.EAGER) if _thread.scope else contextlib.nullcontext():
            if (keeper := keeper_of(variable)) is None:
                stock_fill(variable, initializer)
            else:
                hold(variable, keeper.first_value(variable, first))

    keras.Variable._value = property(read, write)
    keras.Variable.__new__ = staticmethod(new)
    keras.Variable.__init__ = init
    keras.Variable._initialize_with_initializer = fill


def session_dict(name: str) -> dict[Any, Any]:
    """A dict that lasts until `keras.backend.clear_session`."""
    return global_state.get_global_attribute(name, {}, set_to_default=True)  # type: ignore[no-any-return]


@contextlib.contextmanager
def names_unused() -> Iterator[None]:
    """A block whose layers do not use up generated names, so that the next ones get the same."""
    counts = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", copy.copy(counts))
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", counts)


def capture_settings() -> Callable[[], None]:
    """This thread's name scope, name counters, dtype policy and the like, as a function for a new thread to call."""
    session_dict("_keras_mask_dict")  # Keras keeps the masks of traced arrays here, and any thread may drop one.
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    copied = {name: copy.copy(value) if name in _OWN_IN_EACH_THREAD else value for name, value in state.items()}
    return lambda: vars(global_state.GLOBAL_STATE_TRACKER).update(copied)


def added_losses(layer: keras.Layer) -> list[Any]:
    """The layer's own list of what `add_loss` received in its last call."""
    return layer._losses  # type: ignore[no-any-return]


@contextlib.contextmanager
def outside_stateless_scope() -> Iterator[None]:
    """A block whose reads and writes no enclosing `keras.StatelessScope` takes."""
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def inherited_arguments() -> tuple[tuple[str, Any], ...]:
    """Those, such as `training`, that a layer which is called now takes over from the layers around it."""
    values = getattr(global_state.get_global_attribute("current_call_ctx"), "__dict__", {})
    return tuple((name, value) for name, value in values.items() if isinstance(value, bool | int | float | str))
