"""Give each call of a user's function random numbers that follow from a seed, the pass and its element alone."""

import functools
import hashlib
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

from instep.base.adapters import generators
from instep.base.adapters.generators import NUMPY, PYTHON, current
from instep.data import randomness
from instep.data.generators import Surroundings

import keras
import numpy as np

_torchs_turn = threading.RLock()


class Draws:
    """The calls of one function in a pipeline. Unless it `is_parallel`, there is one at a time."""

    def __init__(self, function: Callable[..., Any], is_parallel: bool = False) -> None:
        self.function, self._is_parallel = function, is_parallel
        # One for each generator, since a program may have seeded any: by its path, or its library for a global one.
        self.seed: dict[str, int] | None = None
        self.passes = 0
        self.paths: dict[int, str] = {}
        self._surroundings = Surroundings([function])
        self._lock, self._has_run, self._uses_torch = threading.RLock(), False, True

    def __reduce__(self) -> tuple[Any, ...]:
        return Draws, (self.function, self._is_parallel), {"seed": self.seed, "passes": self.passes}

    def prepare(self) -> None:
        """Before a pass. The first takes the seeds: from an object by a draw, and from a global generator without."""
        found = self._surroundings.generators()
        generators.take_over(found.values(), [self.function])
        self.paths = {id(own): path for path, own in found.items()} | {id(PYTHON): "python", id(NUMPY): "numpy"}
        if self.seed is None:
            # A function may make a dataset, whose seeds then come from that call's own streams.
            states, counts = randomness.get_state(), generators.derived if current.streams is None else {}
            self.seed = {name: _digest(states[name], counts.get(name)) for name in ("python", "numpy")}
            self.seed["torch"] = _digest(states.get("torch") or states["python"], counts.get("python"))
            self.seed |= {path: _seed_from(own) for path, own in found.items() if own not in (PYTHON, NUMPY)}
            counts.update({name: count + 1 for name, count in counts.items()})

    def call(self, function: Callable[[Any], Any], element: Any, seeded: "Draws", key: Any) -> Any:
        """`function(element)`, with the numbers that the seeds of `seeded` give for the `key`."""
        if not seeded.paths:
            seeded.prepare()
        outer, current.streams = current.streams, _Call(seeded, key)
        try:
            if self._has_run and self._is_parallel and not self._uses_torch:
                return function(element)
            with self._lock:  # A first call may build a layer.
                self._uses_torch = self._uses_torch and sys.modules.get("torch") is not None
                result = self._seeding_torch(function, element) if self._uses_torch else function(element)
                self._has_run = True
            return result
        finally:
            current.streams = outer

    def _seeding_torch(self, function: Callable[[Any], Any], element: Any) -> Any:
        """PyTorch's generator cannot be stepped into, so the calls take turns if the first has drawn from it."""
        generator, streams = sys.modules["torch"].default_generator, current.streams
        assert isinstance(streams, _Call)
        with _torchs_turn:
            before = generator.get_state()
            seeded = generator.manual_seed(streams.seed_named("torch") % 2**63).get_state()
            try:
                result = function(element)
                self._uses_torch = self._has_run or not seeded.equal(generator.get_state())
                return result
            finally:
                generator.set_state(before)


class _Call(generators.Streams):
    def __init__(self, draws: Draws, key: Any) -> None:
        self._draws, self._key, self.kept = draws, key, {}

    def seed_for(self, generator: Any, otherwise: int | None = None) -> int:
        return self.seed_named(self._draws.paths.get(id(generator), ""), otherwise)

    def seed_named(self, name: str, otherwise: int | None = None) -> int:
        seeds = self._draws.seed or {}
        if name in seeds or otherwise is not None:
            return _digest(seeds.get(name, otherwise), self._key)
        return _digest(seeds["python"], name, self._key)


@functools.singledispatch
def _seed_from(generator: Any) -> int:
    """Generators with one seed give the same, so that two such layers flip an image and its mask alike."""
    return _digest(generator.randbytes(16) if isinstance(generator, random.Random) else generator.bytes(16))


@_seed_from.register
def _(generator: keras.random.SeedGenerator) -> int:
    return _digest(np.asarray(generator.next()).tolist())


def _digest(*values: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=16).digest())
