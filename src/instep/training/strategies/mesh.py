"""Data and tensor parallelism on one mesh."""

from collections.abc import Sequence

from instep.base.errors import InputError
from instep.cluster import job
from instep.cluster.detection import find_cluster
from instep.state.dtensor.layout_map import LayoutMap
from instep.state.dtensor.mapping import Mapped, other_mesh
from instep.state.dtensor.mesh import Mesh
from instep.state.mesh import DeviceMesh
from instep.state.parallelism import Parallelism
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding.sharded_state import ShardedState
from instep.training.strategies.base import Strategy


class MeshStrategy(Strategy):
    """Split each batch along one axis of a mesh, and the weights as a `LayoutMap` says.

    A replica is the devices at one position along the batch axis.

    Args:
        mesh: From `dtensor.create_mesh`. It may span workers.
        layout_map: The layouts of the weights. Those that it leaves out are replicated.
        batch_dim: The axis that splits the batches, or several. With None, all devices work on every row.
        shard: As for `MirroredStrategy`, as are `micro_batch`, `remat` and `gradient_dtype`. The batch axis cuts each
            block further.
    """

    def __init__(
        self,
        mesh: Mesh,
        layout_map: LayoutMap | None = None,
        batch_dim: str | Sequence[str] | None = "batch",
        *,
        shard: str = "none",
        micro_batch: int | None = None,
        remat: bool = False,
        gradient_dtype: str | None = None,
    ) -> None:
        if not isinstance(mesh, Mesh) or not isinstance(layout_map, LayoutMap | None):
            raise InputError(
                f"MeshStrategy got a {type(mesh).__name__} and a {type(layout_map).__name__}. Give it the result of "
                "instep.dtensor.create_mesh, and an instep.dtensor.LayoutMap or None."
            )
        axes = list(batch_dim) if isinstance(batch_dim, tuple | list) else [] if batch_dim is None else [str(batch_dim)]
        if len(set(axes)) < len(axes) or not all(axis in mesh for axis in axes):
            raise InputError(
                f"batch_dim is {batch_dim!r}, and the mesh has the axes {dict(mesh.jax_mesh.shape)}. Name the one that "
                f'splits the batches, as in batch_dim="{mesh.dim_names[0]}", or give None for none.'
            )
        self.mesh, self.batch_dim = mesh, batch_dim
        self.layout_map = LayoutMap(mesh) if layout_map is None else layout_map
        for rule, layout in self.layout_map.items():
            if layout.mesh != mesh:
                raise other_mesh(rule, layout, mesh)
        spans_workers = mesh.num_local_devices() < mesh.size
        super().__init__(
            cluster_resolver=find_cluster() if spans_workers else None,
            gradient_dtype=gradient_dtype,
            parallelism=Parallelism(shard, micro_batch=micro_batch, remat=remat),
        )
        self._mesh = DeviceMesh(mesh.jax_mesh, axes)
        self._devices, self._workers = self._mesh.leaders, job.workers() if spans_workers else self._workers

    def _lay_out(self, group: ReplicaGroup) -> None:
        shard = self._parallelism.shard
        group.policy = Mapped(
            self.layout_map, self.mesh, state=None if shard == "none" else ShardedState(self._parallelism, group.mesh)
        )

    def __repr__(self) -> str:
        axes = ", ".join(f"{axis}={size}" for axis, size in self.mesh.jax_mesh.shape.items())
        return f"MeshStrategy({axes}{self._parallelism})"
