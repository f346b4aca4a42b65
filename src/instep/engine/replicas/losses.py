"""Scale each replica's loss so that their sum is the loss of one device."""

import numbers
from typing import Any

from instep.base import observer
from instep.base.errors import InputError
from instep.engine.replicas.collectives import as_operand
from instep.engine.replicas.threads import ReplicaThread
from instep.state import context

import jax
import jax.numpy as jnp
import keras


def compute_average_loss(per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None) -> jax.Array:
    """The sum of this replica's losses, each times its weight, divided by the number of rows on all replicas.

    `global_batch_size` replaces that divisor. A divisor of 0 gives 0.
    """
    _leave_a_layer_to_itself()
    losses = keras.ops.convert_to_tensor(per_example_loss)
    if not losses.ndim:
        raise InputError(
            "compute_average_loss needs one loss for each row, and got a scalar. Make the Keras loss with "
            "reduction=None, or leave compute_average_loss out: a Keras loss object already divides by the rows of "
            "all replicas."
        )
    observer.current.average(global_batch_size)
    if global_batch_size is None:
        _refuse_cross_replica("compute_average_loss without global_batch_size")
        thread = context.replica_thread()
        global_batch_size = len(losses) if thread is None else thread.total("compute_average_loss", len(losses))
    divisor = _checked_size(global_batch_size)
    dtype = losses.dtype if jnp.issubdtype(losses.dtype, jnp.floating) else jnp.dtype("float32")
    wide = jnp.promote_types(dtype, "float32")
    losses = losses.astype(wide)
    if sample_weight is not None:
        losses = losses * _aligned(keras.ops.convert_to_tensor(sample_weight).astype(wide), losses)
    if isinstance(divisor, numbers.Integral):
        return jnp.asarray(jnp.sum(losses) / divisor if divisor else 0, dtype)
    return jnp.asarray(keras.ops.divide_no_nan(jnp.sum(losses), divisor.astype(wide)), dtype)


def scale_regularization_loss(regularization_loss: Any) -> jax.Array:
    """This replica's share of the sum of `regularization_loss`, such as `model.losses`.

    The share is its fraction of the batch's rows, which for equal pieces is one over the number of replicas.
    """
    _refuse_cross_replica("scale_regularization_loss")
    _leave_a_layer_to_itself()
    terms = [jnp.sum(as_operand(term)) for term in keras.tree.flatten(regularization_loss)]
    return own_share(context.replica_thread(), sum(terms[1:], terms[0]) if terms else jnp.zeros(()))


def own_share(thread: ReplicaThread | None, loss: Any) -> jax.Array:
    """A replica's part of a loss that it computed as if it held the whole batch."""
    if thread is None:
        return loss  # type: ignore[no-any-return]
    return loss * thread.share if thread.share else jnp.zeros_like(loss)


def _leave_a_layer_to_itself() -> None:
    """A Keras loss is scaled as a whole, so its code is that of one device."""
    call = context.here().call
    if call is not None and call.plan is not None and isinstance(call.owners[0], keras.Layer):
        context.speak_of_replicas()


def _refuse_cross_replica(what: str) -> None:
    if context.in_cross_replica_context() and context.global_batch() is None:
        raise RuntimeError(f"{what} scales one replica's loss. Call it in the function that strategy.run calls.")


def _checked_size(size: Any) -> Any:
    size = as_operand(size) if isinstance(size, keras.Variable) else size
    if isinstance(size, bool) or not jnp.issubdtype(jnp.result_type(size), jnp.integer):
        raise TypeError(f"global_batch_size is {size!r}. Give a whole number.")
    if jnp.ndim(size) or (isinstance(size, numbers.Integral) and int(size) < 0):
        raise InputError(f"global_batch_size is {size!r}. Give one number, 0 or more.")
    return size


def _aligned(weights: jax.Array, losses: jax.Array) -> jax.Array:
    """The weights with the losses' rank. They run along the rows, where NumPy would match the last dimension."""
    if weights.ndim == losses.ndim + 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    shape = (*weights.shape, *[1] * (losses.ndim - weights.ndim))
    if len(shape) != losses.ndim or any(size not in (1, full) for size, full in zip(shape, losses.shape, strict=True)):
        raise InputError(
            f"sample_weight has shape {weights.shape}, and the losses {losses.shape}. Give one for each row."
        )
    return weights.reshape(shape)
