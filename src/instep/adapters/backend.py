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
