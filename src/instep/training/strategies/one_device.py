"""One replica on a named device."""

from instep.cluster.devices import Device, resolve_device
from instep.training.strategies.base import Strategy


class OneDeviceStrategy(Strategy):
    """Keep the variables and run the steps on `device`, such as "/gpu:1"."""

    _distributes_variables = False

    def __init__(self, device: str | Device) -> None:
        super().__init__()
        self._devices = [resolve_device(device)]
