"""The trace of a call of a Keras object on shapes alone, and the plan that follows from it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.adapters.jaxprs import define_primitive
from instep.engine.keras_calls.arguments import Nest
from instep.engine.keras_calls.dependence import (
    ROW_COUNT,
    AnyKind,
    concrete,
    symbolic,
)
from instep.engine.replicas.merging import rule_of
from instep.state.scopes import StateScope
from instep.state.variables.settings import Rule

import jax
import keras
import numpy as np

Shape = tuple[Any, ...]
UNUSUAL_COUNTS = (211, 223)  # of rows, so that a dimension that one divides runs over them
# A note in the trace. A variable's value is one too, so that it is no constant.
_note = define_primitive("instep_note", lambda *_, number, shape, dtype: (shape, dtype))


@dataclass
class Whole:
    """A call that needs the rows of all replicas, with the shapes of its arrays and results if it could be traced."""

    inputs: list[Shape] | None = None
    outputs: list[Shape] | None = None
    kinds: list[AnyKind] = field(default_factory=list)  # of its arrays: a metric may be given a replica's mean


@dataclass
class Plan:
    """How to run one call."""

    is_the_users: bool = False  # Its code speaks of the replicas, so it is the user's own code for one replica.
    whole: Whole | None = None
    kinds: list[AnyKind] = field(default_factory=list)  # of its results, going by the operations that end in them
    has_trace: bool = True  # of all its code
    # Otherwise each replica runs it on its own rows, and:
    whole_parts: dict[tuple[int, int], Whole] = field(default_factory=dict)  # by the inner object and its turn
    draws: list[Shape] = field(default_factory=list)  # of random numbers, in order
    added_sums: list[bool] = field(default_factory=list)  # for each added loss, whether it is a sum over rows
    has_statistics: bool = False  # of the whole batch
    reduces_rows: bool = False  # as a Keras loss does with its values
    results: tuple[Nest, list[jax.ShapeDtypeStruct]] | None = None

    @property
    def needs_others(self) -> bool:
        """Whether the replicas have to meet in it."""
        return bool(self.whole or self.whole_parts or any(self.added_sums) or self.has_statistics)


class Unbuilt(BaseException):
    """A layer must not be built for a symbolic shape. It passes through the user's handlers."""


class OfReplicas(BaseException):
    """The code speaks of the replicas."""


@dataclass(eq=False)
class Call:
    owner: Any
    turn: int
    parent: Call | None
    inputs: list[Shape]
    outputs: list[Shape] = field(default_factory=list)
    kinds: list[AnyKind] = field(default_factory=list)  # of its inputs
    is_whole: bool = False
    first: int = 0  # of its equations

    def is_within_whole(self) -> bool:
        return self.is_whole or (self.parent is not None and self.parent.is_within_whole())


class CallTrace(StateScope):
    """The trace of one call, with notes of the inner calls, the variables and the added losses. It changes nothing."""

    def __init__(self, count: Any, rows: int, builds: bool) -> None:
        """It has `count` rows, which is the symbol or stands for it. The batch itself has `rows`."""
        super().__init__()
        self.count = count
        self.layers = {}
        self.plan, self._rows, self._builds, self.has_built = Plan(), rows, builds, False
        self.events: list[tuple[str, Call, Any]] = []
        self.notes: list[Any] = []
        self.draws: list[tuple[Call, Shape]] = []
        self.with_statistics: list[Call] = []
        self._turns: collections.Counter[int] = collections.Counter()
        self.owners: list[Any] = []  # whose calls are under way, from the outermost on
        self._open: list[Call] = []
        self._starts: dict[int, Any] = {}

    def shape(self, shape: Sequence[Any]) -> Shape:
        """A shape of this trace, with the symbol for the number of rows."""
        return symbolic(shape, self.count)

    def call(self, owner: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a Keras object, and note what it takes and gives."""
        turn, self._turns[id(owner)] = self._turns[id(owner)], self._turns[id(owner)] + 1
        self.owners.append(owner)
        try:
            if jax_tracing.current_trace() is not self.trace:  # In a loop, say, it is part of its caller.
                return function(*args, **kwargs)
            return self._noted_call(owner, turn, function, args, kwargs)
        finally:
            self.owners.pop()

    def _noted_call(self, owner: Any, turn: int, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        arrays = Nest((args, kwargs)).arrays
        call = Call(owner, turn, self._open[-1] if self._open else None, [self.shape(array.shape) for array in arrays])
        self._open.append(call)
        try:
            self.note("enter", arrays)
            turns = self._turns.copy()
            try:
                result = function(*args, **kwargs)
            except Exception:
                if call.parent is None:
                    raise
                self._turns, call.is_whole, self.plan.has_trace = turns, True, False
                result = self._stand_in(function, Nest((args, kwargs)))
            arrays = Nest(result).arrays
            call.outputs = [self.shape(array.shape) for array in arrays]
            self.note("leave", arrays)
        finally:
            self._open.pop()
        return result

    def _stand_in(self, function: Callable[..., Any], nest: Nest) -> Any:
        """The result of an inner call that needs to know its number of rows, as a stateful RNN or a shuffle does."""
        shapes = [self.shape(array.shape) for array in nest.arrays]
        try:
            structure, signatures = _signatures_of(function, nest, shapes, UNUSUAL_COUNTS[0])
            shapes = [symbolic(signature.shape, UNUSUAL_COUNTS[0]) for signature in signatures]
        except Exception:
            structure, signatures = _signatures_of(function, nest, shapes, self._rows)
            shapes = [(*symbolic(o.shape[:1], self._rows), *o.shape[1:]) for o in signatures]
        shapes = [shape if self.count is ROW_COUNT else concrete(shape, self.count) for shape in shapes]
        pairs = zip(shapes, signatures, strict=True)
        return structure.with_arrays([self.note("result", [], like=jax.ShapeDtypeStruct(s, o.dtype)) for s, o in pairs])

    def note(self, what: str, arrays: Sequence[Any], subject: Any = None, like: Any = None) -> Any:
        """Record an event at this point of the trace."""
        shape, dtype = ((), np.dtype("int32")) if like is None else (tuple(like.shape), like.dtype)
        with jax_tracing.use_trace(self.trace):
            self.notes.append(
                _note(*map(jax_tracing.primal, arrays), number=len(self.events), shape=shape, dtype=dtype)
            )
        self.events.append((what, self._open[-1], subject))
        return self.notes[-1]

    def draw(self, shape: Shape) -> None:
        """Record a draw of random numbers."""
        self.draws.append((self._open[-1], shape))

    def add_loss(self, loss: Any) -> Any:
        """Record a loss that a layer adds."""
        self.note("loss", [loss])
        return loss

    def take_statistics(self) -> None:
        """Record that a layer takes the moments of the whole batch."""
        self.with_statistics.append(self._open[-1])

    def speak_of_replicas(self) -> None:
        """End the trace, since the code asks for something of the replicas."""
        raise OfReplicas

    def build(self) -> None:
        """Called before a layer is built."""
        if not self._builds:
            raise Unbuilt
        self.has_built = True

    def read_below(self, variable: keras.Variable) -> Any:
        if rule_of(variable) is Rule.ROWS:
            self.speak_of_replicas()
        if id(variable) not in self._starts:
            self._starts[id(variable)] = self.note("read", [], variable, keras_state.signature_of(variable))
        return self._starts[id(variable)]

    def keep(self, variable: keras.Variable, value: Any) -> None:
        if getattr(variable, "_instep_rule", None) is Rule.SAME and variable.aggregation != "none":
            self.speak_of_replicas()
        self.note("write", [value], variable)
        super().keep(variable, value)

    @property
    def root(self) -> StateScope:
        return self


def _signatures_of(function: Callable[..., Any], nest: Nest, shapes: list[Shape], rows: int) -> tuple[Nest, list[Any]]:
    """What a call returns for so many rows."""
    structures = []

    def traced(*arrays: Any) -> list[Any]:
        args, kwargs = nest.with_arrays(arrays)
        with keras_state.use_scope(StateScope()):
            result = Nest(function(*args, **kwargs))
        structures.append(result.without_arrays())
        return result.arrays

    signatures = jax.eval_shape(
        traced, *(jax.ShapeDtypeStruct(concrete(s, rows), a.dtype) for s, a in zip(shapes, nest.arrays, strict=True))
    )
    return structures[0], signatures
