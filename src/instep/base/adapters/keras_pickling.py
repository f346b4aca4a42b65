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
# An optimizer's sets of the ids of variables, and its dicts by them.
_BY_ID = (
    *("_trainable_variables_indices", "_var_to_optimizer_idx"),
    *("_weight_decay_by_var_key", "_exclude_from_weight_decay"),
)


class Id(int):
    """The `id` of a linked object. In another process it must become that of the object's copy."""


class _NodeKey:
    """What a graph calls one of its nodes. It begins with the id of an operation."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        address, dash, rest = self._key.partition("_")
        return f"{{}}{dash}{rest}".format, (Id(address),)


def state_of(linked: Any) -> dict[str, Any]:
    """The attributes that the copy needs, with an `Id` wherever Keras keeps one."""
    state = {name: value for name, value in vars(linked).items() if not name.startswith("_instep")}
    if isinstance(linked, keras.Model | keras.Variable):
        state |= {name: None for name in _OF_ONE_PROCESS if name in state}
    if isinstance(linked, keras.Optimizer):
        state |= {name: _with_ids(state[name]) for name in _BY_ID if name in state}
    if isinstance(linked, keras.Function):
        state["_nodes"] = set(map(_NodeKey, state["_nodes"]))
    return state


def _with_ids(ids: Any) -> Any:
    return {Id(key): value for key, value in ids.items()} if isinstance(ids, dict) else set(map(Id, ids))


def settings_of(owner: Any) -> dict[str, Any]:
    """Its public attributes, and whatever else is replaced when it is changed but not when it is only used."""
    own = {name: value for name, value in vars(owner).items() if not name.startswith(("_", "stop_"))}
    own |= {"_learning_rate": vars(owner).get("_learning_rate"), "_layers": len(vars(owner).get("_layers", ()))}
    return {name: value for name, value in own.items() if name not in _OF_ONE_PROCESS}


def reduce(value: Any) -> Any:
    """A pickler's recipe for the helpers of Keras's that have none. A container must not track its items again."""
    if isinstance(value, DynamicBackend):
        return DynamicBackend, (value.name,)
    if isinstance(value, tracking.Tracker):
        stored = {name: _with_ids(ids) for name, ids in value.stored_ids.items()}
        return object.__new__, (tracking.Tracker,), vars(value) | {"stored_ids": stored}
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
