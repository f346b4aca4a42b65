"""Choose a strategy by name."""

import inspect
from collections.abc import Callable
from typing import Any

import instep
from instep.base.errors import InputError
from instep.cluster.detection import find_cluster
from instep.cluster.devices import Device, resolve_devices
from instep.cluster.resolvers import ClusterResolver
from instep.training.strategies.base import Strategy
from instep.training.strategies.central_storage import CentralStorageStrategy
from instep.training.strategies.default import DEFAULT
from instep.training.strategies.mesh import MeshStrategy
from instep.training.strategies.mirrored import MirroredStrategy
from instep.training.strategies.multi_worker import MultiWorkerMirroredStrategy
from instep.training.strategies.one_device import OneDeviceStrategy
from instep.training.strategies.tpu import TPUStrategy


def _default() -> Strategy:
    return DEFAULT


def _one_device(device: str | Device | None = None, micro_batch: int | None = None, remat: bool = False) -> Strategy:
    return OneDeviceStrategy(
        resolve_devices(None)[0] if device is None else device, micro_batch=micro_batch, remat=remat
    )


# A strategy from a higher package is given by its public name, and loads when it is first asked for.
_MAKERS: dict[str, Callable[..., Strategy] | str] = {
    "off": _default,
    "default": _default,
    "one_device": _one_device,
    "mirrored": MirroredStrategy,
    "multi_worker_mirrored": MultiWorkerMirroredStrategy,
    "central_storage": CentralStorageStrategy,
    "parameter_server": "ParameterServerStrategy",
    "tpu": TPUStrategy,
    "mesh": MeshStrategy,
}


def create_strategy(name: str = "auto", **options: Any) -> Strategy:
    """The strategy called `name`, made with `options`.

    The names are "off" or "default", "one_device", "mirrored", "multi_worker_mirrored", "central_storage",
    "parameter_server", "tpu" and "mesh". "auto" takes what the process was started on: the workers and any servers of
    `instep launch`, TF_CONFIG or a scheduler, or else local devices.
    """
    key = name.lower().replace("-", "_") if isinstance(name, str) else name
    if key == "auto":
        given = options.get("cluster_resolver")
        jobs = (given if isinstance(given, ClusterResolver) else find_cluster()).cluster_spec().as_dict()
        in_cluster = {"cluster_resolver", "communication_options"} & set(options) or any(jobs.values())
        key = "parameter_server" if jobs.get("ps") else "multi_worker_mirrored" if in_cluster else "mirrored"
    if key not in _MAKERS:
        raise InputError(f"There is no strategy {name!r}. Use one of: auto, {', '.join(_MAKERS)}.")
    if key == "mesh" and "mesh" not in options:
        raise InputError('The strategy "mesh" needs one. Give mesh=instep.dtensor.create_mesh(...).')
    make = getattr(instep, maker) if isinstance(maker := _MAKERS[key], str) else maker
    accepted = list(inspect.signature(make).parameters)
    for option in options:
        if option not in accepted:
            raise InputError(f'The strategy "{key}" has no option {option}. It takes: {", ".join(accepted) or "none"}.')
    return make(**options)
