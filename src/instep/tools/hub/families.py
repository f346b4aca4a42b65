"""The language models whose KerasHub versions give the logits of transformers, and what their configs mean.

KerasHub's converters read only some of a config. Here each setting that changes the logits is passed on or refused.
This module loads neither JAX nor Keras.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from instep.base.checks import in_words
from instep.base.errors import InputError
from instep.tools.hub.source import CONFIG, Source

_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_LLAMA3_ROPE = {
    "rope_frequency_adjustment_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_pretraining_sequence_length": "original_max_position_embeddings",
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
GPT2_DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")


class Architecture(NamedTuple):
    """A config, checked."""

    model_type: str
    config: dict[str, Any]  # with the defaults of transformers, in the form that KerasHub's converters read
    arguments: dict[str, Any]  # of the backbone, which the converter leaves out or gets wrong
    context: int  # the most tokens in a sequence
    heads: int
    key_value_heads: int


class _Config(dict[str, Any]):
    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.name = name

    def __missing__(self, key: str) -> Any:
        raise InputError(f"The {CONFIG} of {self.name} has no {key}. Add it.")

    def fill(self, **defaults: Any) -> None:
        self.update(defaults | self)

    def sizes(self, *keys: str) -> None:
        for key in keys:
            if type(self[key]) is not int or self[key] < 1:
                raise InputError(f"The {CONFIG} of {self.name} has {key} {self[key]!r}. Give a whole number above 0.")

    def divides(self, part: str, whole: str) -> None:
        if self[whole] % self[part]:
            raise InputError(
                f"The {CONFIG} of {self.name} has {whole} {self[whole]}, which {part} {self[part]} does not divide."
            )

    def allow(self, key: str, *values: Any) -> None:
        """The first value is the default."""
        if self.get(key) is not None and self[key] not in values:
            raise InputError(
                f"{self.name} has {key} {json.dumps(self[key])}, and KerasHub builds this architecture only with "
                f"{in_words([json.dumps(value) for value in dict.fromkeys(map(_hashable, values))], 'or')}. It would "
                "compute another model, so use one that it supports."
            )


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _gpt2(config: _Config) -> dict[str, Any]:
    config.fill(n_positions=1024, **dict.fromkeys(GPT2_DROPOUTS, 0.1))
    config.sizes("vocab_size", "n_embd", "n_layer", "n_head", "n_positions")
    config.divides("n_head", "n_embd")
    config.allow("activation_function", *_TANH_GELU)
    config.allow("layer_norm_epsilon", 1e-5)
    for key in ("scale_attn_weights", "tie_word_embeddings"):
        config.allow(key, True)
    for key in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        config.allow(key, False)
    config.update(max_position_embeddings=config["n_positions"], tie_word_embeddings=True)
    config.update(dict.fromkeys(("num_attention_heads", "num_key_value_heads"), config["n_head"]))
    return {
        "intermediate_dim": config.get("n_inner") or 4 * config["n_embd"],
        "dropout": max(config[key] for key in GPT2_DROPOUTS),
    }


def _rotary(config: _Config, *rope_types: str) -> _Config:
    """What all but GPT-2 share. It returns the settings of the rotary embedding."""
    config.sizes(*_SIZES)
    config["num_key_value_heads"] = config.get("num_key_value_heads") or config["num_attention_heads"]
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    config.fill(rms_norm_eps=1e-6, tie_word_embeddings=False)
    config.sizes("num_key_value_heads", "head_dim", "max_position_embeddings")
    config.divides("num_key_value_heads", "num_attention_heads")
    for key in ("attention_bias", "mlp_bias", "use_bidirectional_attention"):
        config.allow(key, False)
    older, newer = config.pop("rope_scaling", None), config.pop("rope_parameters", None)
    rope = _Config(config.name, older or newer or {})
    rope.fill(rope_type=rope.get("type", "default"), rope_theta=config.get("rope_theta", 10_000.0))
    rope.fill(partial_rotary_factor=config.get("partial_rotary_factor"))
    rope.allow("rope_type", "default", *rope_types)
    rope.allow("partial_rotary_factor", 1)
    config["rope_theta"] = rope["rope_theta"]
    return rope


def _stretch(rope: _Config) -> dict[str, Any]:
    return {"rope_scaling_factor": rope["factor"]} if rope["rope_type"] == "linear" else {}


def _llama(config: _Config) -> dict[str, Any]:
    config.fill(max_position_embeddings=2048)
    rope = _rotary(config, "llama3")
    config.allow("hidden_act", "silu", "swish")
    config.allow("head_dim", config["hidden_size"] // config["num_attention_heads"])
    scaling = {name: rope[key] for name, key in _LLAMA3_ROPE.items() if rope["rope_type"] == "llama3"}
    return {"layer_norm_epsilon": config["rms_norm_eps"], **scaling}


def _mistral(config: _Config) -> dict[str, Any]:
    config.fill(max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096)
    rope = _rotary(config, "linear")
    config.allow("hidden_act", "silu", "swish")
    config.allow("tie_word_embeddings", False)
    config.allow("layer_types", None)
    return _stretch(rope)


def _mixtral(config: _Config) -> dict[str, Any]:
    config.fill(max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=None, rms_norm_eps=1e-5)
    config.fill(num_local_experts=8, num_experts_per_tok=2, output_router_logits=False, rope_theta=1e6)
    config.sizes("num_local_experts", "num_experts_per_tok")
    _rotary(config)
    config.allow("hidden_act", "silu", "swish")
    config.allow("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config.allow("router_jitter_noise", 0)
    for key in ("tie_word_embeddings", "output_router_logits"):
        config.allow(key, False)
    return {}


def _qwen(config: _Config) -> dict[str, Any]:
    """On JAX, KerasHub's Qwen ignores its sliding window."""
    config.fill(max_position_embeddings=32_768, num_key_value_heads=32, sliding_window=4096, max_window_layers=28)
    config.fill(**{"head_dim": 128} if config["model_type"] == "qwen3" else {})
    rope = _rotary(config, "linear")
    config.allow("hidden_act", "silu", "swish")
    if config["model_type"] == "qwen2":
        config.allow("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config.allow("layer_types", ["full_attention"] * config["num_hidden_layers"])
    if not config.get("layer_types") and config["max_window_layers"] < config["num_hidden_layers"]:
        config.allow("use_sliding_window", False)
    config["use_sliding_window"] = False
    return _stretch(rope)


def _gemma(config: _Config) -> dict[str, Any]:
    is_first = config["model_type"] == "gemma"
    config.fill(max_position_embeddings=8192, head_dim=256, tie_word_embeddings=True)
    config.fill(num_key_value_heads=16 if is_first else 4)
    _rotary(config).allow("rope_theta", 10_000)
    config.allow("tie_word_embeddings", True)
    if is_first:
        config.allow("hidden_act", *_TANH_GELU, "gelu")  # Its first release had that name for the same function.
    else:
        config.fill(query_pre_attn_scalar=256, sliding_window=4096)
        config.fill(final_logit_softcapping=30.0, attn_logit_softcapping=50.0)
        config.sizes("sliding_window")
        config.allow("hidden_activation", *_TANH_GELU)
        config.allow("query_pre_attn_scalar", config["head_dim"])
        kinds = ("sliding_attention", "full_attention")
        config.allow("layer_types", [kinds[index % 2] for index in range(config["num_hidden_layers"])])
    return {"layer_norm_epsilon": config["rms_norm_eps"]}


FAMILIES: dict[str, Callable[[_Config], dict[str, Any]]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "gemma": _gemma,
    "gemma2": _gemma,
}


def architecture_of(source: Source) -> Architecture:
    """It raises for a model that KerasHub would not build as its config says."""
    config, kind = _Config(source.name, source.config), source.config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        needs_code = " It needs code from its own repository, which is never run." * ("auto_map" in config)
        raise InputError(
            f"{source.name} has the model_type {json.dumps(kind)}, which is none of the language models that KerasHub "
            f"converts for instep.{needs_code} Use a model of type {in_words(list(FAMILIES), 'or')}."
        )
    if config.get("quantization_config"):
        raise InputError(f"{source.name} is quantized, which KerasHub cannot convert. Use the model that it came from.")
    arguments = FAMILIES[kind](config)
    heads = config["num_attention_heads"], config["num_key_value_heads"]
    return Architecture(kind, dict(config), arguments, config["max_position_embeddings"], *heads)
