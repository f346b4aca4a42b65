"""The random generators from which a user's data pipeline may draw: the global ones, and objects of its own."""

import base64
import contextlib
import json
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from instep.base.adapters import generators, keras_data

import numpy as np

_NONE: Mapping[str, Any] = {}


def get_state(own: Mapping[str, Any] = _NONE) -> dict[str, Any]:
    """The state of Python's, NumPy's, Keras's and, if it is in use, PyTorch's generator, as JSON holds it."""
    version, words, gaussian = random.getstate()
    state: dict[str, Any] = {"python": [version, to_text(np.array(words, "<u4")), gaussian]}
    name, keys, *rest = np.random.get_state()
    state["numpy"] = [name, to_text(np.asarray(keys, "<u4")), *rest]
    if (seeds := keras_data.global_seeds()) is not None:
        state["keras"] = seeds
    if any(generators.derived.values()):
        state["derived"] = dict(generators.derived)
    if (torch := sys.modules.get("torch")) is not None:
        state["torch"] = [to_text(torch.get_rng_state().numpy())]
    return state | {"own": states_of(own)} if own else state


def set_state(state: dict[str, Any], own: Mapping[str, Any] = _NONE) -> None:
    """Put the generators back."""
    keras_data.set_global_seeds(state.get("keras"))  # first, since making that generator draws from Python's
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(from_text(words, "<u4").tolist()), gaussian))
    name, keys, place, has_gaussian, gaussian = state["numpy"]
    np.random.set_state((name, from_text(keys, "<u4"), place, has_gaussian, gaussian))
    generators.derived.update(state.get("derived", {}))
    if "torch" in state and (torch := sys.modules.get("torch")) is not None:
        torch.set_rng_state(torch.from_numpy(from_text(state["torch"][0], "u1")))
    set_states(own, state.get("own", {}))


def states_of(own: Mapping[str, Any]) -> dict[str, str]:
    """The state of each generator object, as text."""

    def read(generator: Any) -> Any:
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        if isinstance(generator, np.random.RandomState):
            return generator.get_state(legacy=False)
        return generator.getstate() if isinstance(generator, random.Random) else np.asarray(generator.state.value)

    return {f"{path} {_kind(own[path])}": json.dumps(read(own[path]), default=lambda a: a.tolist()) for path in own}


def set_states(own: Mapping[str, Any], states: Mapping[str, str]) -> None:
    """Put back those that are still there."""
    for key, text in states.items():
        (path, _, kind), state = key.rpartition(" "), json.loads(text)
        try:
            generator = own[path]
        except KeyError:
            continue
        if _kind(generator) != kind:
            continue
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        elif isinstance(generator, random.Random):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        else:
            generator.state.assign(np.array(state, generator.state.dtype))


def _kind(generator: Any) -> str:
    return type(getattr(generator, "bit_generator", generator)).__name__


@contextlib.contextmanager
def unchanged(own: Mapping[str, Any] = _NONE) -> Iterator[None]:
    """A block whose draws do not count."""
    state = get_state(own)
    try:
        yield
    finally:
        set_state(state, own)


def to_text(array: np.ndarray) -> str:
    """The array's bytes."""
    return base64.b64encode(array.tobytes()).decode()


def from_text(text: str, dtype: Any) -> np.ndarray:
    """The flat array that `to_text` got."""
    return np.frombuffer(base64.b64decode(text), dtype).copy()
