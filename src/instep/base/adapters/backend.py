"""Make Keras use JAX, and hear when it or KerasHub has loaded, without importing any of them."""

import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from instep.base.adapters.patching import wrap
from instep.base.frames import warn
from instep.base.imports import loading_later, spec_after, without_collections

_SPLASH = "jax.experimental.pallas.ops.tpu.splash_attention"
# What these modules import for audio, for TPUs and for RemoteMonitor would take half of Keras's time to load.
_SELDOM_USED = {
    "keras.src.utils.audio_dataset_utils": ("scipy.signal", "scipy.io", "scipy.io.wavfile"),
    "keras.src.backend.jax.ops.nn": (_SPLASH, f"{_SPLASH}.splash_attention_kernel", f"{_SPLASH}.splash_attention_mask"),
    "keras.src.callbacks.remote_monitor": ("requests",),
}


def select_jax_backend() -> None:
    """Choose JAX for the coming import of Keras, or explain that it is too late."""
    config = sys.modules.get("keras.src.backend.config")
    if config is not None and config.backend() != "jax":
        raise ImportError(
            f"Keras was already imported on its {config.backend()} backend, and instep needs jax. "
            "Put `import instep` above `import keras` and `import tensorflow`, or set KERAS_BACKEND=jax. "
            "In a notebook, restart the kernel first."
        )
    os.environ["KERAS_BACKEND"] = "jax"
    sys.meta_path.insert(0, _ImportHook())
    if "keras" in sys.modules:
        _load_the_trainer_adapter()
    if "keras_hub" in sys.modules:
        _load_the_hub_adapter(sys.modules["keras_hub"])


class _ImportHook:
    """It finds nothing that the finders after it would not."""

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name == "keras_hub":
            _restore_moved_names()
        if name not in ("keras", "keras_hub", *_SELDOM_USED):
            return None
        spec = spec_after(self, name, *arguments)
        if spec is not None and spec.loader is not None:
            wrap(spec.loader, "exec_module", _execute)
        return spec


def _execute(stock: Callable[[ModuleType], None], module: ModuleType) -> None:
    if module.__name__ == "keras":  # A loader may serve other modules too.
        with without_collections():
            stock(module)
            _load_the_trainer_adapter()
        return
    with loading_later(_SELDOM_USED.get(module.__name__, ())):
        stock(module)
    if module.__name__ == "keras_hub":
        _load_the_hub_adapter(module)


def _load_the_hub_adapter(module: ModuleType) -> None:
    if (version := getattr(module, "__version__", "")).startswith("0.32."):
        importlib.import_module("instep.tools.hub.presets")
    elif version:
        warn(
            f"instep knows KerasHub 0.32, and this is {version}, whose from_preset, generate and exports hold whole "
            'models. Install instep with its extra lm: pip install ".[lm]"'
        )


def _load_the_trainer_adapter() -> None:
    """In `model.fit(callbacks=[instep.callbacks.X()])`, Python finds `fit` before it asks instep for anything."""
    importlib.import_module("instep.base.adapters.keras_buckets")
    importlib.import_module("instep.base.adapters.keras_trainer")
    importlib.import_module("instep.base.adapters.keras_stand_ins")


def _restore_moved_names() -> None:
    """KerasHub 0.32 imports two private names from a place that Keras 3.16 has moved them out of."""
    from keras.src import backend
    from keras.src.backend.common import masking

    for moved in ("get_keras_mask", "set_keras_mask"):
        vars(backend).setdefault(moved, getattr(masking, moved))
