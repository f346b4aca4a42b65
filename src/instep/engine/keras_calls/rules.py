"""What stock Keras losses, metrics, optimizers and layers do differently in a replica or a compiled function."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

from instep.base import observer
from instep.base.adapters import jax_tracing, keras_state
from instep.base.adapters.keras_hooks import DISPATCHERS, intercept, intercept_in_subclasses, running_metric_method
from instep.engine.keras_calls import calls, draws, own_statistics, statistics
from instep.engine.keras_calls.arguments import Nest
from instep.engine.keras_calls.call_trace import CallTrace
from instep.engine.keras_calls.dependence import row_dimensions
from instep.engine.replicas import summed
from instep.engine.replicas.collectives import ReduceOp
from instep.engine.replicas.losses import own_share
from instep.engine.replicas.merging import would_differ
from instep.engine.replicas.replica_context import all_reduce
from instep.engine.replicas.threads import ReplicaThread
from instep.engine.replicas.values import PerReplica, parts_of
from instep.state import context
from instep.state.scopes import trace_with_writes
from instep.state.sparse import densify

import jax
import jax.extend.core
import jax.numpy as jnp
import keras

__all__ = ["draws", "own_statistics", "statistics"]  # They add rules of their own.

_Stock = Callable[..., Any]


@intercept("call_layer")
def _call_layer(stock: _Stock, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    if (thread := context.here().thread) is None:
        return stock(layer, *args, **kwargs)
    thread.calls(layer)
    return calls.call(layer, functools.partial(stock, layer), args, kwargs)


@intercept("stateless_call")
def _stateless_call(stock: _Stock, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    """Keras goes straight to the layer's `call` here."""
    if context.replica_thread() is None or "call" in vars(layer):
        return stock(layer, *args, **kwargs)

    def once(*args: Any, **kwargs: Any) -> Any:
        del vars(layer)["call"]  # before another replica has its turn
        return calls.call(layer, layer.call, args, kwargs)

    vars(layer)["call"] = once
    try:
        return stock(layer, *args, **kwargs)
    finally:
        if vars(layer).get("call") is once:
            del vars(layer)["call"]


@intercept_in_subclasses(keras.Loss, "__call__")
def _call_loss(stock: _Stock, loss: keras.Loss, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(loss, DISPATCHERS) or (running_metric_method() and context.here().call is None):
        return stock(loss, *args, **kwargs)
    return calls.call(loss, functools.partial(stock, loss), args, kwargs)


@intercept_in_subclasses(keras.Metric, "update_state")
def _update_metric(stock: _Stock, metric: keras.Metric, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(metric, DISPATCHERS) or keras_state.in_stateless_scope():
        return stock(metric, *args, **kwargs)
    return calls.call(metric, functools.partial(stock, metric), args, kwargs)


@intercept_in_subclasses(keras.Metric, "reset_state")
def _reset_metric(stock: _Stock, metric: keras.Metric, /, *args: Any, **kwargs: Any) -> Any:
    """It happens once, since the replicas' values are added up, and a metric need not start from zero."""
    thread = context.replica_thread()
    if thread is None or not thread.can_meet or keras_state.in_stateless_scope():
        return stock(metric, *args, **kwargs)
    nest = Nest((args, kwargs))
    return calls.update_once(
        thread, "a metric's reset_state", functools.partial(stock, metric), nest, (), is_shared=True
    )


@intercept("check_input")
def _check_input(stock: _Stock, specs: Any, inputs: Any, layer_name: str) -> None:
    """A fixed batch size is the global one, of which a replica has a piece."""

    def for_any_rows(spec: Any) -> Any:
        if getattr(spec, "shape", None) and spec.shape[0] is not None:
            spec = copy.copy(spec)
            spec.shape = (None, *spec.shape[1:])
        return spec

    call = context.here().call
    stock(
        specs if call is None or call.plan is None else keras.tree.map_structure(for_any_rows, specs),
        inputs,
        layer_name,
    )


@intercept("divide_no_nan")
def _divide_no_nan(stock: _Stock, x1: Any, x2: Any) -> Any:
    """For a plan only the division matters: that by a count of rows makes a mean."""
    result = stock(x1, x2)
    return jnp.divide(x1, x2).astype(result.dtype) if isinstance(context.here().call, CallTrace) else result


@intercept("build_on_call")
def _build(stock: _Stock, layer: keras.Layer, call: Any) -> None:
    if layer.built or keras_state.current_scope() is None:
        stock(layer, call)
        return
    if context.here().call is not None and not context.here().building:
        context.here().call.build()
    with context.building():
        stock(layer, call)


@intercept("add_loss")
def _add_loss(stock: _Stock, layer: keras.Layer, loss: Any) -> None:
    observer.current.added_loss(loss)
    if (scope := keras_state.current_scope()) is not None:
        scope.layers[id(layer)] = layer
    call = context.here().call
    if call is not None and not context.here().building and jax_tracing.plain_trace() is call.trace:
        loss = keras.tree.map_structure(lambda term: call.add_loss(term) if isinstance(term, jax.Array) else term, loss)
    stock(layer, loss)


@intercept("global_seed")
def _global_seed(stock: _Stock) -> Any:
    """Keras refuses its global generator under a trace, since jax.jit would lose its state. A scope keeps it."""
    scope = keras_state.current_scope()
    if scope is None or scope.trace is not jax_tracing.plain_trace() or keras_state.in_stateless_scope():
        return stock()
    with context.building():
        return stock()


@intercept("reduce_loss")
def _reduce_loss(
    stock: _Stock,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    """Divide by what one device would: the count, or the weight, of the values on all replicas."""
    thread, call = context.replica_thread(), context.here().call
    if reduction not in (None, "none") and not running_metric_method():
        observer.current.average(None)
    if reduction in (None, "none") or (thread is None and (call is None or call.plan is None)):
        return stock(values, sample_weight, mask, reduction, dtype)
    values = keras.ops.convert_to_tensor(values, dtype=dtype)
    is_outermost = call is not None and len(call.owners) == 1 and isinstance(call.owners[0], keras.Loss)
    if isinstance(call, CallTrace):
        weighted = stock(values, sample_weight, mask, None, dtype)
        call.plan.reduces_rows |= is_outermost and bool(row_dimensions(call.shape(values.shape)))
        if reduction == "sum" or (is_outermost and call.plan.reduces_rows):
            return jnp.sum(weighted)
        is_plain = mask is None and (sample_weight is None or reduction != "mean_with_sample_weight")
        return jnp.mean(weighted) if is_plain else jnp.max(weighted)  # The divisor too depends on all rows.
    thread = call.thread if is_outermost and call.plan.reduces_rows else thread
    if thread is None or reduction == "sum" or running_metric_method():
        return jnp.sum(stock(values, sample_weight, mask, reduction, dtype))  # Keras leaves no rows unreduced.
    if not values.ndim:
        return own_share(thread, stock(values, sample_weight, mask, reduction, dtype))
    weighted = stock(values, sample_weight, mask, None, dtype)
    wide = jnp.promote_types(weighted.dtype, "float32")
    weights = [jnp.asarray(factor, wide) for factor in (sample_weight, mask) if factor is not None]
    if reduction == "mean_with_sample_weight" and weights:
        divisor = _sum_over_replicas(thread, stock(weights[0], *weights[1:], reduction="sum", dtype=wide))
        divisor = divisor if weights[0].ndim or weights[1:] else divisor / thread.group.size
    elif mask is not None:
        for_each = math.prod(weighted.shape[1:]) / math.prod(weights[-1].shape[1:])
        divisor = _sum_over_replicas(thread, weights[-1]) * for_each
    else:
        divisor = jnp.asarray(thread.total("a Keras loss", weighted.size), wide)
    return keras.ops.divide_no_nan(jnp.sum(weighted, dtype=wide), divisor).astype(weighted.dtype)


def _sum_over_replicas(thread: ReplicaThread, value: Any) -> Any:
    return all_reduce(thread, "a Keras loss", ReduceOp.SUM, [jnp.sum(value)])[0]


@intercept("added_loss_total")
def _added_loss_total(stock: _Stock, model: keras.Model, loss: Any) -> Any:
    return own_share(context.replica_thread(), stock(model, loss))


@intercept("loss_as_reported")
def _loss_as_reported(stock: _Stock, value: Any) -> Any:
    thread = context.replica_thread()
    return value / thread.share if thread is not None and thread.share else stock(value)


@intercept("update_mean")
def _update_mean(stock: _Stock, metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
    """A metric function that gives one number for a batch counts as much as the replica's rows do."""
    call, thread = context.here().call, context.here().thread
    is_own = context.replica_thread() is not None or (call is not None and call.plan is not None)
    if (
        is_own
        and sample_weight is None
        and isinstance(metric, keras.metrics.MeanMetricWrapper)
        and not jnp.ndim(values)
    ):
        if isinstance(call, CallTrace):
            sample_weight = jnp.asarray(call.count)
        elif thread is not None:
            sample_weight = thread.share if call is None else call.rows.share(thread)
    return stock(metric, values, sample_weight)


@intercept("scale_loss")
def _scale_loss(stock: _Stock, optimizer: keras.Optimizer, loss: Any) -> Any:
    """Until it is built the optimizer scales by a constant, which a trace would keep for ever."""
    if not optimizer.built and (scope := keras_state.current_scope()) is not None:
        scope.root.is_provisional = True
    return stock(optimizer, loss)


@intercept("apply_gradients")
def _apply_gradients(stock: _Stock, optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
    if context.here().updating:
        return stock(optimizer, grads, trainable_variables)
    grads = list(grads)
    run = functools.partial(_update, stock, optimizer, grads, trainable_variables)
    return observer.current.update(optimizer, grads, trainable_variables, run)


def _update(stock: _Stock, optimizer: keras.Optimizer, grads: list[Any], trainable_variables: Any) -> Any:
    if keras_state.in_stateless_scope():
        return stock(optimizer, grads, trainable_variables)
    thread, grads = context.replica_thread(), list(map(densify, grads))

    def apply(gradients: list[Any]) -> Any:
        with context.at(context.here(), updating=True), summed.unwatched():
            return stock(optimizer, gradients, trainable_variables)

    if thread is None or thread.group.home is None:
        return apply(grads)

    def at_home(gradients: list[Any]) -> Any:
        """The one copy of the variables is updated once, where it lives."""
        spread = {index: parts_of(g, thread.backend) for index, g in enumerate(gradients) if isinstance(g, PerReplica)}
        variables = list(trainable_variables or [])
        complaints = [would_differ(variables[index] if variables else optimizer.iterations) for index in spread]
        agreed = thread.backend.agree("optimizer.apply", list(spread.values()), thread.active, complaints)
        found = dict(zip(spread, agreed, strict=True))
        return apply([jax_tracing.on_device(found.get(i, g), thread.group.home) for i, g in enumerate(gradients)])

    return thread.merge_call("optimizer.apply", at_home, [grads], None)


@intercept("cond")
def _cond(stock: _Stock, pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """Let a branch assign variables, as those of LossScaleOptimizer do."""
    scope = keras_state.current_scope()
    if scope is None or keras_state.in_stateless_scope():
        return stock(pred, true_fn, false_fn)
    pred = jax_tracing.primal(keras.ops.convert_to_tensor(pred))
    if not jax_tracing.is_traced(pred):
        return true_fn() if pred else false_fn()
    branches = [trace_with_writes(true_fn), trace_with_writes(false_fn)]
    variables = {id(variable): variable for *_, written in branches for variable in written}

    def replay(traced: Any, structure: Any, written: list[keras.Variable]) -> Any:
        result, values = jax.tree.unflatten(structure, jax.extend.core.jaxpr_as_fun(traced)())
        own = dict(zip(map(id, written), values, strict=True))
        return result, [own[key] if key in own else keras_state.current_value(v) for key, v in variables.items()]

    result, values = stock(pred, *(functools.partial(replay, *branch) for branch in branches))
    for variable, value in zip(variables.values(), values, strict=True):
        scope.write(variable, value)
    return result
