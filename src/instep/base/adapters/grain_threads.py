"""What Keras does in Grain's threads."""

from typing import Any

from instep.base.adapters.patching import wrap

import jax
from keras.src.backend.jax import distribution_lib


def keep_layers_on_this_worker() -> None:
    """There a preprocessing layer asks for the device "cpu", which Keras takes to be the first worker's."""

    def device(stock: Any, name: Any) -> Any:
        return jax.local_devices(backend=name)[0] if isinstance(name, str) and name == "cpu" else stock(name)

    wrap(distribution_lib, "_to_backend_device", device)
