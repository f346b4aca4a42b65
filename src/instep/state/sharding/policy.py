"""Decide how each variable is sharded, and keep it so whatever is assigned to it."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.base.adapters import jax_arrays, jax_tracing, keras_state
from instep.state.mesh import Cut
from instep.state.parallelism import Parallelism
from instep.state.sharding import padding, requests, shards
from instep.state.sharding.deferred import DeferredInit
from instep.state.sharding.moves import lies_as, store, to_one_worker

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding

_loading: contextvars.ContextVar[list[keras.Variable] | None] = contextvars.ContextVar("loading", default=None)


class ShardingPolicy:
    """A way to shard variables. This one leaves them alone."""

    variable_class: type | None = None  # what its variables become
    parallelism = Parallelism()  # Where it has model axes, their cuts are found from a step.
    used_axes: frozenset[str] = frozenset()  # those of them along which it has divided a model
    is_explicit = False  # whether the user chose it for these very variables, so that no strategy may change it

    @property
    def source(self) -> object:
        """What it was made from. Policies of one source agree with each other."""
        return self

    def for_block(self) -> "ShardingPolicy":
        """The policy of one `with scope():` block."""
        return self

    def take(self, variable: keras.Variable) -> bool:
        """Whether this decides for the variable, whose value may not exist yet."""
        return False

    def take_layer(self, layer: keras.Layer) -> None:
        """Hear of a layer or a model whose variables this may decide for."""

    def sharding_for(self, variable: keras.Variable) -> NamedSharding | None:
        """The variable's sharding. None leaves it whole."""
        return None

    def sharding_for_slots(self, variable: keras.Variable) -> NamedSharding | None:
        """The sharding of an optimizer's state for the variable."""
        return sharding_of(variable)

    def sharding_for_argument(
        self, shape: Sequence[int], dtype: Any, is_weight: bool, cut: int | None = None
    ) -> NamedSharding | None:
        """That of an array which a compiled function takes and returns anew: a weight, or an optimizer's state.

        `cut` is the dimension that suits the tensor axis.
        """
        return None

    def first_value(self, variable: keras.Variable, initialize: Callable[[], Any]) -> Any:
        """What a new variable holds."""
        if sharding_of(variable) is None:
            return initialize()
        if (waiting := _loading.get()) is not None:
            waiting.append(variable)
        elif not self.is_provisional(variable):
            return initialized(variable, DeferredInit(initialize))
        return later(variable, initialize)

    def is_provisional(self, variable: keras.Variable) -> bool:
        """Whether the variable's sharding waits for a step to show how it is used."""
        return False

    def decide(self, variable: keras.Variable, cut: Cut, stage: int) -> None:
        """Hear how the model axes are to cut a provisional variable, and which stage of a pipeline is to hold it."""

    def stage_of(self, variable: keras.Variable) -> int:
        """The stage that holds the variable while a pipeline runs."""
        return 0

    def check(self, in_use: bool) -> None:
        """Raise if something asked for has had no effect. Unless `in_use`, more variables may be on their way."""


PLAIN = ShardingPolicy()


class Like(ShardingPolicy):
    """An optimizer's state for `reference`."""

    def __init__(self, reference: keras.Variable) -> None:
        self._reference = reference
        self.variable_class = policy_of(reference).variable_class

    def is_provisional(self, variable: keras.Variable) -> bool:
        return policy_of(self._reference).is_provisional(self._reference)

    def stage_of(self, variable: keras.Variable) -> int:
        return policy_of(self._reference).stage_of(self._reference)

    def take(self, variable: keras.Variable) -> bool:
        return bool(variable.shape == self._reference.shape)

    def sharding_for(self, variable: keras.Variable) -> NamedSharding | None:
        return policy_of(self._reference).sharding_for_slots(self._reference)

    def first_value(self, variable: keras.Variable, initialize: Callable[[], Any]) -> Any:
        if sharding_of(variable) is not None and self.is_provisional(variable):
            return later(variable, initialize)
        return policy_of(self._reference).first_value(variable, initialize)


class Uninitialized(keras_state.Held):
    """A first value that `make(variable)` computes when it is first needed."""

    def __init__(self, variable: keras.Variable, make: Callable[[keras.Variable], Any]) -> None:
        self._variable, self._make = weakref.ref(variable), make

    def read(self) -> Any:
        if keras_state.wants_shapes_alone():
            return jax.numpy.zeros_like(self.signature())
        self.compute()
        return keras_state.own_value(self._variable())

    def signature(self) -> Any:
        variable: Any = self._variable()
        return jax.ShapeDtypeStruct(variable.shape, jax.dtypes.canonicalize_dtype(keras_state.own_dtype(variable)))

    def compute(self) -> None:
        variable: Any = self._variable()
        if is_joint(variable) and requests.is_serving():
            requests.compute(variable)
        else:
            keras_state.hold(variable, self._make(variable))


class _Keeper(keras_state.Keeper):
    """Asks the policy as late as it can, since a rule may name an attribute that is not set yet."""

    def __init__(self, policy: ShardingPolicy) -> None:
        self.policy = policy
        self.is_decided = self.was_provisional = False
        self.sharding: NamedSharding | None = None

    def first_value(self, variable: keras.Variable, initialize: Callable[[], Any]) -> Any:
        return self.policy.first_value(variable, initialize)

    def keep(self, variable: keras.Variable, value: Any) -> Any:
        sharding = sharding_of(variable)
        if sharding is None or jax_tracing.is_traced(value):
            return to_one_worker(value) if shards.is_on_workers(value) else value
        if lies_as(value, sharding):
            return value
        if sharding.is_fully_addressable or (shards.is_on_workers(value) and not value.is_fully_replicated):
            return store(value, sharding)
        return self._from_whole(variable, value, sharding)

    def take(self, variable: keras.Variable, value: np.ndarray) -> Any:
        sharding = sharding_of(variable)
        is_numbers = value.dtype.kind in "biufV" and not value.dtype.names
        return self._from_whole(variable, value, sharding) if sharding is not None and is_numbers else None

    def on_host(self, variable: keras.Variable) -> np.ndarray | None:
        if not is_sharded(variable):
            return None
        whole: np.ndarray = padding.cropped(shards.whole(padding.stored_array(variable)), variable.shape)
        return np.require(whole, None, ["C", "W"])

    @staticmethod
    def _from_whole(variable: keras.Variable, value: Any, sharding: NamedSharding) -> Any:
        with jax_tracing.use_trace(jax_tracing.EAGER):
            if shards.is_joint(sharding):
                return requests.assign(variable, value, sharding)
            return requests.in_shards(variable, value, sharding)  # The next step compares the workers' copies.


def initialized(variable: keras.Variable, deferred: DeferredInit) -> Any:
    """The variable's first value, as it holds it."""
    sharding = sharding_of(variable)
    assert sharding is not None
    array = deferred.into(sharding, f"create {variable.name} of shape {variable.shape}")
    return padding.Stored(array, variable.shape)


def later(variable: keras.Variable, initialize: Callable[[], Any]) -> Uninitialized:
    """A first value that is computed when it is needed, in the sharding that the variable has by then."""
    deferred = DeferredInit(initialize)
    return Uninitialized(variable, lambda own: initialized(own, deferred))


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """A block that makes sharded variables and assigns them, so that their initializers need not run."""
    if _loading.get() is not None:
        yield
        return
    token = _loading.set(waiting := list[keras.Variable]())
    try:
        yield
    finally:
        _loading.reset(token)
    for variable in waiting:
        if not policy_of(variable).is_provisional(variable):
            keras_state.computed(variable)


def policy_of(variable: keras.Variable) -> ShardingPolicy:
    """The policy that decides for the variable."""
    keeper = keras_state.keeper_of(variable)
    return keeper.policy if isinstance(keeper, _Keeper) else PLAIN


def sharding_of(variable: keras.Variable) -> NamedSharding | None:
    """The sharding that the variable keeps. None means that it lies wherever its strategy's copies do."""
    keeper = keras_state.keeper_of(variable)
    if not isinstance(keeper, _Keeper):
        return None
    if not keeper.is_decided:
        keeper.sharding, keeper.is_decided = keeper.policy.sharding_for(variable), True
        keeper.was_provisional = keeper.policy.is_provisional(variable)
        if shards.is_joint(keeper.sharding):
            requests.joint_variables.add(variable)
    return keeper.sharding


def is_sharded(variable: keras.Variable) -> bool:
    """Whether no device holds all of the variable."""
    return (sharding := sharding_of(variable)) is not None and not sharding.is_fully_replicated


def is_joint(variable: keras.Variable) -> bool:
    """Whether every worker must take part in computing with the variable, and in assigning it."""
    return shards.is_joint(sharding_of(variable))


def needs_other_workers(variable: keras.Variable) -> bool:
    """Whether this worker holds only a part of the variable."""
    sharding = sharding_of(variable)
    return sharding is not None and jax_arrays.needs_other_workers(
        sharding, padding.stored_shape(variable.shape, sharding)
    )


def offer(variable: keras.Variable, policy: ShardingPolicy) -> bool:
    """Let the policy decide for a variable that has no value yet, if it wants to."""
    if is_taken := policy.take(variable):
        keras_state.set_keeper(variable, _Keeper(policy))
    return is_taken


def reshard(variable: keras.Variable, policy: ShardingPolicy) -> None:
    """Put a variable that has a value under another policy."""
    held, was_sharded = keras_state.computed(variable), sharding_of(variable) is not None
    value = (
        held if isinstance(held, padding.Stored) and held.array.shape != held.shape else keras_state.own_value(variable)
    )
    if not offer(variable, policy) and policy_of(variable) is not PLAIN:
        keras_state.set_keeper(variable, None)
    if policy.variable_class and policy_of(variable) is policy:
        vars(variable).setdefault("_instep_from_keras", type(variable) is keras.Variable)
        variable.__class__ = policy.variable_class
    if (sharding := sharding_of(variable)) is not None:
        keras_state.hold(variable, store(value, sharding))
    elif was_sharded:
        keras_state.hold(variable, value.read() if isinstance(value, padding.Stored) else to_one_worker(value))


def refresh(variable: keras.Variable) -> None:
    """Give the variable the sharding that its policy has come to since."""
    keeper = keras_state.keeper_of(variable)
    if not isinstance(keeper, _Keeper) or not keeper.was_provisional:
        return
    keeper.was_provisional = keeper.policy.is_provisional(variable)
    if (sharding := keeper.policy.sharding_for(variable)) == sharding_of(variable):
        return
    if isinstance(keras_state.held(variable), Uninitialized) and sharding is not None:
        keeper.is_decided = False
    else:
        reshard(variable, keeper.policy)
