"""The places at which instep steps into Keras's own code, mostly to tell it that it runs in a replica."""

import inspect
from collections.abc import Callable
from typing import Any

from instep.adapters.patching import wrap

import keras
from keras.src import backend
from keras.src.losses import loss
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random import seed_generator
from keras.src.trainers.trainer import BaseTrainer

POINTS = {
    "add_loss": [(keras.Layer, "add_loss")],
    "add_optimizer_variable": [(BaseOptimizer, "add_variable")],
    "add_slot": [(BaseOptimizer, "add_variable_from_reference")],
    "add_weight": [(keras.Layer, "add_weight"), (keras.Metric, "add_variable")],
    "added_loss_total": [(BaseTrainer, "_aggregate_additional_loss")],
    "apply_gradients": [(BaseOptimizer, "apply"), (keras.optimizers.LossScaleOptimizer, "apply")],
    "build_on_call": [(keras.Layer, "_maybe_build")],
    "compile": [(BaseTrainer, "compile")],
    "cond": [(backend.ops, "cond"), (backend.ops.core, "cond")],
    "draw": [(backend.random, name) for name in ("normal", "truncated_normal", "uniform")],
    "global_seed": [(seed_generator, "global_seed_generator")],
    "layer_scope": [(keras.Layer, "_open_name_scope")],
    "loss_as_reported": [(loss, "unscale_loss_for_distribution")],
    "masked_moments": [(keras.layers.BatchNormalization, "_moments")],
    "moments": [(backend.ops.nn, "moments")],
    "new_batch_normalization": [(keras.layers.BatchNormalization, "__init__")],
    "new_layer": [(keras.Layer, "__init__")],
    "new_variable": [(keras.Variable, "_validate_shape")],
    "next_seed": [(keras.random.SeedGenerator, "next")],
    "reduce_loss": [(loss, "reduce_weighted_values")],
    "scale_loss": [(keras.optimizers.LossScaleOptimizer, "scale_loss")],
    "update_mean": [(keras.metrics.Mean, "update_state")],
}


def intercept(point: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator: Keras calls `replacement(stock, ...)` in place of `stock(...)` at one of POINTS."""

    def decorate(replacement: Callable[..., Any]) -> Callable[..., Any]:
        for owner, name in POINTS[point]:
            wrap(owner, name, replacement)
            function = getattr(owner, name)
            function.__signature__ = inspect.signature(function)  # Keras reads a layer's to make its config.
        return replacement

    return decorate


def running_metric_method() -> str | None:
    """The outermost of a metric's `update_state`, `reset_state` and `result` among this thread's callers."""
    found, frame = None, inspect.currentframe()
    while frame is not None:
        name = frame.f_code.co_name
        if name in ("update_state", "reset_state", "result") and isinstance(frame.f_locals.get("self"), keras.Metric):
            found = name
        frame = frame.f_back
    return found
