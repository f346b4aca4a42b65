"""Start JAX's multi-process runtime on addresses that instep chooses, and follow its compilations."""

import contextlib
import importlib
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters.jax_arrays import in_lockstep
from instep.base.adapters.patching import wrap

import jax
import jax.extend.backend
import numpy as np
from jax._src import compilation_cache, compiler, distributed, xla_bridge
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

_config: Any = jax.config
_COMPILING = ("/jax/core/compile/jaxpr_to_mlir_module_duration", "/jax/core/compile/backend_compile_duration")
_LONG_SECONDS = 0.05
# No additions in an order that the card chooses, and no kernel chosen by a timing. The workers then share no tuning.
_DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}


def devices_are_in_use() -> bool:
    """Whether JAX has made its devices, after which their number and their cluster are fixed."""
    return bool(xla_bridge.backends_are_initialized())


def load_lowering() -> None:
    """Import now what JAX would when it first lowers a program."""
    with contextlib.suppress(ImportError):
        importlib.import_module("jaxlib.mlir.dialects.mhlo")


def needs_equal_programs(platform: str) -> bool:
    """Whether the collectives of two workers meet only if both run the very same program."""
    return platform != "cpu" or jax.__version_info__ >= (0, 12)


def follow_compilations(change: Callable[[int], None]) -> None:
    """Call `change` with 1 when a compilation begins, -1 when it ends, and 0 at any other sign of life from JAX."""
    jax.monitoring.register_scalar_listener(lambda event, *_, **__: change(int(event in _COMPILING)))
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: change(-(event in _COMPILING)))


def after_large_compilations(action: Callable[[], None]) -> None:
    """Call `action` after each program has been compiled or found in the cache, once that has added up to some work."""
    spent = 0.0

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        nonlocal spent
        spent += duration_secs * (event in _COMPILING)
        if event == _COMPILING[1] and spent > _LONG_SECONDS:
            spent = 0.0
            action()

    jax.monitoring.register_event_duration_secs_listener(listen)


def compile_deterministically(platform: str = "gpu") -> None:
    """Patch JAX, once. A GPU's programs then give the same bits in each run, unless XLA_FLAGS says otherwise.

    In that case XLA shares the tuning of a program out among its workers, and one that had found the program in its
    cache would leave the others waiting. So all of them compile such a program.
    """

    def options(stock: Any, *arguments: Any, **named: Any) -> Any:
        made = stock(*arguments, **named)
        if getattr(named.get("backend"), "platform", None) == platform and not _opts_out():
            made.env_option_overrides = list((_DETERMINISTIC | dict(made.env_option_overrides)).items())
        return made

    def read(stock: Any, name: str, key: str, options: Any, backend: Any, devices: Any, *others: Any) -> Any:
        is_shared = dict(options.env_option_overrides).get("xla_gpu_shard_autotuning", True)
        if backend.platform == platform and is_shared and not devices.is_fully_addressable:
            return None, None
        return stock(name, key, options, backend, devices, *others)

    wrap(compiler, "get_compile_options", options)
    wrap(compiler, "_cache_read", read)


def _opts_out() -> bool:
    return bool(re.search(r"--xla_gpu_deterministic_ops=(false|0)\b", os.environ.get("XLA_FLAGS", ""), re.IGNORECASE))


def own_gpu_choice() -> str | None:
    """Which of the visible GPUs JAX has been told to use. None means that it is to use none."""
    platforms = _config.jax_platforms or "cuda"
    chosen = os.environ.get("JAX_LOCAL_DEVICE_IDS") or str(_config.values["jax_cuda_visible_devices"])
    return chosen if "cuda" in platforms or "gpu" in platforms else None


def process_indices() -> dict[str, int]:
    """JAX's number for this process, by platform."""
    return {client.platform: client.process_index() for client in jax.extend.backend.backends().values()}


def has_cache_settings() -> bool:
    """Whether JAX's cache of compiled programs has a folder already, or is turned off."""
    return bool(_config.jax_compilation_cache_dir) or not _config.jax_enable_compilation_cache


def cache_programs(folder: str, get: Callable[[str], bytes | None], put: Callable[[str, bytes], None]) -> None:
    """Give JAX's cache another store, and have every worker fill it with every program. JAX fills the chief's alone."""

    def write(key: str, seconds: float, name: str, backend: Any, executable: Any, *host_callbacks: Any) -> None:
        if not any(host_callbacks):  # JAX 0.10 passes them, since it cannot store them.
            with contextlib.suppress(Exception):  # A program that cannot be stored is compiled again.
                compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))

    def read(key: str) -> bytes | None:
        if not has_cache_settings():
            return get(key)
        compiler._cache_write = stock_write  # The program has made its own settings since.
        reset_cache()
        return None

    stock_write = compiler._cache_write
    reset_cache()
    store: Any = types.SimpleNamespace(get=read, put=put, _path=folder)
    compilation_cache._cache, compilation_cache._cache_initialized = store, True
    compiler._cache_write = write  # type: ignore[assignment]


def start_runtime(
    *,
    coordinator: str,
    ip: str,
    worker: int,
    workers: int,
    guard: Callable[[], contextlib.AbstractContextManager[None]],
) -> None:
    """Join the JAX job whose coordinator is at that Unix socket. CPU collectives open a port on `ip`, under `guard`."""
    # JAX's preemption service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_check_proxy_envs", False)  # No proxy applies to such a socket.
    jax.distributed.initialize(
        coordinator_address=f"unix:{coordinator}",
        coordinator_bind_address=f"unix:{coordinator}",
        num_processes=workers,
        process_id=worker,
        # Detection asks cloud metadata servers.
        cluster_detection_method="deactivate",
    )
    client = distributed.global_state.client
    assert client is not None

    def cpu_backend() -> Any:
        # Left to itself, gloo listens on whatever the machine's name resolves to.
        with guard():
            collectives = _jax.make_gloo_tcp_collectives(distributed_client=client, hostname=ip)
        return xla_bridge.make_cpu_client(collectives)

    jax.extend.backend.register_backend_factory("cpu", cpu_backend, priority=0, fail_quietly=False)
    # Making the devices and their first collective waits for every worker, but only briefly: do it while all are here.
    mesh = Mesh(np.array(jax.devices()), ("all",))
    ones = jax.make_array_from_callback((mesh.size,), NamedSharding(mesh, PartitionSpec("all")), lambda _: np.ones(1))
    with _stdout_discarded(), in_lockstep():  # gloo prints a line for each connection
        ones.sum().block_until_ready()


@contextlib.contextmanager
def _stdout_discarded() -> Iterator[None]:
    sys.stdout.flush()
    with os.fdopen(os.dup(1)) as kept, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)
