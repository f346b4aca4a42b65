"""A ResNet that timm has published: its weights as safetensors, and its preprocessing."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from instep.base.errors import InputError
from instep.base.storage import as_path, local_copy
from instep.tools.hub.downloads import download, is_hub_name
from instep.tools.zoo import resnet
from instep.tools.zoo.readers.images import imagenet_classes
from instep.tools.zoo.views import INTERPOLATIONS, View

import keras
import numpy as np
import safetensors

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_EXAMPLE = "timm/resnet50.a1_in1k"
_MOST_PIXELS_A_SIDE = 2048
# The names that PyTorch has for Keras's weights.
_PARTS = {"kernel": "weight", "gamma": "weight", "beta": "bias", "bias": "bias"}
_PARTS |= {"moving_mean": "running_mean", "moving_variance": "running_var"}


def load_pretrained(name: str | os.PathLike[str]) -> keras.Model:
    """A timm ResNet from Hugging Face or from a folder. It takes raw pixels, and its layer "fc" gives the logits."""
    source = Pretrained(name)
    return source.model(source.classes)


class Pretrained:
    """The two files, checked but for the weights' values."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self._weights, settings = _find(self.name)
        try:
            config = json.loads(settings.read_bytes())
            self._read_config(config, config.get("pretrained_cfg", config))
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{settings} does not describe one of timm's plain ResNets: {cause}. Use one such as {_EXAMPLE}."
            ) from None
        with self._open():
            pass

    def model(self, classes: Sequence[str], data_format: str = "channels_last") -> keras.Model:
        """For other classes than its own, the last layer is new, and gets standardised features: small ones would
        take it hundreds of steps.

        It has no weight decay: published weights can be large, and under Adam their penalty would drown the data.
        """
        settings: dict[str, Any] = {"side": self.view.side, "mean": self._mean, "std": self._std, "weight_decay": 0}
        has_new_head = settings["scales_features"] = list(classes) != list(self.classes)
        model = resnet.imagenet_resnet(self.size, len(classes), data_format, initializer="zeros", **settings)
        with self._open() as file:
            left = {key for key in list(file.keys()) if not key.endswith("num_batches_tracked")}
            for layer, variable in ((own, weight) for own in model.layers for weight in own.weights):
                key = f"{layer.name.replace('_', '.')}.{_PARTS[variable.name]}"
                if not (has_new_head and layer.name == "fc"):
                    variable.assign(self._converted(key, file.get_tensor(key) if key in left else None, variable.shape))
                left.discard(key)
        if left:
            raise InputError(f"{self._weights} has {min(left)}, which ResNet-{self.size} lacks. Use a plain ResNet.")
        return model

    def _converted(self, key: str, value: np.ndarray | None, shape: Sequence[int]) -> np.ndarray:
        found = "nothing" if value is None else value.shape
        if value is not None and value.ndim in (2, 4):
            value = value.transpose((1, 0) if value.ndim == 2 else (2, 3, 1, 0))
        if value is None or value.shape != tuple(shape):
            raise InputError(
                f"{self._weights} has {found} for {key}, which does not fit ResNet-{self.size} with "
                f"{len(self.classes)} classes. Use the weights that belong to its {_CONFIG}."
            )
        return value.astype("float32")

    def _open(self) -> Any:
        try:
            return safetensors.safe_open(self._weights, "numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{self._weights} is truncated or damaged ({error}). Download it again.") from None

    def _read_config(self, config: dict[str, Any], own: dict[str, Any]) -> None:
        found = re.fullmatch(r"resnet(\d+)", config["architecture"])
        if not found or int(found[1]) not in resnet.STAGES:
            raise ValueError(f"its architecture is {config['architecture']}")
        self.size = int(found[1])
        channels, side, other_side = own["input_size"]
        if channels != 3 or side != other_side or not 32 <= side <= _MOST_PIXELS_A_SIDE:
            raise ValueError(f"its input is {own['input_size']}")
        if own.get("crop_mode", "center") != "center" or own["interpolation"] not in INTERPOLATIONS:
            raise ValueError("its crop_mode or interpolation is unusual")
        self._mean, self._std = ([float(value) for value in own[name]] for name in ("mean", "std"))
        if not (0.1 < own["crop_pct"] <= 1 and len(self._mean) == len(self._std) == 3):
            raise ValueError("its crop_pct, mean or std is out of range")
        self.view = View(int(side), 3, int(side / own["crop_pct"]), own["interpolation"], resizes_arrays=True)
        count, standard = int(config["num_classes"]), imagenet_classes()
        names = config.get("label_names") or (standard if count == len(standard) else range(count))
        self.classes = [standard.get(str(name), str(name)) for name in names]


def _find(name: str) -> tuple[Path, Path]:
    path = as_path(name)
    if path.exists():
        folder = path if path.is_dir() else path.parent
        weights = path / _WEIGHTS if path.is_dir() else path
        if weights.suffix != ".safetensors" or not weights.is_file() or not (folder / _CONFIG).is_file():
            raise InputError(
                f"--pretrained {name} needs {_WEIGHTS}, and the {_CONFIG} that has its preprocessing. Put both in one "
                "folder. A .bin or .pth file is never loaded, since a pickle can run code."
            )
        return local_copy(weights), local_copy(folder / _CONFIG)
    if not is_hub_name(name):
        raise InputError(f"--pretrained {name} does not exist. Give a folder, or a name such as {_EXAMPLE}.")
    repair = f"Or give a folder with {_WEIGHTS} and {_CONFIG}."
    settings = download(name, _CONFIG, repair)
    file = settings and download(name, _WEIGHTS, repair)
    if settings is None or file is None:
        raise InputError(f"{name} is no folder, and no model on Hugging Face with {_WEIGHTS}. {repair}")
    return file, settings
