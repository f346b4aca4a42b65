"""Write a training program once. Run it on one device or many machines, with the same numbers.

Import instep before Keras: it selects the JAX backend. The names below load on first use, so that the command line
starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from instep.adapters.backend import select_jax_backend

if TYPE_CHECKING:
    from instep import cluster_resolver as cluster_resolver
    from instep import data as data
    from instep import zoo as zoo
    from instep.cluster.devices import set_logical_cpus as set_logical_cpus
    from instep.cluster.spec import ClusterSpec as ClusterSpec
    from instep.errors import ClusterError as ClusterError
    from instep.errors import InputError as InputError
    from instep.errors import PeerError as PeerError
    from instep.replica.options import CommunicationImplementation as CommunicationImplementation
    from instep.replica.options import CommunicationOptions as CommunicationOptions
    from instep.replica.options import HierarchicalCopyAllReduce as HierarchicalCopyAllReduce
    from instep.replica.options import NcclAllReduce as NcclAllReduce
    from instep.replica.options import ReductionToOneDevice as ReductionToOneDevice
    from instep.strategies.base import Strategy as Strategy
    from instep.strategies.base import distribute as distribute
    from instep.strategies.default import get_strategy as get_strategy
    from instep.strategies.default import has_strategy as has_strategy
    from instep.strategies.factory import create_strategy as create_strategy
    from instep.strategies.mirrored import MirroredStrategy as MirroredStrategy
    from instep.strategies.multi_worker import MultiWorkerMirroredStrategy as MultiWorkerMirroredStrategy
    from instep.strategies.one_device import OneDeviceStrategy as OneDeviceStrategy

select_jax_backend()

__version__ = "0.1.0"

_SUBMODULES = ("cluster_resolver", "data", "zoo")
_EXPORTS = {
    "cluster.devices": ("set_logical_cpus",),
    "cluster.spec": ("ClusterSpec",),
    "errors": ("ClusterError", "InputError", "PeerError"),
    "replica.options": (
        "CommunicationImplementation",
        "CommunicationOptions",
        "HierarchicalCopyAllReduce",
        "NcclAllReduce",
        "ReductionToOneDevice",
    ),
    "strategies.base": ("Strategy", "distribute"),
    "strategies.default": ("get_strategy", "has_strategy"),
    "strategies.factory": ("create_strategy",),
    "strategies.mirrored": ("MirroredStrategy",),
    "strategies.multi_worker": ("MultiWorkerMirroredStrategy",),
    "strategies.one_device": ("OneDeviceStrategy",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted([*_SUBMODULES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"instep.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"instep.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'instep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
