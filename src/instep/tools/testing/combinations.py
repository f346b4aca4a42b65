"""Make one test for each combination of arguments."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import instep
from instep.base.errors import InputError
from instep.tools.testing.strategies import NamedStrategy
from instep.tools.testing.workers import WorkerFailure, run_workers

Combination = dict[str, Any]


@dataclass(frozen=True)
class Mode:
    """`mode(step)` is `step` itself, or `instep.function(step)`."""

    name: str

    def __call__(self, fn: Callable[..., Any]) -> Any:
        return instep.function(fn) if self.name == "compiled" else fn

    def __repr__(self) -> str:
        return self.name


eager, compiled = Mode("eager"), Mode("compiled")
modes = [eager, compiled]


def combine(**options: Any) -> list[Combination]:
    """Every way to choose one value for each option. A list holds the choices, and anything else is the only one."""
    choices = [value if isinstance(value, list) else [value] for value in options.values()]
    return [dict(zip(options, chosen, strict=True)) for chosen in itertools.product(*choices)]


def times(*combinations: Sequence[Combination]) -> list[Combination]:
    """Every way to join one combination from each list."""
    joined = []
    for chosen in itertools.product(*combinations):
        joined.append({name: value for combination in chosen for name, value in combination.items()})
        if len(joined[-1]) != sum(map(len, chosen)):
            raise InputError(f"times got the same option twice, in {chosen}. Give each option in one list only.")
    return joined


def generate(combinations: Sequence[Combination]) -> Callable[[Callable[..., None]], Any]:
    """A decorator that makes a pytest test for each combination, and passes its values by name.

    A `NamedStrategy` arrives as the strategy itself. If that needs several workers, or more logical CPUs than this
    process has, the test's body runs in worker processes; its fixtures must then be picklable.
    """
    import pytest

    names = list(combinations[0]) if combinations else []
    if not names or any(combination.keys() != set(names) for combination in combinations):
        raise InputError("generate needs at least one combination, and the same options in each. Use combine(...).")

    def decorate(test: Callable[..., None]) -> Any:
        if missing := [name for name in names if name not in inspect.signature(test).parameters]:
            raise InputError(f"{test.__name__} has no parameter {missing[0]}. Add it, or leave it out of combine.")

        @functools.wraps(test)
        def generated(*args: Any, **kwargs: Any) -> None:
            _run(test, args, kwargs)

        cases = [pytest.param(*(c[name] for name in names), id="-".join(map(_label, c.items()))) for c in combinations]
        return pytest.mark.parametrize(names, cases)(generated)

    return decorate


def needs_of(arguments: dict[str, Any]) -> list[NamedStrategy]:
    """The named strategies among a test's arguments."""
    return [value for value in arguments.values() if isinstance(value, NamedStrategy)]


def _run(test: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    from instep.cluster.devices import count_devices

    import pytest

    named = needs_of(kwargs)
    for strategy in named:
        if strategy.gpus > count_devices("gpu"):
            pytest.skip(f"{strategy} needs {strategy.gpus} GPU(s), and there are {count_devices('gpu')}")
        if strategy.tpu and not count_devices("tpu"):
            pytest.skip(f"{strategy} needs a TPU, and there is none")
    workers, cpus = max((s.workers for s in named), default=1), max((s.cpus for s in named), default=1)
    if workers == 1 and (cpus == 1 or cpus <= count_devices("cpu")):
        _with_strategies(test, args, kwargs)
        return
    results = run_workers(_with_strategies, workers, args=(test, args, kwargs), cpus=cpus)
    failures = sorted((r for r in results if isinstance(r, WorkerFailure)), key=lambda r: r.error_type == "PeerError")
    if failures and failures[0].error_type == "Skipped":
        pytest.skip(failures[0].message)
    if failures:
        pytest.fail(str(failures[0]), pytrace=False)


def _with_strategies(test: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    test(*args, **{name: value.make() if isinstance(value, NamedStrategy) else value for name, value in kwargs.items()})


def _label(option: tuple[str, Any]) -> str:
    name, value = option
    return repr(value) if isinstance(value, NamedStrategy | Mode) else f"{name}={getattr(value, '__name__', value)}"
