"""The places at which instep steps into Keras's own code, mostly to tell it that it runs in a replica."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

from instep.base import observer
from instep.base.adapters.patching import wrap

import keras
from keras.src import backend
from keras.src.layers import input_spec
from keras.src.losses import loss
from keras.src.random import seed_generator
from keras.src.trainers import compile_utils
from keras.src.trainers.trainer import BaseTrainer

POINTS = {
    "add_loss": [(keras.Layer, "add_loss")],
    "add_optimizer_variable": [(keras.Optimizer, "add_variable")],
    "add_slot": [(keras.Optimizer, "add_variable_from_reference")],
    "add_weight": [(keras.Layer, "add_weight"), (keras.Metric, "add_variable")],
    "added_loss_total": [(BaseTrainer, "_aggregate_additional_loss")],
    "apply_gradients": [(keras.Optimizer, "apply"), (keras.optimizers.LossScaleOptimizer, "apply")],
    "batch_moments": [(keras.layers.BatchNormalization, "_moments")],
    "batch_normalization": [(backend.ops.nn, "batch_normalization")],
    "build_on_call": [(keras.Layer, "_maybe_build")],
    "call_layer": [(keras.Layer, "__call__")],
    "categorical": [(backend.random, "categorical")],
    "check_input": [(input_spec, "assert_input_compatibility")],
    "compile": [(BaseTrainer, "compile")],
    "cond": [(backend.ops, "cond"), (backend.ops.core, "cond")],
    "divide_no_nan": [(backend.ops.numpy, "divide_no_nan")],
    "draw": [(backend.random, name) for name in ("normal", "truncated_normal", "uniform")],
    "dropout": [(backend.random, "dropout")],
    "fill": [(backend.ops.numpy, name) for name in ("ones", "zeros")],
    "gelu": [(backend.ops.nn, "gelu")],
    "global_seed": [(seed_generator, "global_seed_generator")],
    "layer_scope": [(keras.Layer, "_open_name_scope")],
    "loss_as_reported": [(loss, "unscale_loss_for_distribution")],
    "moments": [(backend.ops.nn, "moments")],
    "new_batch_normalization": [(keras.layers.BatchNormalization, "__init__")],
    "new_layer": [(keras.Layer, "__init__")],
    "new_optimizer": [(keras.optimizers.Optimizer, "__init__")],
    "new_variable": [(keras.Variable, "_validate_shape")],
    "next_seed": [(keras.random.SeedGenerator, "next")],
    "reduce_loss": [(loss, "reduce_weighted_values")],
    "sample": [(backend.random, name) for name in ("normal", "randint", "truncated_normal", "uniform")],
    "scale_loss": [(keras.optimizers.LossScaleOptimizer, "scale_loss")],
    "stateless_call": [(keras.Layer, "stateless_call")],
    "update_mean": [(keras.metrics.Mean, "update_state")],
}
# What `compile` makes only hands its arguments to the losses and the metrics that it was given.
DISPATCHERS = (compile_utils.CompileLoss, compile_utils.CompileMetrics, compile_utils.MetricsList)


class _Thread(threading.local):
    metric_method: str | None = None
    is_stock = False


_thread = _Thread()


def intercept(point: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator: Keras calls `replacement(stock, ...)` in place of `stock(...)` at one of POINTS."""

    def decorate(replacement: Callable[..., Any]) -> Callable[..., Any]:
        for owner, name in POINTS[point]:
            wrap(owner, name, replacement)
            function = getattr(owner, name)
            function.__signature__ = inspect.signature(function)  # Keras reads a layer's to make its config.
        return replacement

    return decorate


def intercept_in_subclasses(base: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `intercept`, for a method of `base` and for each override of it, in present and future classes."""

    def decorate(replacement: Callable[..., Any]) -> Callable[..., Any]:
        def cover(kind: Any) -> None:
            method = getattr(kind, name)
            if inspect.isfunction(method) and replacement not in (known := getattr(method, "_instep_replacements", ())):
                wrap(kind, name, replacement)
                getattr(kind, name)._instep_replacements = (*known, replacement)
            for subclass in kind.__subclasses__():
                cover(subclass)

        earlier = vars(base).get("__init_subclass__")

        def on_subclass(kind: Any, /, **options: Any) -> None:
            if earlier is None:
                super(base, kind).__init_subclass__(**options)
            else:
                earlier.__func__(kind, **options)
            cover(kind)

        base.__init_subclass__ = classmethod(on_subclass)
        cover(base)
        return replacement

    return decorate


def running_metric_method() -> str | None:
    """The outermost of a metric's `update_state`, `reset_state` and `result` among this thread's callers."""
    return _thread.metric_method


def is_in_a_stock_update() -> bool:
    """Whether a metric is being updated, and the innermost of its methods is one that Keras comes with."""
    return _thread.metric_method == "update_state" and _thread.is_stock


def _noting(name: str, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outer = _thread.metric_method, _thread.is_stock
    _thread.metric_method, _thread.is_stock = outer[0] or name, str(stock.__module__).startswith("keras.")
    try:
        return stock(*args, **kwargs)
    finally:
        _thread.metric_method, _thread.is_stock = outer


@intercept_in_subclasses(keras.Metric, "update_state")
def _update_state(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _noting("update_state", stock, args, kwargs)


@intercept_in_subclasses(keras.Metric, "reset_state")
def _reset_state(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _noting("reset_state", stock, args, kwargs)


@intercept_in_subclasses(keras.Metric, "result")
def _result(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _noting("result", stock, args, kwargs)


@intercept("new_layer")
def _announce_layer(stock: Callable[..., Any], layer: keras.Layer, *args: Any, **kwargs: Any) -> None:
    stock(layer, *args, **kwargs)
    observer.current.created(layer)


@intercept("new_optimizer")
def _announce_optimizer(stock: Callable[..., Any], optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> None:
    stock(optimizer, *args, **kwargs)
    observer.current.created(optimizer, settings=kwargs)


@intercept("new_variable")
def _announce_variable(stock: Callable[..., Any], variable: keras.Variable, shape: Any) -> Any:
    observer.current.created(variable)
    return stock(variable, shape)


@intercept("add_weight")
@intercept("add_optimizer_variable")
def _announce_owner(stock: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    observer.current.created(variable := stock(owner, *args, **kwargs), owner)
    return variable
