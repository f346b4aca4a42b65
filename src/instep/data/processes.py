"""Call a function in Grain's processes, which return their arrays in shared memory.

Grain gives each process a dataset to run by itself. Here that is one whose elements answer the calls from a pipe.
"""

import functools
import multiprocessing
import multiprocessing.reduction
import multiprocessing.util
import os
import pickle
import queue
import sys
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any

from instep.base.adapters import grain_processes
from instep.base.errors import InputError
from instep.data.draws import Draws
from instep.data.elements import map_arrays

import cloudpickle
import jax
import numpy as np

_starting = threading.Lock()
_SHARED_BYTES = 2**16  # A smaller array is quicker through a pipe.


class ProcessEnded(InputError):
    """No element is to blame."""


class Processes:
    """They start with the first call, get the function as it is then, and last as long as this object."""

    def __init__(self, draws: Draws, function: Callable[[Any], Any], count: int) -> None:
        self._draws, self._function, self._count = draws, function, count
        self._idle: queue.SimpleQueue[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Processes, (self._draws, self._function, self._count)

    def stop(self) -> None:
        """The next call starts others."""
        with _starting:
            if self._idle is not None:
                self._idle = None
                self._stop()

    def call(self, element: Any, key: Any) -> Any:
        """As `Draws.call`."""
        with _starting:
            idle = self._idle = self._idle or self._start()
        calls, answers = process = idle.get()
        try:
            calls.send_bytes(cloudpickle.dumps((element, self._draws.seed, key)))
            value, error = next(answers)
        except (OSError, RuntimeError, StopIteration, ValueError) as failure:
            self.stop()
            raise ProcessEnded(
                f"A process that runs {_name(self._draws.function)} has ended ({failure}). It may have run out of "
                "memory. Leave out use_multiprocessing to see the cause."
            ) from None
        finally:
            idle.put(process)
        if error is not None:
            raise pickle.loads(error)
        return map_arrays(lambda own: np.array(own) if isinstance(own, np.ndarray) else own, value)

    def _start(self) -> "queue.SimpleQueue[Any]":
        import grain  # slow to import

        try:
            work = cloudpickle.dumps((self._draws, self._function))
        except Exception as error:
            raise InputError(
                f"{_name(self._draws.function)} cannot be sent to another process: {error}. Open files and the like "
                "inside it, or leave out use_multiprocessing."
            ) from None
        processes, program = [], sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")  # Python would run the whole script in each.
        try:
            for _ in range(self._count):
                theirs, calls = multiprocessing.Pipe(duplex=False)
                answers = _answers_class()(bytes(multiprocessing.reduction.ForkingPickler.dumps(theirs)), work)
                options = grain.experimental.DatasetOptions(min_shm_size=_SHARED_BYTES)
                answers = grain.experimental.WithOptionsIterDataset(answers, options)
                processes.append((calls, grain_processes.started(answers)))
                theirs.close()
        finally:
            sys.modules["__main__"] = program
        # At the end of the program that comes before Grain waits for them.
        self._stop = multiprocessing.util.Finalize(self, _stop, (processes,), exitpriority=30)
        idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for process in processes:
            idle.put(process)
        return idle


def _stop(processes: list[Any]) -> None:
    for calls, _ in processes:
        calls.close()
    for _, answers in processes:
        answers.close()


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", None) or repr(function)


@functools.cache
def _answers_class() -> Any:
    import grain

    class Answering(grain.DatasetIterator):
        def __init__(self, pipe: bytes, work: bytes) -> None:
            super().__init__()
            jax.config.update("jax_platforms", "cpu")  # The accelerators are the worker's.
            self._calls, self._work = pickle.loads(pipe), functools.cache(lambda: pickle.loads(work))

        def __next__(self) -> tuple[Any, bytes | None]:
            try:
                call = self._calls.recv_bytes()
            except (EOFError, OSError, KeyboardInterrupt):
                os._exit(0)  # The worker has gone, or has no more use for it.
            try:
                draws, function = self._work()
                element, draws.seed, key = pickle.loads(call)
                return draws.call(function, element, draws, key), None
            except Exception as error:
                return None, _pickled(error)

        def get_state(self) -> dict[str, Any]:
            return {}

        def set_state(self, state: dict[str, Any]) -> None:
            raise NotImplementedError("Calls cannot be rewound.")

    class Answers(grain.IterDataset):
        def __init__(self, pipe: bytes, work: bytes) -> None:
            super().__init__()
            self._arguments = pipe, work

        def __iter__(self) -> Any:
            return Answering(*self._arguments)

        def __reduce__(self) -> tuple[Any, ...]:
            return _answers, self._arguments

    return Answers


def _answers(pipe: bytes, work: bytes) -> Any:
    return _answers_class()(pipe, work)


def _pickled(error: Exception) -> bytes:
    text = "".join(traceback.format_exception(error)).rstrip()
    error.add_note(f"In the dataset's process:\n{text}")
    try:
        pickle.loads(data := cloudpickle.dumps(error))
    except Exception:
        data = pickle.dumps(RuntimeError(text))
    return data  # type: ignore[no-any-return]
