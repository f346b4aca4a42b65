"""The names that TensorFlow keeps under `tf.distribute.experimental`."""

from instep import coordinator, partitioners
from instep.compat.aliases import CollectiveAllReduceStrategy as MultiWorkerMirroredStrategy
from instep.compat.aliases import CollectiveCommunication, CollectiveHints
from instep.servers.strategy import ParameterServerStrategy
from instep.state.options import CommunicationImplementation, CommunicationOptions
from instep.training.input.sources import ValueContext
from instep.training.strategies.central_storage import CentralStorageStrategy
from instep.training.strategies.tpu import TPUStrategy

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
