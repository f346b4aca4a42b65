"""One replica on each of this process's devices."""

from collections.abc import Iterable, Sequence

from instep.base.errors import InputError
from instep.cluster.detection import is_one_of_several
from instep.cluster.devices import Device, resolve_devices
from instep.state.options import CrossDeviceOps, OuterSteps
from instep.state.parallelism import Parallelism
from instep.training.strategies.base import Strategy


class MirroredStrategy(Strategy):
    """Copy the variables to several local devices, and split each batch between them.

    Args:
        devices: Names such as "GPU:0", or JAX devices, in replica order. By default, every local accelerator, or
            else every CPU device (see `set_logical_cpus`).
        cross_device_ops: How gradients share buckets, such as `NcclAllReduce(num_packs=2)`. By default they leave in
            several, during the backward pass.
        batch_statistics: "global" normalises over the whole batch, as one device does. "replica" normalises each
            replica's rows by themselves, which saves communication.
        shard: "none" gives each replica a whole copy of all state. With "optimizer" each keeps only its piece of the
            optimizer's state, and with "parameters" of the weights too.
        tensor: So many devices divide each layer's work. The layouts are found from the model.
        pipeline: So many stages each hold some of the layers, and pass micro-batches on.
        context: So many devices divide each sequence.
        expert: So many devices divide the experts of each mixture. One replica has the product of these four.
        split_points: The names of the layers with which the later stages begin. By default their costs are balanced.
        parallel: "auto" has the planner choose, at the first training step, those of these options that are not given.
        shard_group: Shard within groups of so many replicas, and give each group a whole copy. By default, one group.
        micro_batch: Run a step in slices of at most so many rows on each replica. It still equals the whole batch.
        remat: Keep few activations, and compute the others again in the backward pass, block by block.
        gradient_dtype: With "bfloat16", gradients travel in that type. That halves the traffic, and rounds them.
        sync_every: DiLoCo, for slow links. In `fit`, each worker takes so many steps on its own rows, and an outer
            step then combines their changes. The numbers differ from one device's.
        outer_learning_rate: That step's, by default 1.
        outer_momentum: Its Nesterov momentum. By default it rises from 0 to 0.6, by 0.1 with each such step.
    """

    def __init__(
        self,
        devices: Iterable[str | Device] | None = None,
        cross_device_ops: CrossDeviceOps | None = None,
        *,
        batch_statistics: str = "global",
        shard: str = "none",
        tensor: int = 1,
        pipeline: int = 1,
        context: int = 1,
        expert: int = 1,
        split_points: Sequence[str] | None = None,
        parallel: str | None = None,
        shard_group: int | None = None,
        micro_batch: int | None = None,
        remat: bool = False,
        gradient_dtype: str | None = None,
        sync_every: int | None = None,
        outer_learning_rate: float | None = None,
        outer_momentum: float | None = None,
    ) -> None:
        if cross_device_ops is not None and not isinstance(cross_device_ops, CrossDeviceOps):
            raise InputError(f"cross_device_ops is {cross_device_ops!r}. Give instep.NcclAllReduce(), or None.")
        bucketing = None if cross_device_ops is None else cross_device_ops.bucketing
        super().__init__(
            bucketing=bucketing,
            batch_statistics=batch_statistics,
            gradient_dtype=gradient_dtype,
            outer_steps=OuterSteps.of(sync_every, outer_learning_rate, outer_momentum),
            parallelism=Parallelism(
                shard, tensor, shard_group, micro_batch, remat, pipeline, context, expert, split_points, parallel
            ),
        )
        self._divide(resolve_devices(devices))
        if devices is None and is_one_of_several():
            raise InputError(
                "This process is one of several workers, and MirroredStrategy does not span workers, so each would "
                "train a separate model. Use instep.create_strategy() to train one together. If separate models are "
                'meant, list the devices, as in MirroredStrategy(["GPU:0"]).'
            )
