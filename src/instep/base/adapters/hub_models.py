"""What instep needs to know of the insides of KerasHub's language models. It imports KerasHub only when called."""

import contextlib
import contextvars
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters.patching import wrap
from instep.base.errors import InputError

import jax.numpy as jnp
import keras

_positions: contextvars.ContextVar[Any] = contextvars.ContextVar("positions", default=None)
# The method with which each kind of block makes its causal mask, of shape (rows, queries, keys).
_MASKS = {
    "layers.modeling.transformer_decoder:TransformerDecoder": "_compute_self_attention_mask",
    "models.llama.llama_decoder:LlamaTransformerDecoder": "_compute_self_attention_mask",
    "models.mistral.mistral_transformer_decoder:MistralTransformerDecoder": "_compute_self_attention_mask",
    "models.mixtral.mixtral_decoder:MixtralTransformerDecoder": "_compute_self_attention_mask",
    "models.qwen.qwen_decoder:QwenTransformerDecoder": "_compute_self_attention_mask",
    "models.qwen3.qwen3_decoder:Qwen3TransformerDecoder": "_compute_self_attention_mask",
    "models.gemma.gemma_decoder_block:GemmaDecoderBlock": "_compute_attention_mask",
}


def require_keras_hub() -> None:
    """Raise unless it is installed."""
    if None in map(importlib.util.find_spec, ("keras_hub", "tokenizers")):
        raise InputError('Language models need KerasHub. Install instep with its extra lm: pip install ".[lm]"')


def keras_hub() -> Any:
    """The package."""
    if "keras_hub" not in sys.modules:
        require_keras_hub()
    return importlib.import_module("keras_hub")


def inner(name: str) -> Any:
    """A private module, or with "module:name" something in one."""
    keras_hub()
    module, _, attribute = name.partition(":")
    found = importlib.import_module(f"keras_hub.src.{module}")
    return getattr(found, attribute) if attribute else found


def converter_for(config: dict[str, Any]) -> Any:
    """The module with `backbone_cls`, `convert_backbone_config` and `convert_weights`."""
    return inner("utils.transformers.preset_loader:TransformersPresetLoader")(None, config).converter


def causal_lm(backbone: keras.Model) -> keras.Model:
    """KerasHub's task that generates with the backbone, from token ids."""
    kind = inner("utils.preset_utils:find_subclass")(backbone.name, keras_hub().models.CausalLM, type(backbone))
    return kind(backbone=backbone, preprocessor=None)


def set_gpt2_dropouts(backbone: keras.Model, embedding: float, attention: float, residual: float) -> None:
    """Its class takes one rate for all three."""
    backbone.embeddings_dropout.rate = embedding
    for block in backbone.transformer_layers:
        block._self_attention_layer._dropout = block._self_attention_layer._dropout_layer.rate = attention
        block._self_attention_dropout.rate = block._feedforward_dropout.rate = residual


def set_epsilons(backbone: keras.Model, epsilon: float) -> None:
    """Qwen 3 and Gemma do not hand theirs down to all their normalisations."""
    for layer in backbone._flatten_layers():
        if hasattr(layer, "epsilon"):
            layer.epsilon = epsilon


def experts_of(backbone: keras.Model) -> dict[str, tuple[keras.Variable, int]]:
    """For each tensor that Mixtral's converter transposes and stacks, the variable and the place in it."""
    blocks = [layer._sparse_moe_block for layer in backbone.transformer_layers if hasattr(layer, "_sparse_moe_block")]
    return {
        f"model.layers.{number}.block_sparse_moe.experts.{expert}.{key}.weight": (
            getattr(block.expert_bank, f"_expert_feedforward_{name}_dense"),
            expert,
        )
        for number, block in enumerate(blocks)
        for expert in range(block.num_experts)
        for key, name in (("w1", "gate"), ("w2", "output"), ("w3", "intermediate"))
    }


def lora_factors(model: keras.Model) -> dict[int, tuple[float, keras.Variable, keras.Variable]]:
    """By the id of each adapted kernel, the scale and the two factors of what is added to it."""
    return {
        id(layer._kernel): (layer.lora_alpha / layer.lora_rank, layer.lora_kernel_a, layer.lora_kernel_b)
        for layer in model._flatten_layers()
        if getattr(layer, "lora_enabled", False)
    }


@contextlib.contextmanager
def packed(positions: Any) -> Iterator[None]:
    """A block in which each token has this position in its document, and attends to no earlier document."""
    _allow_packing()
    token = _positions.set(positions)
    try:
        yield
    finally:
        _positions.reset(token)


@functools.cache
def _allow_packing() -> None:
    for block, method in _MASKS.items():
        wrap(inner(block), method, _within_documents)
    for layer in (keras_hub().layers.PositionEmbedding, keras_hub().layers.RotaryEmbedding):
        wrap(layer, "call", _at_positions)


def _within_documents(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mask = stock(*args, **kwargs)
    if (positions := _positions.get()) is None:
        return mask
    places = jnp.arange(positions.shape[1])
    return jnp.logical_and(mask, places >= (places - positions)[:, :, None])


def _at_positions(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    positions = _positions.get()
    return stock(*args, **kwargs if positions is None else kwargs | {"positions": positions})
