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
from instep.data import elements, randomness
from instep.data.generators import Surroundings

import keras
import numpy as np

_torchs_turn = threading.Condition()
_hopeful: set[int] = set()  # the threads in a call that is taken not to draw from PyTorch's generator


class Draws:
    """The calls of one function in a pipeline. Unless it `is_parallel`, there is one at a time."""

    def __init__(self, function: Callable[..., Any], is_parallel: bool = False) -> None:
        self.function, self._is_parallel = function, is_parallel
        # One for each generator, since a program may have seeded any: by its path, or its library for a global one.
        self.seed: dict[str, int] | None = None
        self.passes = 0
        self.paths: dict[int, str] = {}
        self._surroundings = Surroundings([function])
        self._lock, self._has_run, self._uses_torch = threading.RLock(), False, False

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
            torch = sys.modules.get("torch")
            call = (
                function if torch is None else functools.partial(self._beside_torch, torch.default_generator, function)
            )
            if self._has_run and self._is_parallel:
                return call(element)
            with self._lock:  # A first call may build a layer.
                result, self._has_run = call(element), True
            return result
        finally:
            current.streams = outer

    def _beside_torch(self, generator: Any, function: Callable[[Any], Any], element: Any) -> Any:
        """Its generator cannot be stepped into. A call that has drawn is made again, and then each seeds it in turn."""
        streams, thread = current.streams, threading.get_ident()
        assert isinstance(streams, _Call)
        if not self._uses_torch:
            with _torchs_turn:
                before, is_outermost = generator.get_state(), thread not in _hopeful
                _hopeful.add(thread)
            try:
                result = function(elements.copy(element))
            finally:
                with _torchs_turn:
                    if has_drawn := not before.equal(generator.get_state()):
                        generator.set_state(before)
                    _hopeful.difference_update([thread] * is_outermost)
                    self._uses_torch |= has_drawn
                    _torchs_turn.notify_all()
            if not self._uses_torch:
                return result
            current.streams = streams = _Call(streams.draws, streams.key)
        with _torchs_turn:
            _torchs_turn.wait_for(lambda: _hopeful <= {thread})
            before = generator.get_state()
            generator.manual_seed(streams.seed_named("torch") % 2**63)
            try:
                return function(element)
            finally:
                generator.set_state(before)


class _Call(generators.Streams):
    def __init__(self, draws: Draws, key: Any) -> None:
        self.draws, self.key, self.kept = draws, key, {}

    def seed_for(self, generator: Any, otherwise: int | None = None) -> int:
        return self.seed_named(self.draws.paths.get(id(generator), ""), otherwise)

    def seed_named(self, name: str, otherwise: int | None = None) -> int:
        seeds = self.draws.seed or {}
        if name in seeds or otherwise is not None:
            return _digest(seeds.get(name, otherwise), self.key)
        return _digest(seeds["python"], name, self.key)


@functools.singledispatch
def _seed_from(generator: Any) -> int:
    """Generators with one seed give the same, so that two such layers flip an image and its mask alike."""
    return _digest(generator.randbytes(16) if isinstance(generator, random.Random) else generator.bytes(16))


@_seed_from.register
def _(generator: keras.random.SeedGenerator) -> int:
    return _digest(np.asarray(generator.next()).tolist())


def _digest(*values: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=16).digest())
