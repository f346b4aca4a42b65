"""What it takes to copy live Keras objects to another process, as they are and without their weights."""

import collections
from typing import Any

import keras
from keras.src.ops.node import Node
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import tracking
from keras.src.utils.backend_utils import DynamicBackend

# These refer to each other in long chains, and by their `id`. Their own pickles would be saved models.
LINKED: tuple[type, ...] = (keras.Variable, KerasSaveable, keras.Operation, keras.KerasTensor, Node)
_TRACKED: dict[type, Any] = {
    tracking.TrackedList: list,
    tracking.TrackedDict: dict,
    tracking.TrackedOrderedDict: collections.OrderedDict,
    tracking.TrackedSet: set,
}
_OF_ONE_PROCESS = (
    *(f"{kind}_function" for kind in ("train", "test", "predict")),
    *("history", "_eval_epoch_iterator", "_jax_state", "_initializer", "_value"),
)


def state_of(linked: Any) -> dict[str, Any]:
    """The attributes that the copy needs."""
    is_model_or_variable = isinstance(linked, keras.Model | keras.Variable)
    return {
        name: None if is_model_or_variable and name in _OF_ONE_PROCESS else value
        for name, value in vars(linked).items()
        if not name.startswith("_instep")
    }


def settings_of(owner: Any) -> dict[str, Any]:
    """Something that changes when a public attribute is replaced, but not when the object is only used."""
    own = {name: value for name, value in vars(owner).items() if not name.startswith(("_", "stop_"))}
    own |= {"_learning_rate": vars(owner).get("_learning_rate"), "_layers": len(vars(owner).get("_layers", ()))}
    return {
        name: value if isinstance(value, int | float | str) else id(value)
        for name, value in own.items()
        if name not in _OF_ONE_PROCESS
    }


def reduce(value: Any) -> Any:
    """A pickler's recipe for the helpers of Keras's that have none. A container must not track its items again."""
    if isinstance(value, DynamicBackend):
        return DynamicBackend, (value.name,)
    base = _TRACKED.get(type(value))
    return NotImplemented if base is None else (_empty, (type(value),), (vars(value), base(value)), None, None, _fill)


def _empty(kind: type) -> Any:
    return _TRACKED[kind].__new__(kind)


def _fill(container: Any, state: Any) -> None:
    vars(container).update(state[0])
    base = _TRACKED[type(container)]
    if isinstance(container, dict):
        for key, value in state[1].items():
            base.__setitem__(container, key, value)
    else:
        base.__init__(container, state[1])
