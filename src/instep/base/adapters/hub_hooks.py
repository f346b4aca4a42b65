"""The places at which instep steps into KerasHub's loading, generating and saving."""

from collections.abc import Callable
from typing import Any

from instep.base.adapters.hub_models import inner
from instep.base.adapters.patching import wrap

import keras

_EXPORTER = "utils.transformers.export.hf_exporter"
_CONVERTING = "utils.transformers.preset_loader"
POINTS = {
    "convert_backbone": [(f"{_CONVERTING}:TransformersPresetLoader", "load_backbone")],
    "export_backbone": [(_EXPORTER, "export_backbone")],
    "free_first_values": [("utils.preset_utils", "jax_memory_cleanup"), (_CONVERTING, "jax_memory_cleanup")],
    "load_saved": [("utils.preset_utils:KerasPresetLoader", name) for name in ("load_backbone", "load_task")],
    "make_generate_function": [("models.causal_lm:CausalLM", "make_generate_function")],
    "read_tensor": [("utils.transformers.safetensor_utils:SafetensorLoader", "get_tensor")],
    "write_folder": [
        *((owner, "export_to_transformers") for owner in ("models.backbone:Backbone", "models.causal_lm:CausalLM")),
        *((owner, "save_to_preset") for owner in ("models.backbone:Backbone", "models.task:Task")),
    ],
}


def intercept(point: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator: KerasHub calls `replacement(stock, ...)` in place of `stock(...)` at one of POINTS."""

    def decorate(replacement: Callable[..., Any]) -> Callable[..., Any]:
        for owner, name in POINTS[point]:
            wrap(inner(owner), name, replacement)
        return replacement

    return decorate


def find_tensor(reader: Any, key: str, names_in: Callable[[str], Any]) -> tuple[str, str]:
    """The path of the file that has a `SafetensorLoader`'s tensor, and its name there."""
    file = reader.fname or "model.safetensors"
    if reader.safetensor_config is not None:
        places = reader.safetensor_config["weight_map"]
        file = places[reader.get_prefixed_key(key, places)]
    paths = vars(reader).setdefault("_instep_paths", {})
    if file not in paths:
        paths[file] = inner("utils.preset_utils:get_file")(reader.preset, file)
    return paths[file], reader.get_prefixed_key(key, names_in(paths[file]))


def can_export(backbone: keras.Model) -> bool:
    """Whether KerasHub knows its form in transformers."""
    return type(backbone).__name__ in inner(_EXPORTER).MODEL_EXPORTERS


def exported_config(backbone: keras.Model, tokenizer: Any) -> dict[str, Any]:
    """The content of config.json."""
    config = inner(_EXPORTER).MODEL_CONFIGS[type(backbone).__name__](backbone)
    tokens = {"bos_token_id": tokenizer.start_token, "eos_token_id": tokenizer.end_token} if tokenizer else {}
    return dict(config) | {key: tokenizer.token_to_id(token) for key, token in tokens.items() if token is not None}


def exported_tensors(backbone: keras.Model, has_head: bool) -> dict[str, Any]:
    """All of them at once, by name."""
    found = inner(_EXPORTER).MODEL_EXPORTERS[type(backbone).__name__](backbone, include_lm_head=has_head)
    return {name: keras.ops.convert_to_tensor(value) for name, value in found.items()}
