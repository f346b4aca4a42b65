"""`instep.function`."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base import observer
from instep.base.adapters import jax_tracing, keras_state
from instep.base.adapters.keras_names import stem_of
from instep.base.checks import whole_number
from instep.base.closures.bindings import Bindings, is_data
from instep.base.errors import ITERATION, InputError, OutOfRangeError
from instep.base.frames import warn
from instep.cluster import progress
from instep.engine import signatures, step
from instep.engine.signatures import Signature
from instep.engine.step import Step
from instep.engine.taps import Tapping, has_taps
from instep.engine.updates import refuse_ties
from instep.state import context

import jax
import keras

_TRACES_BEFORE_A_WARNING = 16
_CHANGES_BEFORE_A_WARNING = 3  # in calls that follow one another
_BYTES_BEFORE_A_WARNING = 2**24  # to compare at each call
_PROGRAMS_KEPT = 8  # for one kind of arguments, so that a flag may go back and forth


def function(fn: Callable[..., Any] | None = None, steps: int | None = None) -> Any:
    """Compile `fn`, which may use variables, Keras objects and `strategy.run`. It also works as a decorator.

    `fn` gets a batch of a distributed dataset as ordinary arrays, with the rows of all replicas, and so is code for one
    device. Only `strategy.run` takes the batch apart. Arguments and results may be any pytrees.

    `fn` is traced once for each combination of array shapes, other argument values and frozen variables, and again
    when a global, a closure, an attribute or an item that it reads has another value.

    Args:
        fn: The function.
        steps: Run `fn` this many times in each call, in one program, and return its last result. In place of each
            argument that is an iterator, `fn` gets the next element. If the iterator ends, the call runs the steps that
            are left; with none left it raises StopIteration.
    """
    steps = None if steps is None else whole_number("steps", steps, 1)
    if fn is None:
        return functools.partial(function, steps=steps)
    if not callable(fn):
        raise InputError(f"instep.function got {fn!r}. Give the function itself, without calling it.")
    return Function(fn, steps)


@dataclass(frozen=True)
class _Compiled:
    step: Step
    variables: Sequence[keras.Variable]
    trainable: list[bool]  # as those were in the trace
    bindings: Bindings

    def is_current(self) -> bool:
        is_alike = self.trainable == [variable.trainable for variable in self.variables]
        return is_alike and self.step.is_current and not self.bindings.changes()


class _Methods:
    """One object's compiled methods, by those of its classes. A copy of the object begins without any."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance
        self.bound: dict[Function, Function] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, (None,)


class Function:
    """A compiled function. `python_function` is the original, for running it eagerly."""

    def __init__(self, fn: Callable[..., Any], steps: int | None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.python_function, self._steps = fn, steps
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._compiled: dict[Any, list[_Compiled]] = {}
        self._created: set[Any] = set()
        self._traces = self._changes_in_a_row = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        """As a method, each object has its own traces, which go when it does."""
        if instance is None:
            return self
        methods: _Methods | None = vars(instance).get("_instep_methods")
        if methods is None or methods.instance is not instance:  # A shallow copy has the original's.
            methods = vars(instance)["_instep_methods"] = _Methods(instance)
        if self not in methods.bound:
            methods.bound[self] = Function(self.python_function.__get__(instance), self._steps)
        return methods.bound[self]

    @property
    def trace_count(self) -> int:
        """How many times the function has been traced."""
        return self._traces

    def definition(self) -> dict[str, Any]:
        """The arguments that make another like it."""
        return {"fn": self.python_function, "steps": self._steps}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Inside a replica, a gradient or another function, it is part of that.
        is_part = keras_state.current_scope() is not None or jax_tracing.current_trace() is not jax_tracing.EAGER
        if step.executor_elsewhere is not None and self._steps is None:
            if is_part:
                return self.python_function(*args, **kwargs)
            return self._tapping(*args, **kwargs) if has_taps((args, kwargs)) else self._run_calls([(args, kwargs)])
        calls = self._calls(args, kwargs)
        if is_part:
            return [self.python_function(*args, **kwargs) for args, kwargs in calls][-1]
        return self._run_calls(calls)

    @functools.cached_property
    def _tapping(self) -> Tapping:
        return Tapping(self.python_function, function)

    def _run_calls(self, calls: list[Any]) -> Any:
        return observer.current.function(self._name, self._run_by_signature, calls)

    def _run_by_signature(self, calls: list[Any]) -> Any:
        split = [signatures.split_arguments(call) for call in calls]
        is_one_program = all(signature == split[0][0] for signature, _ in split[1:])
        for done, (call, (signature, values)) in enumerate(
            zip(calls, split[:1] if is_one_program else split, strict=False)
        ):
            own = self._for(signature, values, call)
            if not own.has_its_options:
                return self._run_by_signature(calls[done:])
            if calls[1:] and any(values[n] is split[-1][1][n] for n in own.trained):
                raise InputError(
                    f"{self._name} returns new values of its arguments, and with steps= each step would start from the "
                    "same ones, so that all but the last would be lost. Leave steps out, or keep the state in "
                    "variables."
                )
            steps = [values for _, values in split] if is_one_program else [values]
            progress.count_steps(len(steps))
            result = observer.current.execution(own, steps)
        return result

    def export(self, platform: str, *args: Any, **kwargs: Any) -> jax.export.Exported:
        """One step for these arguments, lowered for "cpu", "cuda" or "tpu". That needs no such device."""
        signature, values = signatures.split_arguments((args, kwargs))
        if not (own := self._for(signature, values, (args, kwargs))).has_its_options:
            return self.export(platform, *args, **kwargs)
        jitted = own.executor.portable().jitted
        return jax.export.export(jitted, platforms=[platform])(*own.executor.state(), own.place(values))

    def _calls(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments of each step."""
        iterators = [value for value in (*args, *kwargs.values()) if isinstance(value, Iterator)]
        if not iterators:
            return [(args, kwargs)] * (self._steps or 1)
        steps = self._steps or getattr(iterators[0], "steps_per_run", None)
        if steps is None:
            raise RuntimeError(f"{self._name} got an iterator. {ITERATION}")
        calls = []
        with contextlib.suppress(StopIteration):
            for _ in range(steps):
                own_args = tuple([next(value) if isinstance(value, Iterator) else value for value in args])
                calls.append((own_args, {k: next(v) if isinstance(v, Iterator) else v for k, v in kwargs.items()}))
        if not calls:
            raise OutOfRangeError(f"The iterator that {self._name} got has ended. Make a new one for the next pass.")
        return calls

    def _for(self, signature: Signature, values: list[Any], arguments: Any) -> Step:
        place = context.here()
        key = (signature, place.group, place.variable_prefix, jax_tracing.settings_key())
        kept = self._compiled.get(key, [])
        for index, compiled in enumerate(kept):
            if compiled.is_current():
                kept.insert(0, kept.pop(index))
                self._changes_in_a_row = 0
                return compiled.step
        changed = [binding.name for own in kept[:1] for binding, old in own.bindings.changes() if is_data(old)]
        self._forget_replaced_objects()
        before = self._bindings(signature)
        compiled = self._compile(signature, values, arguments)
        # What the function changes itself, such as a count of its traces, is no reason to trace it again.
        own_changes = before.changes()
        for other in itertools.chain(*self._compiled.values()):
            other.bindings.accept(own_changes)
        for own in {key, (compiled.step.settled, *key[1:])}:
            self._compiled[own] = [compiled, *self._compiled.get(own, [])][:_PROGRAMS_KEPT]
        self._count_trace(changed, compiled.bindings)
        return compiled.step

    def _bindings(self, signature: Signature) -> Bindings:
        return Bindings(self.python_function, *(fixed.value for fixed in signature.fixed))

    def _forget_replaced_objects(self) -> None:
        """Let go of the programs for a model that has been replaced, and so of the model."""
        for kept in self._compiled.values():
            live = [own for own in kept if all(is_data(value) for _, value in own.bindings.changes())]
            if len(live) < len(kept):
                kept[:], self._created = live, set()

    def _count_trace(self, changed: list[str], bindings: Bindings) -> None:
        self._traces += 1
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        if self._changes_in_a_row == _CHANGES_BEFORE_A_WARNING:
            warn(
                f"{self._name} is compiled again at every call, because {changed[0]} changes between the calls. Pass "
                "it as an argument, as an array such as np.float32(value), or keep it in an instep.Variable."
            )
        elif self._traces == _TRACES_BEFORE_A_WARNING:
            warn(
                f"{self._name} has been compiled {self._traces} times. Each new shape and each new Python value costs "
                f"a compilation, as does each new value of {changed[0] if changed else 'a name that it reads'}: pass a "
                "changing number as an array, and pad batches to a few lengths."
            )
        elif self._traces == 1 and bindings.compared_bytes > _BYTES_BEFORE_A_WARNING:
            warn(
                f"{self._name} reads large NumPy arrays or long lists from its surroundings, so each call first checks "
                "that they have not changed. A JAX array needs no such check: convert them with jnp.asarray."
            )

    def _compile(self, signature: Signature, values: list[Any], arguments: Any) -> _Compiled:
        own = Step(self.python_function, self._name, signature)
        with own.shared_errors():
            refuse_ties(arguments, self._name)
            own.trace()
            bindings = self._bindings(signature)
            self._refuse_dropped_effects(own, bindings)
            own.compile(values)
        return _Compiled(own, own.variables, [variable.trainable for variable in own.variables], bindings)

    def _refuse_dropped_effects(self, own: Step, bindings: Bindings) -> None:
        signature, recording, recorder = own.signature, own.recording, own.recording.recorder
        assert recorder is not None
        traces = [recorder.trace, recorder.outer_trace]
        if escape := bindings.holder_of(lambda value: jax_tracing.is_from(value, traces)):
            raise RuntimeError(
                f"{self._name} stores an array in {escape}. Python code runs only while the function is traced, so "
                "later calls would not do that. Return the array, or assign it to an instep.Variable or a Keras metric."
            )
        names = tuple(stem_of(variable.path) for variable in recording.created)
        key = (signature.structure, signature.fixed, context.here().group, context.here().variable_prefix, names)
        if names and key in self._created:
            raise RuntimeError(
                f"{self._name} creates {recording.created[0].path} anew for each trace, and would forget what the "
                "earlier one has learned. Create the layer or variable once, outside the function."
            )
        self._created.add(key)
