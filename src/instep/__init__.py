"""Write a training program once. Run it on one device or many machines, with the same numbers.

Import instep before Keras: it selects the JAX backend. The names below load on first use, so that the command line
starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from instep.adapters.backend import select_jax_backend

if TYPE_CHECKING:
    from instep import callbacks as callbacks
    from instep import cluster_resolver as cluster_resolver
    from instep import coordinator as coordinator
    from instep import data as data
    from instep import dtensor as dtensor
    from instep import estimator as estimator
    from instep import experimental as experimental
    from instep import layers as layers
    from instep import partitioners as partitioners
    from instep import testing as testing
    from instep import tf as tf
    from instep import zoo as zoo
    from instep.checkpoint.checkpoint import Checkpoint as Checkpoint
    from instep.cluster.devices import set_logical_cpus as set_logical_cpus
    from instep.cluster.progress import report_progress as report_progress
    from instep.cluster.spec import ClusterSpec as ClusterSpec
    from instep.compat import CollectiveAllReduceStrategy as CollectiveAllReduceStrategy
    from instep.compat import DistributeConfig as DistributeConfig
    from instep.compat import DistributedValues as DistributedValues
    from instep.compat import Monitor as Monitor
    from instep.compat import RunOptions as RunOptions
    from instep.compat import TowerLocalVariable as TowerLocalVariable
    from instep.compat import experimental_set_strategy as experimental_set_strategy
    from instep.compat import get_tower_context as get_tower_context
    from instep.compiler.function import function as function
    from instep.data.distributed import DistributedDataset as DistributedDataset
    from instep.data.distributed import DistributedIterator as DistributedIterator
    from instep.data.sources import InputContext as InputContext
    from instep.data.sources import InputOptions as InputOptions
    from instep.data.sources import InputReplicationMode as InputReplicationMode
    from instep.data.sources import ValueContext as ValueContext
    from instep.errors import CancelledError as CancelledError
    from instep.errors import ClusterError as ClusterError
    from instep.errors import InputError as InputError
    from instep.errors import OutOfRangeError as OutOfRangeError
    from instep.errors import PeerError as PeerError
    from instep.errors import Preempted as Preempted
    from instep.errors import UnavailableError as UnavailableError
    from instep.insight.planner import plan as plan
    from instep.replica.collectives import ReduceOp as ReduceOp
    from instep.replica.context import in_cross_replica_context as in_cross_replica_context
    from instep.replica.gradients import value_and_grad as value_and_grad
    from instep.replica.losses import compute_average_loss as compute_average_loss
    from instep.replica.losses import scale_regularization_loss as scale_regularization_loss
    from instep.replica.options import CommunicationImplementation as CommunicationImplementation
    from instep.replica.options import CommunicationOptions as CommunicationOptions
    from instep.replica.options import CrossDeviceOps as CrossDeviceOps
    from instep.replica.options import HierarchicalCopyAllReduce as HierarchicalCopyAllReduce
    from instep.replica.options import NcclAllReduce as NcclAllReduce
    from instep.replica.options import ReductionToOneDevice as ReductionToOneDevice
    from instep.replica.replica_context import ReplicaContext as ReplicaContext
    from instep.replica.sparse import IndexedSlices as IndexedSlices
    from instep.replica.values import PerReplica as PerReplica
    from instep.strategies.base import Strategy as Strategy
    from instep.strategies.base import distribute as distribute
    from instep.strategies.central_storage import CentralStorageStrategy as CentralStorageStrategy
    from instep.strategies.default import get_replica_context as get_replica_context
    from instep.strategies.default import get_strategy as get_strategy
    from instep.strategies.default import has_strategy as has_strategy
    from instep.strategies.default import set_strategy as set_strategy
    from instep.strategies.extended import StrategyExtended as StrategyExtended
    from instep.strategies.factory import create_strategy as create_strategy
    from instep.strategies.mesh import MeshStrategy as MeshStrategy
    from instep.strategies.mirrored import MirroredStrategy as MirroredStrategy
    from instep.strategies.multi_worker import MultiWorkerMirroredStrategy as MultiWorkerMirroredStrategy
    from instep.strategies.one_device import OneDeviceStrategy as OneDeviceStrategy
    from instep.strategies.parameter_server import ParameterServerStrategy as ParameterServerStrategy
    from instep.strategies.tpu import DeviceAssignment as DeviceAssignment
    from instep.strategies.tpu import TPUStrategy as TPUStrategy
    from instep.variables.creation import variable_creator_scope as variable_creator_scope
    from instep.variables.moving_average import ExponentialMovingAverage as ExponentialMovingAverage
    from instep.variables.scopes import AUTO_REUSE as AUTO_REUSE
    from instep.variables.scopes import get_variable as get_variable
    from instep.variables.scopes import variable_scope as variable_scope
    from instep.variables.settings import VariableAggregation as VariableAggregation
    from instep.variables.settings import VariableSynchronization as VariableSynchronization
    from instep.variables.variable import MirroredVariable as MirroredVariable
    from instep.variables.variable import SyncOnReadVariable as SyncOnReadVariable
    from instep.variables.variable import Variable as Variable
    from instep.verification.report import VerificationError as VerificationError
    from instep.verification.runs import verify as verify

select_jax_backend()

__version__ = "0.1.0"

_SUBMODULES = (
    "callbacks",
    "cluster_resolver",
    "coordinator",
    "data",
    "dtensor",
    "estimator",
    "experimental",
    "layers",
    "partitioners",
    "testing",
    "tf",
    "zoo",
)
_EXPORTS = {
    "checkpoint.checkpoint": ("Checkpoint",),
    "cluster.devices": ("set_logical_cpus",),
    "cluster.progress": ("report_progress",),
    "cluster.spec": ("ClusterSpec",),
    "compat": (
        "CollectiveAllReduceStrategy",
        "DistributeConfig",
        "DistributedValues",
        "Monitor",
        "RunOptions",
        "TowerLocalVariable",
        "experimental_set_strategy",
        "get_tower_context",
    ),
    "compiler.function": ("function",),
    "data.distributed": ("DistributedDataset", "DistributedIterator"),
    "data.sources": ("InputContext", "InputOptions", "InputReplicationMode", "ValueContext"),
    "errors": (
        "CancelledError",
        "ClusterError",
        "InputError",
        "OutOfRangeError",
        "PeerError",
        "Preempted",
        "UnavailableError",
    ),
    "insight.planner": ("plan",),
    "replica.collectives": ("ReduceOp",),
    "replica.context": ("in_cross_replica_context",),
    "replica.gradients": ("value_and_grad",),
    "replica.losses": ("compute_average_loss", "scale_regularization_loss"),
    "replica.options": (
        "CommunicationImplementation",
        "CommunicationOptions",
        "CrossDeviceOps",
        "HierarchicalCopyAllReduce",
        "NcclAllReduce",
        "ReductionToOneDevice",
    ),
    "replica.replica_context": ("ReplicaContext",),
    "replica.sparse": ("IndexedSlices",),
    "replica.values": ("PerReplica",),
    "strategies.base": ("Strategy", "distribute"),
    "strategies.central_storage": ("CentralStorageStrategy",),
    "strategies.default": ("get_replica_context", "get_strategy", "has_strategy", "set_strategy"),
    "strategies.extended": ("StrategyExtended",),
    "strategies.factory": ("create_strategy",),
    "strategies.mesh": ("MeshStrategy",),
    "strategies.mirrored": ("MirroredStrategy",),
    "strategies.multi_worker": ("MultiWorkerMirroredStrategy",),
    "strategies.one_device": ("OneDeviceStrategy",),
    "strategies.parameter_server": ("ParameterServerStrategy",),
    "strategies.tpu": ("DeviceAssignment", "TPUStrategy"),
    "variables.creation": ("variable_creator_scope",),
    "variables.moving_average": ("ExponentialMovingAverage",),
    "variables.scopes": ("AUTO_REUSE", "get_variable", "variable_scope"),
    "variables.settings": ("VariableAggregation", "VariableSynchronization"),
    "variables.variable": ("MirroredVariable", "SyncOnReadVariable", "Variable"),
    "verification.report": ("VerificationError",),
    "verification.runs": ("verify",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
_WITHOUT_KERAS = (
    "cluster.devices",
    "cluster.progress",
    "cluster.spec",
    "cluster_resolver",
    "errors",
    "partitioners",
    "replica.options",
    "testing",
    "verification.report",
    "verification.runs",
)

__all__ = sorted([*_SUBMODULES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'instep' has no attribute {name!r}")
    home = _HOMES.get(name, name)
    module = importlib.import_module(f"instep.{home}")
    if home not in _WITHOUT_KERAS:
        # These add to other classes: the old spellings, and the layers that a saved model may name.
        for addition in ("compat", "layers"):
            importlib.import_module(f"instep.{addition}")
    globals()[name] = module if name in _SUBMODULES else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
