"""The strategy that a run's flags ask for."""

import os
from collections.abc import Callable

from instep.base.adapters import jax_runtime
from instep.base.errors import InputError
from instep.cluster.detection import find_cluster, is_one_of_several
from instep.cluster.devices import count_devices
from instep.cluster.resolvers import ClusterResolver, SimpleClusterResolver
from instep.cluster.spec import ClusterSpec
from instep.state.options import NcclAllReduce
from instep.tools.zoo.config import Config
from instep.training.strategies.base import Strategy, mesh_of
from instep.training.strategies.factory import create_strategy

import jax

FLAGS = ("distribution_strategy", "num_gpus", "tpu", "worker_hosts", "task_index", "all_reduce_alg", "num_packs")


def choose_strategy(config: Config, say: Callable[[str], None]) -> Strategy:
    """`say` gets a line for each flag that cannot have its effect."""
    name, resolver = _name(config), _resolver(config, say)
    if name == "multi_worker_mirrored":
        strategy = _across_workers(config.num_gpus, resolver)
    elif name == "parameter_server":
        strategy = _with_servers(config, say)
    elif name == "tpu":
        strategy = create_strategy(name, tpu_cluster_resolver=resolver)
        if config.num_gpus:
            say("--num-gpus has no effect on a TPU.")
    else:
        name, strategy = _in_this_process(name, config)
    mesh = mesh_of(strategy)
    if config.num_packs != 1 and not (name == "mirrored" and mesh.replicas > 1):
        say("--num-packs has no effect here: it is for the strategy mirrored, on several devices.")
    used = "nccl" if mesh.platform == "gpu" else "ring" if strategy.num_workers > 1 else None
    if config.all_reduce_alg and (mesh.replicas == 1 or config.all_reduce_alg != used):
        how = "one replica adds nothing up" if mesh.replicas == 1 else f"XLA uses {used or 'its own'} here"
        say(f"--all-reduce-alg {config.all_reduce_alg} has no effect: {how}.")
    return strategy


def _name(config: Config) -> str:
    name = config.distribution_strategy
    if config.tpu not in (None, "local"):
        raise InputError(
            f"--tpu {config.tpu} names a remote TPU, and instep runs on a TPU's own hosts. Run it there, with "
            "--tpu local."
        )
    if config.tpu and name not in ("auto", "tpu"):
        raise InputError(f"--tpu does not go with --distribution-strategy {name}. Use tpu, or leave out --tpu.")
    if name == "parameter_server" or (name == "auto" and find_cluster().cluster_spec().as_dict().get("ps")):
        return "parameter_server"
    if name == "auto":
        in_cluster = config.worker_hosts or find_cluster().cluster_spec()
        return "tpu" if config.tpu else "multi_worker_mirrored" if in_cluster else "mirrored"
    if name not in ("multi_worker_mirrored", "tpu") and (is_one_of_several() or "," in (config.worker_hosts or "")):
        raise InputError(
            f"This is one of several workers, and under --distribution-strategy {name} each would train alone and "
            "write the same files. Use multi_worker_mirrored, or start one process without TF_CONFIG or --worker-hosts."
        )
    return name


def _resolver(config: Config, say: Callable[[str], None]) -> ClusterResolver | None:
    if not config.worker_hosts:
        return None
    if os.environ.get("TF_CONFIG", "").strip() not in ("", "{}"):
        say("--worker-hosts has no effect, because TF_CONFIG is set.")
        return None
    hosts = [host.strip() for host in config.worker_hosts.split(",")]
    index = max(config.task_index, 0) if len(hosts) == 1 else config.task_index
    if not 0 <= index < len(hosts):
        raise InputError(
            f"--worker-hosts lists {len(hosts)} worker(s). Give each its --task-index, from 0 to {len(hosts) - 1}."
        )
    try:
        resolver = SimpleClusterResolver(ClusterSpec({"worker": hosts}), task_type="worker", task_id=index)
    except InputError as error:
        raise InputError(f"--worker-hosts cannot be used. {error}") from None
    resolver.origin = "--worker-hosts"
    return resolver


def _across_workers(gpus: int | None, resolver: ClusterResolver | None) -> Strategy:
    """Such a strategy takes all the devices that JAX has, so JAX must not see any others."""
    if gpus is not None and gpus >= 0 and not jax_runtime.devices_are_in_use():
        setting = ("jax_cuda_visible_devices", ",".join(map(str, range(gpus)))) if gpus else ("jax_platforms", "cpu")
        jax.config.update(*setting)
    strategy = create_strategy("multi_worker_mirrored", cluster_resolver=resolver)
    _devices(gpus)
    if gpus not in (None, -1, count_devices("gpu")):
        raise InputError(
            f"--num-gpus is {gpus}, and this process already uses {count_devices('gpu')}. Set CUDA_VISIBLE_DEVICES, or "
            "start the run before anything else uses JAX."
        )
    return strategy


def _with_servers(config: Config, say: Callable[[str], None]) -> Strategy:
    if config.worker_hosts:
        raise InputError("--worker-hosts does not go with parameter servers, which Ray places. Use --workers and --ps.")
    if config.num_gpus not in (None, 0):
        say("--num-gpus has no effect with parameter servers: each worker gets one GPU, if Ray has any.")
    return create_strategy("parameter_server")


def _in_this_process(name: str, config: Config) -> tuple[str, Strategy]:
    if name in ("off", "one_device") and (config.num_gpus or 0) > 1:
        raise InputError(
            f"--distribution-strategy {name} uses one device, and --num-gpus is {config.num_gpus}. Use mirrored."
        )
    devices = _devices(config.num_gpus)
    if name == "default":
        name = "mirrored" if count_devices("gpu") > 1 and config.num_gpus not in (0, 1) else "off"
    if name == "mirrored":
        return name, create_strategy(name, devices=devices, cross_device_ops=NcclAllReduce(config.num_packs))
    if name == "central_storage":
        return name, create_strategy(name, compute_devices=devices)
    if name == "off" and not (config.num_gpus == 0 and jax.default_backend() != "cpu"):
        return name, create_strategy(name)
    return name, create_strategy("one_device", device=devices and devices[0])


def _devices(gpus: int | None) -> list[str] | None:
    """None is whatever JAX would choose."""
    present = count_devices("gpu")
    if gpus is not None and gpus > present:
        raise InputError(
            f"--num-gpus is {gpus}, and this process has {present} GPU(s). Use --num-gpus {present}"
            f'{"" if present else " to train on the CPU"}, or run pip install "jax[cuda12]" and check '
            "CUDA_VISIBLE_DEVICES."
        )
    if gpus is None or gpus < 0:
        return None
    return [f"GPU:{n}" for n in range(gpus)] or [f"CPU:{n}" for n in range(count_devices("cpu"))]
