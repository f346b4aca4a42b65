"""Trace attention as Keras would run it on the planned accelerator, whose fused kernel stores no matrix of scores."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from instep.base.adapters import jax_tracing
from instep.base.adapters.jaxprs import define_primitive
from instep.base.adapters.keras_platform import attention_on
from instep.tools.planning.machines import Machine

import jax
import jax.numpy as jnp
import keras

# Its result is like its first input. `depth` is the FLOPs for each element of that, of which `needed` are not redone.
ATTENTION = "dot_product_attention_stand_in"  # The engine knows cuDNN's by how their names begin.
_kernel = define_primitive(ATTENTION, lambda like, *_, depth, needed: (like.shape, like.dtype))


@contextlib.contextmanager
def as_on(machine: Machine, notes: list[str]) -> Iterator[None]:
    """A block in which to trace. It adds a note on what becomes of attention."""

    def attend(stock: Any, query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None, **options: Any) -> Any:
        obstacle = _obstacle(machine, query, mask)
        note = f"Attention stores its scores, since {obstacle}." if obstacle else "Attention is fused."
        notes.extend([note] * (note not in notes))
        if obstacle:
            return stock(query, key, value, bias, mask, **options | {"implementation": "xla"})
        if mask is not None and machine.platform == "gpu":  # cuDNN takes it as a bias.
            bias = jnp.where(mask, 0, -jnp.inf).astype(query.dtype) + (0 if bias is None else bias)
        share = 0.5 if options.get("is_causal") else 1.0
        return _fused(share, query, key, value, [] if bias is None else [bias])

    with contextlib.nullcontext() if machine.platform == "cpu" else attention_on(machine.platform, attend):
        yield


def _obstacle(machine: Machine, query: Any, mask: Any) -> str | None:
    if keras.config.is_flash_attention_enabled() is False:
        return "flash attention is turned off"
    if machine.platform == "tpu":
        if jax_tracing.is_traced(mask):
            return "a TPU's fused kernel takes no mask that depends on the data"
        return "a TPU's fused kernel takes whole blocks of 128 positions" if query.shape[1] % 128 else None
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return "a GPU's fused kernel takes only bfloat16 and float16"
    if query.shape[-1] % 8 or query.shape[-1] > machine.widest_head:
        return f"this GPU's fused kernel takes no head of {query.shape[-1]} features"
    return None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(share: float, query: Any, key: Any, value: Any, biases: list[Any]) -> Any:
    depth = 4 * key.shape[1] * share
    return _kernel(query, key, value, *biases, depth=depth, needed=depth)


def _forward(share: float, *inputs: Any) -> Any:
    output = _fused(share, *inputs)
    return output, (*inputs, output)


def _backward(share: float, kept: Any, change: Any) -> Any:
    """One kernel computes the scores again, and then does four products."""
    query, key, value, biases, output = kept
    product = 2 * key.shape[1] * share
    of_query = _kernel(query, key, value, *biases, output, change, depth=5 * product, needed=4 * product)
    of_others = (_kernel(own, of_query, depth=0, needed=0) for own in (key, value))
    return of_query, *of_others, [None] * len(biases)


_fused.defvjp(_forward, _backward)
