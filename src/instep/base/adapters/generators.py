"""Step into the random generators of Python, NumPy and Keras, so that a thread can have streams of its own in them.

Their functions are bound to their objects, and programs import them by name, so the objects themselves must change.
"""

import abc
import functools
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from instep.base.adapters.patching import wrap

import keras
import numpy as np
from keras.src.random import seed_generator
from keras.src.utils import jax_utils

PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
NUMPY: Any = np.random.get_state.__self__  # type: ignore[attr-defined]
_BOUND = ("random", "getrandbits", "seed", "getstate", "setstate")  # The others call these by their names.
_replacements: dict[int, tuple[Any, Any]] = {}
_searched: set[str] = set()
# By "python" and "numpy", the seeds that have been derived from a global generator since it was last given a state.
derived = {"python": 0, "numpy": 0}


class Streams(abc.ABC):
    """While they are a thread's `current.streams`, its draws come from them, and leave the generators as they are."""

    kept: dict[Any, Any]  # empty at first

    @abc.abstractmethod
    def seed_for(self, generator: Any, otherwise: int | None = None) -> int:
        """128 bits. `otherwise` stands for a generator that is not known."""


class _Current(threading.local):
    streams: Streams | None = None


current = _Current()


def take_over(generators: Iterable[Any], functions: Iterable[Any] = ()) -> None:
    """Prepare the global generators, and these. Each goes on with its stream."""
    _patch()
    for generator in (PYTHON, NUMPY, *generators):
        if type(generator) is random.Random:
            generator.__class__ = Random
        elif isinstance(generator, np.random.Generator | np.random.RandomState):
            _guard(generator)
    new = [sys.modules[name] for name in sys.modules.copy() if name not in _searched and name in sys.modules]
    _searched.update(sys.modules.copy())
    spaces = [object.__getattribute__(own, "__dict__") for own in new if issubclass(type(own), types.ModuleType)]
    for names in (*spaces, vars(sys.modules["__main__"]), *(getattr(own, "__globals__", {}) for own in functions)):
        if not _replacements.keys().isdisjoint(map(id, list(names.values()))):  # as after `from random import random`
            names.update(
                {key: _replacements[id(own)][1] for key, own in names.copy().items() if id(own) in _replacements}
            )


class Random(random.Random):
    """A checkpoint knows a generator by the name of its class."""

    def _stream(self) -> random.Random:
        if (streams := current.streams) is None:
            return self
        if self not in streams.kept:
            streams.kept[self] = random.Random(streams.seed_for(self))
        return streams.kept[self]  # type: ignore[no-any-return]

    def random(self) -> float:
        return random.Random.random(self._stream())

    def getrandbits(self, k: int, /) -> int:
        return random.Random.getrandbits(self._stream(), k)

    def getstate(self) -> tuple[Any, ...]:
        return random.Random.getstate(self._stream())

    def seed(self, a: Any = None, version: int = 2) -> None:
        _note_new_state(self)
        random.Random.seed(self._stream(), a, version)

    def setstate(self, state: tuple[Any, ...]) -> None:
        _note_new_state(self)
        random.Random.setstate(self._stream(), state)

    @property
    def gauss_next(self) -> Any:
        return vars(self._stream()).get("gauss_next")

    @gauss_next.setter
    def gauss_next(self, value: Any) -> None:
        vars(self._stream())["gauss_next"] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return random.Random, (), self.getstate()


class _Turns:
    """NumPy takes a bit generator's lock for each draw. This one first puts in the state of whoever draws."""

    def __init__(self, generator: Any, bits: Any) -> None:
        self.generator, self._bits, self._lock = generator, bits, threading.RLock()
        self._holder: Callable[[], Streams | None] | None = None  # None is the program
        self._programs: Any = None
        self.is_changing = False

    def __enter__(self) -> None:
        self._lock.acquire()
        streams, holder = current.streams, self._holder
        if self.is_changing or (holder is None if streams is None else holder is not None and holder() is streams):
            return
        self.is_changing = True
        try:
            if holder is None:
                self._programs = self._get()
            elif (earlier := holder()) is not None:
                earlier.kept[self] = self._get()
            if streams is None or self in streams.kept:
                self._set(self._programs if streams is None else streams.kept[self])
            else:
                self._seed(streams.seed_for(self.generator))
            self._holder = None if streams is None else weakref.ref(streams)
        finally:
            self.is_changing = False

    def __exit__(self, *_: Any) -> None:
        self._lock.release()

    def acquire(self) -> None:
        self.__enter__()

    def release(self) -> None:
        self.__exit__()

    def _get(self) -> Any:
        is_legacy = isinstance(self.generator, np.random.RandomState)  # It keeps half of a normal draw.
        return self.generator.get_state(legacy=False) if is_legacy else self._bits.state

    def _set(self, state: Any) -> None:
        if "has_gauss" in state:
            self.generator.set_state(state)
        else:
            self._bits.state = state

    def _seed(self, seed: int) -> None:
        if isinstance(self.generator, np.random.Generator):
            self._bits.state = self._bits.stock(seed).state
        elif self._bits.stock is np.random.MT19937:  # This way takes a tenth of the time.
            self.generator.seed(np.frombuffer(seed.to_bytes(16, "little"), "<u4"))
        else:
            self.generator.set_state(self._bits.stock(seed).state | {"has_gauss": 0, "gauss": 0.0})


def _guard(generator: Any) -> None:
    is_legacy = isinstance(generator, np.random.RandomState)
    bits = generator._bit_generator
    if isinstance(bits.lock, _Turns):
        return
    state, count = generator.get_state(legacy=False) if is_legacy else bits.state, dict(derived)
    stock: Any = getattr(bits, "stock", None) or type(bits)
    guarded = _with_any_lock(stock)(bits.seed_seq)
    guarded.lock = turns = _Turns(generator, guarded)
    (np.random.RandomState if is_legacy else np.random.Generator).__init__(generator, guarded)
    turns.is_changing = True
    turns._set(state)
    turns.is_changing = False
    derived.update(count)


@functools.cache
def _with_any_lock(stock: Any) -> Any:
    class Bits(stock):
        lock: Any = None

        def __init__(self, seed: Any = None) -> None:
            self.lock = threading.RLock()
            super().__init__(seed)

        @property
        def state(self) -> Any:
            with self.lock:
                return stock.state.__get__(self)

        @state.setter
        def state(self, value: Any) -> None:
            with self.lock:
                self._note()
                stock.state.__set__(self, value)

        def _legacy_seeding(self, seed: Any) -> None:
            with self.lock:
                self._note()
                super()._legacy_seeding(seed)

        def _note(self) -> None:
            if isinstance(self.lock, _Turns) and not self.lock.is_changing:
                _note_new_state(self.lock.generator)

        def __reduce__(self) -> Any:
            copy = stock(self.seed_seq)
            copy.state = self.state
            return copy.__reduce__()

    Bits.__name__, Bits.stock = stock.__name__, stock  # A state has the name of its class.
    return Bits


def _note_new_state(generator: Any) -> None:
    if current.streams is None and (generator is PYTHON or generator is NUMPY):
        derived["python" if generator is PYTHON else "numpy"] = 0


class _KerasGlobal:
    def next(self, ordered: bool = True) -> Any:
        return _next_key(self, None)


def _next_key(generator: Any, otherwise: int | None) -> Any:
    streams = current.streams
    assert streams is not None
    if generator not in streams.kept:
        streams.kept[generator] = random.Random(streams.seed_for(generator, otherwise))
    return keras.ops.convert_to_tensor(np.frombuffer(streams.kept[generator].randbytes(8), "<u4"))


@functools.cache
def _patch() -> None:
    def is_in_a_stream() -> bool:
        return current.streams is not None and not jax_utils.is_in_jax_tracing_scope()

    def next_key(stock: Any, generator: Any, ordered: bool = True) -> Any:
        if not is_in_a_stream():
            return stock(generator, ordered)
        return _next_key(generator, int(np.asarray(generator.state.value)[0]))

    def entropy(stock: Any, bits: int) -> int:
        """For a generator that is made without a seed."""
        if (streams := current.streams) is None:
            return stock(bits)  # type: ignore[no-any-return]
        if entropy not in streams.kept:
            streams.kept[entropy] = random.Random(streams.seed_for(NUMPY))
        return streams.kept[entropy].getrandbits(bits)  # type: ignore[no-any-return]

    stand_in = _KerasGlobal()
    wrap(seed_generator, "global_seed_generator", lambda stock: stand_in if is_in_a_stream() else stock())
    wrap(seed_generator.SeedGenerator, "next", next_key)
    wrap(np.random.bit_generator, "randbits", entropy)
    PYTHON.__class__ = Random
    for name in _BOUND:
        stock = getattr(random, name)
        _replacements[id(stock)] = stock, getattr(PYTHON, name)
