"""The events through which a tool, such as `instep verify`, watches a program and steers it.

The library calls `observer.current` at each event. The methods here leave everything as it is, and a tool installs a
subclass. Whatever belongs to a higher floor, such as a replica group, is `Any`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from instep.base.storage import AnyPath

T = TypeVar("T")
StepName = Literal["run", "reduce", "gather", "local_results", "train", "test", "predict"]


class Observer:
    """An event that gets `run` must call it. One that returns a value decides what the library goes on with."""

    def step(self, name: StepName, group: Any, run: Callable[..., T], *arguments: Any) -> T:
        """A strategy's method of that name, or a step of that kind in one of Keras's loops."""
        return run(*arguments)

    def function(self, name: str, run: Callable[[list[Any]], T], calls: list[Any]) -> T:
        """An `instep.function` is called, with `(args, kwargs)` for each of its steps."""
        return run(calls)

    def execution(self, step: Callable[[list[list[Any]]], T], arrays: list[list[Any]]) -> T:
        """Within `function`, the engine's `Step` is compiled, and runs once for each list of arrays."""
        return step(arrays)

    def keras_loop(self, method: str, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """A block for a model's `fit`, `evaluate` or the like, which reads `arguments` inside it."""
        return contextlib.nullcontext()

    def keras_pass(self, source: Any, group: Any, batches: Iterator[T]) -> Iterator[T]:
        """One of Keras's loops begins a pass over global batches. A single batch has no `source`."""
        return batches

    def distributed_pass(self, dataset: Any, steps: Iterator[T]) -> Iterator[T]:
        """A distributed dataset begins a pass."""
        return steps

    def gradient(self, function: Callable[..., T], variables: Any, has_aux: bool, reduce: bool) -> Callable[..., T]:
        """`value_and_grad` has made a function."""
        return function

    def update(self, optimizer: Any, gradients: Sequence[Any], variables: Any, run: Callable[[], T]) -> T:
        """A Keras optimizer applies gradients."""
        return run()

    def average(self, divisor: Any) -> None:
        """Losses are averaged. `divisor` is the program's own, or None for the rows of all replicas."""

    def added_loss(self, loss: Any) -> None:
        """A layer calls `add_loss`."""

    def seed(self, common: T, own: T) -> T:
        """A replica takes a seed from a Keras generator, and gets one of its own in place of the common one."""
        return own

    def replica_id(self, value: Any) -> None:
        """The program reads a replica's id."""

    def created(self, thing: Any, owner: Any = None, settings: dict[str, Any] | None = None) -> None:
        """There is a new replica group, layer, variable or optimizer, or parameter servers are about to start.

        A variable comes again with its `owner`, if it has one. An optimizer comes with its `settings`.
        """

    def parallelism(self, options: T) -> T:
        """A strategy is made with these options."""
        return options

    def checkpoint_folder(self, path: AnyPath) -> AnyPath:
        """A folder of checkpoints is opened."""
        return path


current = Observer()


def install(observer: Observer) -> None:
    """Have `observer` hear of all later events, in every thread."""
    global current
    current = observer
