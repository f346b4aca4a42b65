"""instep's names where TensorFlow has them: `from instep import tf` stands in for `import tensorflow as tf`.

It has the strategies, datasets, variables, layouts and Keras. It has no operations on arrays, and no gradient tape.
"""

import types
from typing import Any, NoReturn

import instep
from instep import data, dtensor
from instep.compiler.function import function
from instep.replica.sparse import IndexedSlices
from instep.variables.creation import variable_creator_scope
from instep.variables.settings import VariableAggregation, VariableSynchronization
from instep.variables.variable import Variable

import keras

__all__ = [
    "IndexedSlices",
    "Variable",
    "VariableAggregation",
    "VariableSynchronization",
    "data",
    "distribute",
    "errors",
    "estimator",
    "experimental",
    "function",
    "keras",
    "name_scope",
    "nn",
    "train",
    "variable_creator_scope",
]

_REPAIRS = {
    "tf.GradientTape": "Use instep.value_and_grad(loss_fn, variables)(), which returns the loss and the gradients.",
    "tf.Module": "Use keras.layers.Layer.",
    "tf.config": "jax.devices() lists the devices, and instep.set_logical_cpus(n) splits the CPU.",
    "tf.distribute.Server": "Run the script on the chief alone. ParameterServerStrategy starts the other processes.",
    "tf.print": "Use jax.debug.print.",
    "tf.random": "Use keras.random, and keras.utils.set_random_seed.",
    "tf.saved_model": 'Use model.save("model.keras") and keras.models.load_model.',
    "tf.train.Checkpoint": "Use instep.Checkpoint(directory, **state).",
    "tf.train.CheckpointManager": "Use instep.Checkpoint(directory, keep=3, **state).",
}


def _refuse(path: str) -> NoReturn:
    usual = "For operations on arrays, use keras.ops in a model or a step, and NumPy in a dataset. Types are strings."
    raise AttributeError(f"instep has no {path}. {_REPAIRS.get(path, usual)}")


class _Namespace(types.ModuleType):
    """Some of instep's names, and any others that are given."""

    def __init__(self, path: str, names: str = "", **others: Any) -> None:
        super().__init__(path)
        vars(self).update({name: getattr(instep, name) for name in names.split()}, **others)

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(f"{self.__name__}.{name}")


def __getattr__(name: str) -> NoReturn:
    _refuse(f"tf.{name}")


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
name_scope = keras.name_scope
nn = _Namespace("tf.nn", "compute_average_loss scale_regularization_loss")
train = _Namespace("tf.train", "ClusterSpec ExponentialMovingAverage")
