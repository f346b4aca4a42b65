"""The names that TensorFlow keeps under `tf.distribute.experimental`."""

from instep import coordinator, partitioners
from instep.compat import CollectiveAllReduceStrategy as MultiWorkerMirroredStrategy
from instep.compat import CollectiveCommunication, CollectiveHints
from instep.data.sources import ValueContext
from instep.replica.options import CommunicationImplementation, CommunicationOptions
from instep.strategies.central_storage import CentralStorageStrategy
from instep.strategies.parameter_server import ParameterServerStrategy
from instep.strategies.tpu import TPUStrategy

__all__ = [
    "CentralStorageStrategy",
    "CollectiveCommunication",
    "CollectiveHints",
    "CommunicationImplementation",
    "CommunicationOptions",
    "MultiWorkerMirroredStrategy",
    "ParameterServerStrategy",
    "TPUStrategy",
    "ValueContext",
    "coordinator",
    "partitioners",
]
