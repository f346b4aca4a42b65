"""A layer remembers the policy that it was made under, and an optimizer's state follows its variable."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters import jax_tracing, keras_state, keras_trainer
from instep.base.adapters.keras_hooks import intercept
from instep.cluster import progress
from instep.state import context
from instep.state.sharding import requests
from instep.state.sharding.policy import PLAIN, Like, ShardingPolicy, is_joint, policy_of, reshard

import keras

_Stock = Callable[..., Any]
_OWN = "_instep_policy"


def under_policy(policy: ShardingPolicy | None) -> contextlib.AbstractContextManager[None]:
    """A block whose new layers and variables follow `policy`. None changes nothing."""
    return contextlib.nullcontext() if policy is None else context.at(context.here(), policy=policy)


def remember(owner: Any, policy: ShardingPolicy | None) -> None:
    """Have the later variables of an optimizer or a metric follow `policy`."""
    if policy is not None:
        vars(owner)[_OWN] = policy


def reference_of(slot: keras.Variable) -> keras.Variable | None:
    """The weight that a variable of an optimizer has the shape of, and belongs to."""
    return vars(slot).get("_instep_reference")


def adopt(model: keras.Model, standing: ShardingPolicy) -> None:
    """Bring the model's variables, and its optimizer's, under a strategy's policy."""

    def strays(own: ShardingPolicy) -> bool:
        return own.source is not standing.source and not own.is_explicit

    layers = [layer for layer in keras_trainer.all_layers(model) if strays(vars(layer).get(_OWN, PLAIN))]
    known = [vars(layer)[_OWN] for layer in keras_trainer.all_layers(model) if _OWN in vars(layer)]
    policy = next((own for own in known if own.source is standing.source), None) or standing.for_block()
    for layer in layers:
        vars(layer)[_OWN] = policy
        policy.take_layer(layer)
    weights = {id(w): w for w in model.weights if strays(policy_of(w))}
    weights = {key: w for key, w in weights.items() if policy_of(w) is not PLAIN or policy.take(w)}
    for weight in weights.values():
        reshard(weight, policy)
    if weights:
        policy.check(in_use=False)
    for slot in getattr(getattr(model, "optimizer", None), "variables", ()) if weights else ():
        if id(reference := reference_of(slot)) in weights:
            reshard(slot, Like(reference))


@intercept("new_layer")
def _new_layer(stock: _Stock, layer: keras.Layer, *args: Any, **kwargs: Any) -> None:
    stock(layer, *args, **kwargs)
    if (policy := context.here().policy) is not None:
        vars(layer)[_OWN] = policy
        policy.take_layer(layer)


@intercept("layer_scope")
def _layer_scope(stock: _Stock, layer: keras.Layer) -> Any:
    """Keras enters this to build the layer, which may happen long after its scope has ended."""
    return stock(layer) if _OWN not in vars(layer) else _both(under_policy(vars(layer)[_OWN]), stock(layer))


@contextlib.contextmanager
def _both(outer: Any, inner: Any) -> Iterator[None]:
    with outer, inner:
        yield


@intercept("add_weight")
def _add_weight(stock: _Stock, owner: keras.Layer | keras.Metric, *args: Any, **kwargs: Any) -> Any:
    with under_policy(vars(owner).get(_OWN)):
        return stock(owner, *args, **kwargs)


@intercept("build_on_call")
def _before_call(stock: _Stock, layer: keras.Layer, call: Any) -> None:
    stock(layer, call)
    if not call.eager or keras_state.in_stateless_scope():
        return
    progress.report_progress()
    if isinstance(layer, keras.Model) and _OWN in vars(layer) and context.here().policy is None:  # no scope
        vars(layer)[_OWN].check(in_use=False)
    is_eager = keras_state.current_scope() is None and jax_tracing.current_trace() is jax_tracing.EAGER
    if is_eager and requests.has_variables() and any(map(is_joint, layer.weights)):
        # The devices' collectives would wait for ever.
        requests.require_all(f"call a {type(layer).__name__}")


@intercept("add_slot")
def _add_slot(stock: _Stock, optimizer: keras.Optimizer, reference_variable: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(reference_variable, keras.Variable):
        return stock(optimizer, reference_variable, *args, **kwargs)
    has_policy = policy_of(reference_variable) is not PLAIN
    with under_policy(Like(reference_variable) if has_policy else None):
        slot = stock(optimizer, reference_variable, *args, **kwargs)
    slot._instep_reference = reference_variable
    return slot


@intercept("add_optimizer_variable")
def _add_optimizer_variable(stock: _Stock, optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> Any:
    """Rules for weights must not catch an optimizer's other state, whose name holds a weight's."""
    around = context.here().policy
    with under_policy(None if isinstance(around, Like) else vars(optimizer).get(_OWN, around and PLAIN)):
        return stock(optimizer, *args, **kwargs)
