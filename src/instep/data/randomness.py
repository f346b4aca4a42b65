"""The global random generators, from which a user's data pipeline may draw."""

import base64
import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

from instep.adapters import keras_data

import numpy as np


def get_state() -> dict[str, Any]:
    """The state of Python's, NumPy's, Keras's and, if it is in use, PyTorch's generator, as JSON holds it."""
    version, words, gaussian = random.getstate()
    state = {"python": [version, to_text(np.array(words, "<u4")), gaussian]}
    name, keys, *rest = np.random.get_state()
    state["numpy"] = [name, to_text(np.asarray(keys, "<u4")), *rest]
    if (seeds := keras_data.global_seeds()) is not None:
        state["keras"] = seeds
    if (torch := sys.modules.get("torch")) is not None:
        state["torch"] = [to_text(torch.get_rng_state().numpy())]
    return state


def set_state(state: dict[str, Any]) -> None:
    """Put the generators back."""
    keras_data.set_global_seeds(state.get("keras"))  # first, since making that generator draws from Python's
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(from_text(words, "<u4").tolist()), gaussian))
    name, keys, place, has_gaussian, gaussian = state["numpy"]
    np.random.set_state((name, from_text(keys, "<u4"), place, has_gaussian, gaussian))
    if "torch" in state and (torch := sys.modules.get("torch")) is not None:
        torch.set_rng_state(torch.from_numpy(from_text(state["torch"][0], "u1")))


@contextlib.contextmanager
def unchanged() -> Iterator[None]:
    """A block whose draws do not count."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)


def to_text(array: np.ndarray) -> str:
    """The array's bytes."""
    return base64.b64encode(array.tobytes()).decode()


def from_text(text: str, dtype: Any) -> np.ndarray:
    """The flat array that `to_text` got."""
    return np.frombuffer(base64.b64decode(text), dtype).copy()
