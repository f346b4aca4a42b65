"""The state of a plain JAX program, as variables: the arrays that a step takes, and of which it returns new values."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from instep.engine.graph import sources_of
from instep.engine.replicas.backend import is_array
from instep.engine.signatures import Signature
from instep.engine.step import Step
from instep.tools.verification.side import Observation, Side, Values
from instep.tools.verification.variables import Key

import jax
import numpy as np
from jax.tree_util import keystr

_Path = tuple[Any, ...]


class _State(NamedTuple):
    """A step's, by the paths of the arguments."""

    results: dict[str, str]  # the path of each one's new value
    weights: dict[str, list[str]]  # each with its optimizer's state, of which the first stands for its gradient
    is_half_precision: bool = False


class Pytrees:
    """The run on several replicas says what is state, since on one device a batch is an argument like any other."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._found: weakref.WeakKeyDictionary[Step, _State] = weakref.WeakKeyDictionary()
        self._states: dict[str, _State] = {}  # the latest at each line
        self._held: dict[Key, tuple[Any, Any]] = {}  # the array that the program has, and the one to use in its place

    def before(self, step: Observation, compiled: Step, arrays: Sequence[Any]) -> Values:
        """The state among the arguments, be it this step's or another's."""
        variables = self._side.variables
        if compiled not in self._found:
            self._found[compiled] = _state_of(compiled) if compiled.updates else _State({}, {})
        state = self._side.of_the_replicas(("state", step.key), self._found[compiled]) or _State({}, {})
        self._states[step.place] = state
        variables.plain_weights.update(Key(name, step.place) for name in state.weights)
        variables.derived.update(Key(name, step.place) for names in state.weights.values() for name in names)
        if state.is_half_precision:
            self._side.allow_half_precision()
        for path, array in zip(_paths_of(compiled.signature), arrays, strict=True) if state.results else ():
            if (name := _name(path)) in state.results:
                self._held[Key(name, step.place)] = array, self.stand_ins([array])[0]
        given = set(map(id, arrays))
        return {key: np.array(used) for key, (own, used) in self._held.items() if id(own) in given}

    def assign(self, values: Values) -> None:
        """Have later steps use these in place of the program's arrays."""
        self._held |= {key: (self._held[key][0], jax.numpy.array(values[key])) for key in values.keys() & self._held}

    def stand_ins(self, arrays: Sequence[Any]) -> list[Any]:
        """What to use for each."""
        others = {id(own): used for own, used in self._held.values() if own is not used}
        return [others.get(id(array), array) for array in arrays]

    def follow(self, step: Observation, result: Any) -> dict[Key, Any]:
        """Hold the new values among a step's results, and return them."""
        if not (pairs := self._states.get(step.place, _State({}, {})).results.items()):
            return {}
        arrays = {keystr(path): array for path, array in jax.tree.leaves_with_path(result)}
        new = {Key(name, step.place): arrays[path] for name, path in pairs if is_array(arrays.get(path))}
        self._held |= {key: (array, array) for key, array in new.items()}
        return new

    def gradients(self, step: Observation, values: Values) -> Values:
        """`jax.grad` cannot be observed, but an optimizer's first moment follows from the gradient alone."""
        firsts = {name: Key(own[0], step.place) for name, own in self._states[step.place].weights.items() if own}
        return {Key(name, step.place): values[key] for name, key in firsts.items() if key in values}


def _state_of(step: Step) -> _State:
    graph, arguments, results = step.partitioner.graph, _paths_of(step.signature), _paths_of(step.results)
    updates = {**_beside(step.updates, arguments, results), **step.updates}
    news = {
        old: new
        for new, old in updates.items()
        if (own := graph.arguments[old]).shape == graph.results[new].shape
        and not (step.results.stacked[new] or jax.numpy.issubdtype(own.dtype, jax.dtypes.prng_key))
    }
    meets_rows = sources_of(graph.operations, step.partitioner.needs_replicas)
    floats = [old for old in sorted(news) if jax.numpy.issubdtype(graph.arguments[old].dtype, jax.numpy.inexact)]
    weights = [old for old in floats if graph.arguments[old] in meets_rows]

    def optimizer_state(weight: int) -> list[str]:
        new = graph.results[news[weight]]
        sources = sources_of(graph.operations, lambda operation: new in operation.outputs) - meets_rows
        found = [old for old in floats if graph.arguments[old] in sources and graph.arguments[old].shape == new.shape]
        found.sort(key=lambda old: -_common_end(arguments[old], arguments[weight]))
        return [_name(arguments[old]) for old in found]

    if not weights:
        return _State({}, {})
    return _State(
        {_name(arguments[old]): keystr(results[new]) for old, new in news.items()},
        {_name(arguments[weight]): optimizer_state(weight) for weight in weights},
        any(str(slot.dtype) in ("bfloat16", "float16") for own in graph.operations for slot in own.outputs),
    )


def _beside(updates: Mapping[int, int], arguments: Sequence[_Path], results: Sequence[_Path]) -> dict[int, int]:
    """The other arrays of the pytrees that hold state, such as a count of steps. Two keys lead to an argument."""
    ends = {(old, new): _common_end(arguments[old][2:], results[new]) for new, old in updates.items()}
    roots = {results[new][:-end]: arguments[old][:-end] for (old, new), end in ends.items() if end}
    positions = {path: position for position, path in enumerate(arguments)}
    return {
        new: positions[old]
        for new, path in enumerate(results)
        for root, own in roots.items()
        if path[: len(root)] == root and (old := own + path[len(root) :]) in positions
    }


def _common_end(first: _Path, second: _Path) -> int:
    words = ([keystr((key,), simple=True) for key in reversed(path)] for path in (first, second))
    return sum(itertools.takewhile(bool, map(str.__eq__, *words)))


def _paths_of(signature: Signature) -> list[_Path]:
    """Those of its arrays, with the names that `Signature.paths` leaves out."""
    fixed, tree = set(map(id, signature.fixed)), signature.structure.unflatten(range(len(signature.kinds)))
    leaves = (
        (path, own)
        for path, leaf in jax.tree.leaves_with_path(tree)
        for own in jax.tree.leaves(getattr(leaf, "values", leaf))
    )
    return [path for path, position in leaves if id(signature.kinds[position]) not in fixed]


def _name(path: _Path) -> str:
    return ("args", "kwargs")[path[0].idx] + keystr(path[1:])
