"""One copy of the variables, on a device of its own."""

from collections.abc import Iterable

from instep.cluster.devices import Device, resolve_device, resolve_devices
from instep.state.parallelism import Parallelism
from instep.training.strategies.base import Strategy


class CentralStorageStrategy(Strategy):
    """Keep the variables and the optimizer's state on one device, update them there, and compute on several.

    Args:
        compute_devices: The replicas' devices, as for `MirroredStrategy`.
        parameter_device: By default the compute device if there is only one, and otherwise the CPU.
        batch_statistics: "global" or "replica", as for `MirroredStrategy`, as are `micro_batch`, `remat` and
            `gradient_dtype`.
    """

    def __init__(
        self,
        compute_devices: Iterable[str | Device] | None = None,
        parameter_device: str | Device | None = None,
        *,
        batch_statistics: str = "global",
        micro_batch: int | None = None,
        remat: bool = False,
        gradient_dtype: str | None = None,
    ) -> None:
        devices = self._devices = resolve_devices(compute_devices)
        if parameter_device is None:
            parameter_device = "CPU:0" if devices[1:] else devices[0]
        super().__init__(
            batch_statistics=batch_statistics,
            gradient_dtype=gradient_dtype,
            parallelism=Parallelism(micro_batch=micro_batch, remat=remat),
            home=resolve_device(parameter_device),
        )
