"""Make a KerasHub backbone from a model's config."""

from typing import Any

from instep.base.adapters import hub_models
from instep.state.sharding.policy import loading
from instep.tools.hub.families import GPT2_DROPOUTS, Architecture
from instep.tools.hub.source import Source
from instep.tools.hub.weights import Weights

import keras


def make_backbone(architecture: Architecture, kind: type | None = None, **changes: Any) -> keras.Model:
    """With random weights. `kind` is a subclass in place of the usual class, and `changes` are its arguments."""
    converter, config = hub_models.converter_for(architecture.config), architecture.config
    arguments = converter.convert_backbone_config(config) | architecture.arguments | changes
    backbone = (kind or converter.backbone_cls)(**arguments)
    if architecture.model_type == "gpt2" and "dropout" not in changes:
        hub_models.set_gpt2_dropouts(backbone, *(config[key] for key in GPT2_DROPOUTS))
    if architecture.model_type != "gpt2":
        hub_models.set_epsilons(backbone, changes.get("layer_norm_epsilon", config["rms_norm_eps"]))
    return backbone


def load_backbone(
    source: Source, architecture: Architecture, kind: type | None = None, **changes: Any
) -> tuple[keras.Model, Weights]:
    """With the source's weights."""
    with loading():
        backbone = make_backbone(architecture, kind, **changes)
        weights = Weights(source, architecture, backbone, is_whole="num_layers" not in changes)
        weights.load()
    return backbone, weights
