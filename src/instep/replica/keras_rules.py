"""What stock Keras losses, metrics, optimizers and layers do differently in a replica or a compiled function."""

import functools
import math
from collections.abc import Callable
from typing import Any

from instep.adapters import jax_tracing, keras_state
from instep.adapters.keras_hooks import intercept, running_metric_method
from instep.replica import context
from instep.replica.collectives import ReduceOp
from instep.replica.lanes import Lane
from instep.replica.losses import own_share
from instep.replica.merging import would_differ
from instep.replica.replica_context import all_reduce
from instep.replica.sparse import densify
from instep.replica.stores import trace_with_writes
from instep.replica.values import PerReplica, parts_of

import jax
import jax.extend.core
import jax.numpy as jnp
import keras

_Stock = Callable[..., Any]
_SEED_STRIDE = 0x3C6EF372  # far from any step that a seed generator takes


@intercept("build_on_call")
def _build(stock: _Stock, layer: keras.Layer, call: Any) -> None:
    if layer.built or keras_state.current_store() is None:
        stock(layer, call)
        return
    with context.building():
        stock(layer, call)


@intercept("add_loss")
def _add_loss(stock: _Stock, layer: keras.Layer, loss: Any) -> None:
    if (store := keras_state.current_store()) is not None:
        store.layers[id(layer)] = layer
    stock(layer, loss)


@intercept("next_seed")
def _next_seed(stock: _Stock, generator: keras.random.SeedGenerator, ordered: bool = True) -> Any:
    """The generator's state stays the same everywhere, and each replica draws its own numbers from it."""
    seed, lane = stock(generator, ordered), context.shared_lane()
    if lane is None:
        return seed
    return seed.at[0].add(lane.medium.replica_id(lane.group).astype(seed.dtype) * _SEED_STRIDE)


@intercept("global_seed")
def _global_seed(stock: _Stock) -> Any:
    """Keras refuses its global generator under a trace, since jax.jit would lose its state. A store keeps it."""
    store = keras_state.current_store()
    if store is None or store.trace is not jax_tracing.plain_trace() or keras_state.in_stateless_scope():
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
    lane = context.shared_lane()
    if lane is None or reduction in (None, "none"):
        return stock(values, sample_weight, mask, reduction, dtype)
    values = keras.ops.convert_to_tensor(values, dtype=dtype)
    if reduction == "sum" or running_metric_method():
        return jnp.sum(stock(values, sample_weight, mask, reduction, dtype))  # Keras leaves no rows unreduced.
    if not values.ndim:
        return own_share(lane, stock(values, sample_weight, mask, reduction, dtype))
    weighted = stock(values, sample_weight, mask, None, dtype)
    wide = jnp.promote_types(weighted.dtype, "float32")
    weights = [jnp.asarray(factor, wide) for factor in (sample_weight, mask) if factor is not None]
    if reduction == "mean_with_sample_weight" and weights:
        divisor = _sum_over_replicas(lane, stock(weights[0], *weights[1:], reduction="sum", dtype=wide))
        divisor = divisor if weights[0].ndim or weights[1:] else divisor / lane.team.size
    elif mask is not None:
        for_each = math.prod(weighted.shape[1:]) / math.prod(weights[-1].shape[1:])
        divisor = _sum_over_replicas(lane, weights[-1]) * for_each
    else:
        divisor = jnp.asarray(lane.total("a Keras loss", weighted.size), wide)
    return keras.ops.divide_no_nan(jnp.sum(weighted, dtype=wide), divisor).astype(weighted.dtype)


def _sum_over_replicas(lane: Lane, value: Any) -> Any:
    return all_reduce(lane, "a Keras loss", ReduceOp.SUM, [jnp.sum(value)])[0]


@intercept("added_loss_total")
def _added_loss_total(stock: _Stock, model: keras.Model, loss: Any) -> Any:
    return own_share(context.shared_lane(), stock(model, loss))


@intercept("loss_as_reported")
def _loss_as_reported(stock: _Stock, value: Any) -> Any:
    lane = context.shared_lane()
    return value / lane.share if lane is not None and lane.share else stock(value)


@intercept("update_mean")
def _update_mean(stock: _Stock, metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
    """A metric function that gives one number for a batch counts as much as the replica's rows do."""
    lane = context.shared_lane()
    if lane and sample_weight is None and isinstance(metric, keras.metrics.MeanMetricWrapper) and not jnp.ndim(values):
        sample_weight = lane.share
    return stock(metric, values, sample_weight)


@intercept("new_batch_normalization")
def _new_batch_normalization(stock: _Stock, layer: keras.Layer, *args: Any, **kwargs: Any) -> None:
    """Keras refuses `synchronized` on JAX."""
    synchronized = kwargs.pop("synchronized", False)
    stock(layer, *args, **kwargs)
    layer.synchronized = synchronized


@intercept("moments")
def _moments(stock: _Stock, x: Any, axes: Any, keepdims: bool = False, synchronized: bool = False) -> Any:
    """Outside a replica the array is the whole batch, so its plain moments are the synchronized ones."""
    lane = context.shared_lane()
    if lane is None or (x.size and not synchronized):
        return stock(x, axes, keepdims)
    axes = tuple(axes) if isinstance(axes, tuple | list) else (axes,)
    moments = _moments_over(lane if synchronized else None, x, True, axes)
    return tuple(moment if keepdims else jnp.squeeze(moment, axes) for moment in moments)


@intercept("masked_moments")
def _masked_moments(stock: _Stock, layer: keras.Layer, x: Any, mask: Any) -> Any:
    lane = context.shared_lane()
    if lane is None or mask is None or not layer.synchronized:
        return stock(layer, x, mask)
    axes = tuple(axis for axis in range(x.ndim) if axis != layer.axis % x.ndim)
    return tuple(jnp.squeeze(moment, axes) for moment in _moments_over(lane, x, mask[..., None].astype(bool), axes))


def _moments_over(lane: Lane | None, x: Any, mask: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """The mean and the variance, over all replicas if there is a lane. Those of nothing are 0."""

    def totals(*arrays: Any) -> list[Any]:
        sums = [jnp.sum(jnp.where(mask, array, 0), axes, keepdims=True) for array in arrays]
        return sums if lane is None else all_reduce(lane, "synchronized moments", ReduceOp.SUM, sums)

    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    total, count = totals(wide, jnp.ones_like(wide))
    count = jnp.maximum(count, 1)
    (squares,) = totals(jnp.square(wide - total / count))
    return (total / count).astype(x.dtype), (squares / count).astype(x.dtype)


@intercept("scale_loss")
def _scale_loss(stock: _Stock, optimizer: keras.Optimizer, loss: Any) -> Any:
    """Until it is built the optimizer scales by a constant, which a trace would keep for ever."""
    if not optimizer.built and (store := keras_state.current_store()) is not None:
        store.root.is_provisional = True
    return stock(optimizer, loss)


@intercept("apply_gradients")
def _apply_gradients(stock: _Stock, optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
    place, lane = context.here(), context.shared_lane()
    if place.updating or keras_state.in_stateless_scope():
        return stock(optimizer, grads, trainable_variables)
    grads = list(map(densify, grads))

    def apply(gradients: list[Any]) -> Any:
        with context.at(context.here(), updating=True):
            return stock(optimizer, gradients, trainable_variables)

    if lane is None or lane.team.home is None:
        return apply(grads)

    def at_home(gradients: list[Any]) -> Any:
        """The one copy of the variables is updated once, where it lives."""
        spread = {index: parts_of(g, lane.medium) for index, g in enumerate(gradients) if isinstance(g, PerReplica)}
        variables = list(trainable_variables or [])
        complaints = [would_differ(variables[index] if variables else optimizer.iterations) for index in spread]
        agreed = lane.medium.agree("optimizer.apply", list(spread.values()), lane.active, complaints)
        found = dict(zip(spread, agreed, strict=True))
        return apply([jax_tracing.on_device(found.get(i, g), lane.team.home) for i, g in enumerate(gradients)])

    return lane.merge_call("optimizer.apply", at_home, [grads], None)


@intercept("cond")
def _cond(stock: _Stock, pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """Let a branch assign variables, as those of LossScaleOptimizer do."""
    store = keras_state.current_store()
    if store is None or keras_state.in_stateless_scope():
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
        store.write(variable, value)
    return result
