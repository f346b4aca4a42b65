"""One replica on a named device."""

from instep.cluster.devices import Device, resolve_device
from instep.state.parallelism import Parallelism
from instep.training.strategies.base import Strategy


class OneDeviceStrategy(Strategy):
    """Keep the variables and run the steps on `device`, such as "/gpu:1". The options are `MirroredStrategy`'s."""

    _distributes_variables = False

    def __init__(self, device: str | Device, *, micro_batch: int | None = None, remat: bool = False) -> None:
        super().__init__(parallelism=Parallelism(micro_batch=micro_batch, remat=remat))
        self._devices = [resolve_device(device)]
