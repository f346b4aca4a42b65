"""`ClusterCoordinator` and `RemoteValue`, with TensorFlow's rules for errors."""

import concurrent.futures
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.base.adapters.keras_state import is_compiling
from instep.base.errors import InputError
from instep.data.dataset import Dataset
from instep.servers.per_worker import PerWorkerDataset
from instep.servers.strategy import ParameterServerStrategy, pool_of

import jax
import numpy as np


class RemoteValue:
    """The result of a scheduled function, which may not have run yet."""

    def __init__(self, future: concurrent.futures.Future[Any]) -> None:
        self._future = future

    def fetch(self) -> Any:
        """Wait, and return the result with NumPy's arrays. It raises the function's error, or CancelledError."""
        return jax.tree.map(lambda leaf: leaf[()] if _is_array(leaf) else leaf, self._future.result())

    def get(self) -> Any:
        """The same, with JAX's arrays."""
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf) if _is_array(leaf) else leaf, self._future.result())

    def __reduce__(self) -> Any:
        raise InputError(
            "A RemoteValue cannot go to a scheduled function, as an argument or otherwise. Pass its fetch() instead."
        )


class ClusterCoordinator:
    """Run functions on the workers of a `ParameterServerStrategy`. Each strategy has one, which this returns."""

    _strategy: ParameterServerStrategy

    def __new__(cls, strategy: ParameterServerStrategy) -> "ClusterCoordinator":
        if not isinstance(strategy, ParameterServerStrategy):
            raise InputError(
                f"ClusterCoordinator needs a ParameterServerStrategy, and got {strategy!r}. Under another strategy, "
                "call the function yourself."
            )
        if "_coordinator" not in vars(strategy):
            vars(strategy)["_coordinator"] = super().__new__(cls)
        return vars(strategy)["_coordinator"]  # type: ignore[no-any-return]

    def __init__(self, strategy: ParameterServerStrategy) -> None:
        if hasattr(self, "_strategy"):
            return
        from instep.servers.pool import Sender

        self._strategy, self._pool = strategy, pool_of(strategy)
        self._sender = Sender(self._pool, strategy)
        self._open: set[Any] = set()  # calls
        self._error: BaseException | None = None  # the first that has not been reported
        self._changed = threading.Condition(self._pool.ledger.lock)

    @property
    def strategy(self) -> ParameterServerStrategy:
        """Its strategy."""
        return self._strategy

    def schedule(
        self, fn: Callable[..., Any], args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> RemoteValue:
        """Queue a call of `fn` for any worker, in the strategy's scope, and return at once.

        If a worker is lost, `fn` runs again on another, and its assignments still count once. If an earlier function
        has failed, this raises its error instead.
        """
        if not callable(fn):
            raise InputError(f"schedule got {fn!r}. Give the function itself, and its arguments as args=.")
        if not isinstance(args, tuple | list | None):
            raise InputError(f"args is a {type(args).__name__}. Give a tuple, as in schedule(fn, args=(iterator,)).")
        if is_compiling():
            raise RuntimeError("schedule cannot be used inside instep.function. Compile the function that it gets.")
        name = getattr(fn, "__name__", type(fn).__name__)
        with self._changed:
            self._raise_any_error()
            if not (self._open or self._sender.shipment.is_unchanged):
                self._sender.renew()
            call = self._sender.call(name, fn, tuple(args or ()), dict(kwargs or {}))
            self._pool.scheduler.submit(call)
            self._open.add(call)
            call.future.add_done_callback(functools.partial(self._note_end, weakref.ref(call)))
        return RemoteValue(call.future)

    def join(self) -> None:
        """Wait for all scheduled functions. If one has failed, raise its error, once."""
        with self._changed:
            self._changed.wait_for(lambda: not self._open)
            self._raise_any_error()

    def done(self) -> bool:
        """Whether all scheduled functions have ended. If one has failed, raise its error, once."""
        with self._changed:
            self._raise_any_error()
            return not self._open

    def fetch(self, val: Any) -> Any:
        """`val`, with the result of each RemoteValue in it. It waits for them."""
        leaves, structure = jax.tree.flatten(val)  # Its `map` would take an OutOfRangeError for its own end.
        return jax.tree.unflatten(structure, [own.fetch() if isinstance(own, RemoteValue) else own for own in leaves])

    def create_per_worker_dataset(self, dataset_fn: Callable[[], Any] | Dataset) -> PerWorkerDataset:
        """A dataset on each worker, from `dataset_fn()`. Give `iter` of it to `schedule` as an argument.

        Any worker may run any call, so the dataset should repeat, and shuffle without a seed.
        """
        if isinstance(dataset_fn, Dataset):
            dataset_fn = functools.partial(_same, dataset_fn)
        if not callable(dataset_fn):
            raise InputError(
                f"create_per_worker_dataset got a {type(dataset_fn).__name__}. Give a function that makes the dataset."
            )
        release = functools.partial(self._pool.scheduler.release, "value")
        dataset = PerWorkerDataset(getattr(dataset_fn, "python_function", dataset_fn), release)
        self._sender.call("The dataset function", _same, (dataset,), {})  # It shows now whether it can be sent.
        return dataset

    def __reduce__(self) -> Any:
        raise InputError("A scheduled function cannot use the coordinator. Schedule from the main program alone.")

    def _note_end(self, call: Any, future: concurrent.futures.Future[Any]) -> None:
        with self._changed:
            self._open.discard(call())
            if self._error is None and future.exception() is not None:
                self._error = future.exception()
                self._pool.scheduler.cancel(self._open.__contains__)
            if not self._open:
                self._changed.notify_all()

    def _raise_any_error(self) -> None:
        """Nothing runs any more when it is raised."""
        if self._error is not None:
            self._changed.wait_for(lambda: not self._open)
            error, self._error = self._error, None
            if error is not None:
                self._sender.renew()  # The repair may be to build something.
                raise error


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OUSM"


def _same(value: Any) -> Any:
    return value
