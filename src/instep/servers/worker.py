"""The actor that runs scheduled functions. It changes no variable itself: it hands its updates to the coordinator."""

import importlib
import os
import queue
import random
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from instep.base.adapters import keras_state, keras_trainer
from instep.base.adapters.keras_hooks import intercept
from instep.base.adapters.keras_state import is_compiling
from instep.base.errors import InputError
from instep.base.host_arrays import is_typed_key
from instep.cluster import progress
from instep.engine import step
from instep.engine.graph import Graph
from instep.servers import per_worker
from instep.servers.copies import Copies, ServerLost, proxy_of
from instep.servers.partitions import Address
from instep.servers.payloads import Unpacked
from instep.servers.program import WorkerProgram
from instep.state import context

import cloudpickle
import jax
import keras
import numpy as np

_BEAT_SECONDS = 1.0
_BUSY = 0.1  # of a core. Ray's own threads use less.
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_debug_nans", "jax_threefry_partitionable")

DONE, FAILED, PAUSED, RUNNING, UNBUILT, SERVER_LOST = "done", "failed", "paused", "running", "unbuilt", "server lost"


class Order(NamedTuple):
    """Start a call, or without `call` go on with the one that has paused."""

    stale: Sequence[int]  # the variables that have changed since the last order
    call: bytes | None = None
    shipment: int = 0
    payloads: Sequence[bytes] = ()
    settings: Mapping[str, Any] | None = None
    servers: Sequence[Any] | None = None  # if they are new
    dropped: Sequence[tuple[str, int]] = ()  # the shipments and per-worker values that the coordinator has let go


class Answer(NamedTuple):
    kind: str
    value: Any = None
    updates: int = 0
    written: frozenset[int] = frozenset()
    wanted: frozenset[int] = frozenset()
    reads_changes: tuple[bool, bool] = (False, False)
    momenta: Mapping[int, float] | None = None


def capture_settings() -> dict[str, Any]:
    """What of this process a worker must imitate."""
    own = {"policy": keras.config.dtype_policy().name, "floatx": keras.config.floatx()}
    own |= {"epsilon": keras.config.epsilon(), "image_data_format": keras.config.image_data_format()}
    return own | {name: getattr(jax.config, name) for name in _JAX_SETTINGS}


class Worker:
    """The function runs in a thread of its own, so that the actor can answer while it runs, and let it pause."""

    def __init__(self, seed: int, has_gpu: bool, path: Sequence[str]) -> None:
        sys.path += [folder for folder in path if folder not in sys.path]
        jax.config.update("jax_platforms", "cuda,cpu" if has_gpu else "cpu")
        importlib.import_module("instep").Strategy  # noqa: B018 - It loads the old spellings and instep's layers.
        self._copies = copies = Copies(self._pause)
        self._orders: queue.SimpleQueue[tuple[Order, Any, Any]] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._shipments: dict[int, Unpacked] = {}
        self._has_made_variables = False
        self._shipment = Unpacked(copies)
        per_worker.values = {}
        self._momenta: dict[int, float] = {}  # by key, for the weights that the present trace has trained
        step.executor_elsewhere = self._make_program
        intercept("apply_gradients")(self._apply_gradients)
        for point in ("add_weight", "add_optimizer_variable"):
            intercept(point)(self._add_variable)
        threading.Thread(target=self._serve, args=(seed,), name="instep-calls", daemon=True).start()

    def describe(self) -> dict[str, Any]:
        return {"host": socket.gethostname(), "pid": os.getpid()}

    def run(self, order: Order | None, data: Any, *shards: Mapping[Address, np.ndarray]) -> tuple[Any, ...]:
        """Return a `Answer`, and each server's part of the updates. Without an order, it only waits again."""
        ticks, used = progress.now.ticks, time.process_time()
        if order is not None:
            self._orders.put((order, data, {address: own[address] for own in shards for address in own}))
        try:
            return self._reports.get(timeout=_BEAT_SECONDS)
        except queue.Empty:
            computes = time.process_time() - used > _BUSY * _BEAT_SECONDS or bool(progress.now.slow_work)
            return Answer(RUNNING, (progress.now.ticks != ticks, computes)), *[()] * len(shards)

    def _serve(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)
        keras.random.uniform(())  # The global generator is made outside any call.
        while True:
            order, data, shards = self._orders.get()
            try:
                self._prepare(order)
                self._copies.refresh(order.stale, shards)
                self._report(DONE, self._call(order, data))
            except BaseException as error:
                self._copies.updates = []
                self._report(*((SERVER_LOST, str(error)) if isinstance(error, ServerLost) else (FAILED, _pack(error))))
            del order, data, shards

    def _prepare(self, order: Order) -> None:
        copies = self._copies
        copies.begin(order.servers or copies.actors)
        for kind, number in order.dropped:
            (self._shipments if kind == "shipment" else per_worker.values or {}).pop(number, None)
        if order.settings is not None:
            _adopt(order.settings)
        self._shipment = self._shipments.setdefault(order.shipment, Unpacked(copies))
        for payload in order.payloads:
            self._shipment.open(payload)

    def _call(self, order: Order, data: Any) -> bytes:
        assert order.call is not None
        strategy, fn, args, kwargs = self._shipment.load(order.call)
        self._has_made_variables = False
        with strategy.scope():
            args, kwargs = per_worker.own_parts((args, kwargs))
            result = fn(*args, *data, **kwargs)
        if self._has_made_variables and (grown := self._shipment.find_grown()) is not None:
            raise InputError(
                f"{type(grown).__name__} {grown.name} creates variables on a worker, where the servers cannot have "
                "them. Build it before you schedule the function: call a layer once, or a metric's update_state and "
                "reset_state."
            )
        try:
            return cloudpickle.dumps(jax.tree.map(_on_host, result))  # type: ignore[no-any-return]
        except Exception as error:
            raise InputError(f"The function's result cannot be sent back: {error}. Return arrays or numbers.") from None

    def _make_program(self, graph: Graph) -> WorkerProgram:
        momenta, self._momenta = self._momenta, {}
        return WorkerProgram(self._copies, graph, momenta)

    def _add_variable(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_made_variables = True
        return stock(*args, **kwargs)

    def _apply_gradients(self, stock: Callable[..., Any], optimizer: Any, grads: Any, variables: Any = None) -> Any:
        if not optimizer.built and variables is not None and (name := self._shipment.name_of(optimizer)) is not None:
            names = list(map(self._shipment.name_of, variables))
            if None not in names:  # Its state belongs on the servers, so the coordinator builds it.
                self._reports.put((Answer(UNBUILT, (name, names)), *[()] * self._copies.servers))
                with context.building():
                    for payload in self._orders.get()[0].payloads:
                        self._shipment.open(payload)
        momentum = getattr(optimizer, "beta_1", None) or getattr(optimizer, "momentum", None)
        is_steady = isinstance(momentum, float) and not optimizer.gradient_accumulation_steps
        trained = [proxy.key for proxy in map(proxy_of, variables or keras_trainer.optimized_by(optimizer)) if proxy]
        if is_compiling():
            self._momenta |= dict.fromkeys(trained, momentum if momentum and is_steady else 0.0)
        else:
            self._copies.momenta |= dict.fromkeys(trained, 0.0)
        return stock(optimizer, grads, variables)

    def _pause(self) -> None:
        self._report(PAUSED, None)
        order, _, shards = self._orders.get()
        self._copies.refresh(order.stale, shards)

    def _report(self, kind: str, value: Any) -> None:
        copies = self._copies
        written = frozenset(copies.written if copies.updates else ())
        report = Answer(
            kind, value, len(copies.updates), written, frozenset(copies.wanted), copies.reads_changes, copies.momenta
        )
        self._reports.put((report, *([own[server] for own in copies.updates] for server in range(copies.servers))))


def _adopt(settings: Mapping[str, Any]) -> None:
    keras.config.set_floatx(settings["floatx"])
    keras.config.set_epsilon(settings["epsilon"])
    keras.config.set_image_data_format(settings["image_data_format"])
    keras.config.set_dtype_policy(settings["policy"])
    for name in _JAX_SETTINGS:
        jax.config.update(name, settings[name])


def _on_host(leaf: Any) -> Any:
    leaf = keras_state.current_value(leaf) if isinstance(leaf, keras.Variable) else leaf
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and not is_typed_key(leaf) else leaf


def _pack(error: BaseException) -> bytes:
    """The error itself if it survives the journey, with the worker's traceback as a note."""
    frames = [own for own in traceback.extract_tb(error.__traceback__) if own.filename != __file__]
    note = "".join(["On the worker:\n", *traceback.format_list(frames)]).rstrip()
    stand_in = RuntimeError("".join(traceback.format_exception_only(error)).strip())
    for candidate in (error, stand_in) if isinstance(error, Exception) else (stand_in,):
        try:
            candidate.add_note(note)
            cloudpickle.loads(packed := cloudpickle.dumps(candidate))
            break
        except Exception:
            continue
    return packed  # type: ignore[no-any-return]


def random_seed() -> int:
    """For a new worker. It follows from `set_random_seed`, and draws nothing that the program would have drawn."""
    copy = random.Random()
    copy.setstate(random.getstate())
    return copy.getrandbits(30)
