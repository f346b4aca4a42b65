"""A KerasHub backbone as a language model that trains on packed documents."""

from typing import Any

from instep.base.adapters import hub_models
from instep.tools.hub.backbones import make_backbone
from instep.tools.hub.families import architecture_of
from instep.tools.hub.source import Source

import jax
import jax.numpy as jnp
import keras

POLICIES = {"fp32": "float32", "bf16": "mixed_bfloat16"}


class _Latest(keras.metrics.Metric):
    """The last step's value. A running sum in float32 would lose the later steps of a long run."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self._value = self.add_variable((), "zeros", name="value")

    def update_state(self, value: Any) -> None:
        self._value.assign(value)

    def result(self) -> Any:
        return self._value.value


class LanguageModel(keras.Model):
    """From {"token_ids", "positions"} to logits. A position of 0 begins a document, and -1 is padding.

    Its labels are the next tokens, with -1 where nothing is to be learned. The loss is their mean over the batch.
    """

    def __init__(self, backbone: keras.Model) -> None:
        super().__init__(name="language_model", dtype=backbone.dtype_policy)
        self.backbone = backbone
        self.nats, self.labels, self.tokens = map(_Latest, ("nats", "labels", "tokens"))
        self.built = True

    def call(self, inputs: dict[str, Any], training: bool = False) -> Any:
        tokens = inputs["token_ids"]
        with hub_models.packed(jnp.maximum(inputs["positions"], 0)):
            hidden = self.backbone({"token_ids": tokens, "padding_mask": jnp.ones_like(tokens)}, training=training)
        return self.backbone.token_embedding(hidden, reverse=True)

    def compute_output_spec(self, inputs: dict[str, Any], training: bool = False) -> keras.KerasTensor:
        return keras.KerasTensor((*inputs["token_ids"].shape, self.backbone.vocabulary_size), self.compute_dtype)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        nats, labels = jnp.sum(surprise(y_pred, y)), jnp.sum(y >= 0).astype("float32")
        self.nats.update_state(nats)
        self.labels.update_state(labels)
        self.tokens.update_state(jnp.sum(x["positions"] >= 0).astype("float32"))
        return nats / jnp.maximum(labels, 1)


def surprise(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Each label's cross-entropy, or 0. It only reduces along the vocabulary, which may therefore be sharded."""
    logits = logits.astype("float32")
    shifted = logits - jax.lax.stop_gradient(jnp.max(logits, -1, keepdims=True))
    is_label = jax.lax.broadcasted_iota("int32", logits.shape, logits.ndim - 1) == labels[..., None]
    return jnp.where(labels >= 0, jnp.log(jnp.sum(jnp.exp(shifted), -1)) - jnp.sum(shifted * is_label, -1), 0)


def inputs_of(sequence_length: int) -> dict[str, keras.KerasTensor]:
    """What a `LanguageModel` takes. Its labels have the shape and the type of either."""
    return {name: keras.Input((sequence_length,), dtype="int32", name=name) for name in ("token_ids", "positions")}


def build_model(source: Source, dtype: str = "fp32", lora_rank: int | None = None, **changes: Any) -> LanguageModel:
    """From the config alone, compiled with AdamW. `changes` are arguments of the backbone, such as `num_layers`."""
    backbone = make_backbone(architecture_of(source), dtype=POLICIES[dtype], **changes)
    return compiled(backbone, lora_rank, keras.optimizers.AdamW(global_clipnorm=1.0))


def compiled(backbone: keras.Model, lora_rank: int | None, optimizer: keras.Optimizer) -> LanguageModel:
    """The backbone, ready to train. LoRA adapts the queries and the values."""
    if lora_rank:
        backbone.enable_lora(lora_rank)
    model = LanguageModel(backbone)
    model.compile(optimizer)
    return model
