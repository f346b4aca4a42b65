"""What a strategy tells the Keras loop."""

import dataclasses
from dataclasses import dataclass

from instep.cluster.devices import Device
from instep.cluster.peers import Peers
from instep.errors import InputError
from instep.replica.options import Packing
from instep.replica.placement import Placement
from instep.sharding.arrangement import PLAIN, Arrangement


@dataclass(frozen=True)
class Replication:
    """The replicas, the workers that hold them, and how they combine their work."""

    placement: Placement
    peers: Peers
    packing: Packing
    batch_statistics: str
    home: Device | None = None  # the device of the variables, unless every replica has a copy
    arrangement: Arrangement = PLAIN

    def alone(self) -> "Replication":
        """This worker's part, for work that the others do not join."""
        return dataclasses.replace(self, placement=self.placement.local, peers=Peers())


def check_batch_statistics(value: str) -> str:
    """The value, if it is one of the two."""
    if value not in ("global", "replica"):
        raise InputError(
            f'batch_statistics is {value!r}. Use "global" for the numbers of one device, or "replica" to normalise '
            "each replica's rows by themselves."
        )
    return value
