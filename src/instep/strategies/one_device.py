"""One replica on a named device."""

from collections.abc import Sequence

from instep.cluster.devices import Device, resolve_device
from instep.strategies.base import Strategy


class OneDeviceStrategy(Strategy):
    """Keep the variables and run the steps on `device`, such as "/gpu:1"."""

    _distributes_variables = False

    def __init__(self, device: str | Device) -> None:
        super().__init__()
        self._device = resolve_device(device)

    @property
    def _devices(self) -> Sequence[Device]:
        return [self._device]
