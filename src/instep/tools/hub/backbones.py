"""Make a KerasHub backbone from a model's config."""

from typing import Any

from instep.base.adapters import hub_models
from instep.tools.hub.families import GPT2_DROPOUTS, Architecture
from instep.tools.hub.source import Source
from instep.tools.hub.weights import Weights

import keras


def make_backbone(architecture: Architecture, **changes: Any) -> keras.Model:
    """With random weights. `changes` are arguments of its class."""
    converter, config = hub_models.converter_for(architecture.config), architecture.config
    backbone = converter.backbone_cls(**converter.convert_backbone_config(config) | architecture.arguments | changes)
    if architecture.model_type == "gpt2" and "dropout" not in changes:
        hub_models.set_gpt2_dropouts(backbone, *(config[key] for key in GPT2_DROPOUTS))
    return backbone


def load_backbone(source: Source, architecture: Architecture, **changes: Any) -> tuple[keras.Model, Weights]:
    """With the source's weights."""
    backbone = make_backbone(architecture, **changes)
    weights = Weights(source, architecture, backbone, is_whole="num_layers" not in changes)
    weights.load()
    return backbone, weights
