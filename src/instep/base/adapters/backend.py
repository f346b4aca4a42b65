"""Make Keras use JAX, without importing either."""

import os
import sys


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
    sys.meta_path.insert(0, _BeforeKerasHub())


class _BeforeKerasHub:
    """KerasHub 0.32 imports two private names from a place that Keras 3.16 has moved them out of."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "keras_hub":
            from keras.src import backend
            from keras.src.backend.common import masking

            for moved in ("get_keras_mask", "set_keras_mask"):
                vars(backend).setdefault(moved, getattr(masking, moved))
