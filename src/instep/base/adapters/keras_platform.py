"""Have Keras and KerasHub choose their attention as they would on a platform that this machine lacks."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

HUB_CHECKS = {"running_on_gpu": "gpu", "running_on_tpu": "tpu"}  # which each of KerasHub's models imports by name
KERAS_CHECK = "keras.src.backend.jax.ops.nn._can_use_flash_attention"


@contextlib.contextmanager
def attention_on(platform: str, attend: Callable[..., Any]) -> Iterator[None]:
    """A block in which `attend(stock, ...)` gets every call for which Keras would consider a fused kernel."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch(KERAS_CHECK, return_value=False))
        replacement = functools.partial(attend, jax.nn.dot_product_attention)
        stack.enter_context(mock.patch.object(jax.nn, "dot_product_attention", replacement))
        for module in [own for name, own in list(sys.modules.items()) if name.startswith("keras_hub.src.models.")]:
            for check in HUB_CHECKS.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, check, return_value=HUB_CHECKS[check] == platform))
        yield
