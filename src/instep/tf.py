"""instep's names where TensorFlow has them: `from instep import tf` stands in for `import tensorflow as tf`.

It has the strategies, datasets, variables, layouts and Keras. It has no gradient tape, and of the operations on arrays
only `cast`.
"""

import functools
import types
from typing import Any, NamedTuple, NoReturn

import instep
from instep import data as _data
from instep import dtensor
from instep.base.adapters import keras_stand_ins
from instep.base.adapters.keras_legacy import add_reduction
from instep.base.errors import InputError
from instep.cluster.resources import usable_gpus
from instep.engine.function import function
from instep.state.sparse import IndexedSlices
from instep.state.variables.creation import variable_creator_scope
from instep.state.variables.settings import VariableAggregation, VariableSynchronization
from instep.state.variables.variable import Variable

import keras as _keras
import numpy as np

__all__ = [
    "IndexedSlices",
    "Variable",
    "VariableAggregation",
    "VariableSynchronization",
    "cast",
    "config",
    "data",
    "distribute",
    "errors",
    "estimator",
    "experimental",
    "function",
    "io",
    "keras",
    "name_scope",
    "nn",
    "random",
    "train",
    "variable_creator_scope",
]

__version__ = f"instep {instep.__version__}"

_TYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
# By the longest start of a path that is listed.
_REPAIRS = {
    "tf": "For operations on arrays, use keras.ops in a model or a step, and NumPy in a dataset.",
    "tf.GradientTape": "Use instep.value_and_grad(loss_fn, variables)(), which returns the loss and the gradients.",
    "tf.Module": "Use keras.layers.Layer.",
    "tf.TensorSpec": "Use jax.ShapeDtypeStruct, or leave it out.",
    "tf.compat": "Variable scopes are instep.variable_scope and instep.get_variable. There is no session or graph.",
    "tf.config": "jax.devices() lists the devices, and instep.set_logical_cpus(n) splits the CPU.",
    "tf.config.experimental.set_memory_growth": "Set XLA_PYTHON_CLIENT_PREALLOCATE=false in the environment.",
    "tf.data": "Use the methods of Dataset, such as from_files for CSV, or a dataset of TensorFlow itself.",
    "tf.device": "Use instep.OneDeviceStrategy(name).scope().",
    "tf.distribute": "The manual's migration page lists the names.",
    "tf.distribute.Server": "Run the script on the chief alone. ParameterServerStrategy starts the other processes.",
    "tf.errors": "instep raises ValueError for a bad value, and RuntimeError for a call in a wrong place.",
    "tf.get_logger": "Leave it out: instep logs nothing.",
    "tf.io": "Decode images with Pillow, and raw bytes with np.frombuffer. Dataset.from_files reads CSV.",
    "tf.print": "Use jax.debug.print.",
    "tf.random": "Use keras.random in a model or a step, and NumPy in a dataset.",
    "tf.saved_model": 'Use model.save("model.keras") and keras.models.load_model.',
    "tf.summary": "Use tensorboardX.SummaryWriter, or keras.callbacks.TensorBoard.",
    "tf.train": "Use instep.Checkpoint(directory, keep=3, **state), whose restore() takes the latest.",
}


class PhysicalDevice(NamedTuple):
    """A device's name, and "CPU" or "GPU"."""

    name: str
    device_type: str


def cast(x: Any, dtype: Any) -> Any:
    """`x` in another type. A NumPy array, as in a dataset, stays one."""
    return np.asarray(x).astype(dtype) if isinstance(x, np.ndarray | np.generic) else _keras.ops.cast(x, dtype)


def _list_physical_devices(device_type: str | None = None) -> list[PhysicalDevice]:
    """It does not start JAX, so a multi-worker strategy may follow."""
    counts = {"CPU": 1, "GPU": len(usable_gpus())}
    if device_type not in (None, *counts):
        raise InputError(f'list_physical_devices got {device_type!r}. Give "CPU" or "GPU", or call jax.devices().')
    kinds = [device_type] if device_type else counts
    return [PhysicalDevice(f"/physical_device:{kind}:{n}", kind) for kind in kinds for n in range(counts[kind])]


def _refuse(path: str) -> NoReturn:
    known = max((start for start in _REPAIRS if f"{path}.".startswith(f"{start}.")), key=len)
    raise AttributeError(f"instep has no {path}. {_REPAIRS[known]}")


class _Namespace(types.ModuleType):
    """Some of instep's names, and any others that are given."""

    def __init__(self, path: str, names: str = "", **others: Any) -> None:
        super().__init__(path)
        vars(self).update({name: getattr(instep, name) for name in names.split()}, **others)

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(f"{self.__name__}.{name}")


class _Overlay(types.ModuleType):
    """A module, with some names replaced."""

    def __init__(self, module: types.ModuleType, **own: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(own, __getattr__=functools.partial(getattr, module))


def __getattr__(name: str) -> str:
    """Types are their names."""
    return name if name in (*_TYPES, "string") else _refuse(f"tf.{name}")


add_reduction()
_OF_DATA = {name: getattr(_data, name) for name in _data.__all__}
_OF_KERAS = {
    place: _Overlay(getattr(_keras, place), **{name: keras_stand_ins.stand_in(name) for name in names})
    for place, names in keras_stand_ins.NAMES.items()
}
config = _Namespace(
    "tf.config",
    list_physical_devices=_list_physical_devices,
    experimental=_Namespace("tf.config.experimental", list_physical_devices=_list_physical_devices),
)
data = _Namespace("tf.data", **_OF_DATA, experimental=_Namespace("tf.data.experimental", **_OF_DATA))
distribute = _Namespace(
    "tf.distribute",
    """CrossDeviceOps DistributedDataset DistributedIterator DistributedValues HierarchicalCopyAllReduce InputContext
    InputOptions InputReplicationMode MirroredStrategy MultiWorkerMirroredStrategy NcclAllReduce OneDeviceStrategy
    ParameterServerStrategy ReduceOp ReductionToOneDevice ReplicaContext RunOptions Strategy StrategyExtended
    TPUStrategy cluster_resolver coordinator experimental experimental_set_strategy get_replica_context get_strategy
    has_strategy in_cross_replica_context""",
)
errors = _Namespace("tf.errors", "CancelledError OutOfRangeError UnavailableError")
estimator = instep.estimator
experimental = _Namespace("tf.experimental", dtensor=dtensor)
io = _Namespace(
    "tf.io",
    **{name: _OF_DATA[name] for name in _OF_DATA if name.endswith(("Feature", "_example", "_file"))},
    parse_single_example=_data.parse_example,
)
# Without TensorFlow, Keras's own names are the stand-ins already.
keras: Any = _keras if not keras_stand_ins.HAS_TENSORFLOW else _Overlay(_keras, **_OF_KERAS)
name_scope = _keras.name_scope
nn = _Namespace("tf.nn", "compute_average_loss scale_regularization_loss")
random = _Namespace("tf.random", set_seed=_keras.utils.set_random_seed)
train = _Namespace("tf.train", "ClusterSpec ExponentialMovingAverage")
