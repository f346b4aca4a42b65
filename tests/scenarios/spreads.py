"""The kinds of sharding that the scenarios run under. Stock Keras's process never imports this."""

import instep
from instep import dtensor
from instep.state.dtensor.variable import OnMesh


class _LastDimension(OnMesh):
    """As a LayoutMap with a rule for each weight of any model, on the last dimension that the model axis divides."""

    def __init__(self, mesh):
        self._mesh = mesh

    def sharding_for(self, variable):
        specs = [dtensor.UNSHARDED] * len(variable.shape)
        for dimension in [d for d, size in enumerate(variable.shape) if not size % self._mesh.dim_size("model")][-1:]:
            specs[dimension] = "model"
        return dtensor.Layout(specs, self._mesh).sharding_for(variable.shape)


class _TensorParallel(instep.MeshStrategy):
    def _lay_out(self, group):
        super()._lay_out(group)
        group.policy = _LastDimension(self.mesh)


def spread(kind, devices=None):
    """A strategy over that many local devices, or else over the job. "mesh" has a batch axis if there is room."""
    names = devices and [f"CPU:{index}" for index in range(devices)]
    if kind == "mesh":
        count = devices or dtensor.num_global_devices()
        return _TensorParallel(dtensor.create_mesh({"batch": 2 if count == 4 else 1, "model": -1}, devices=names))
    options = {"shard": "parameters", "tensor": 2, "remat": True} if kind == "tensor" else {"shard": kind}
    return instep.MirroredStrategy(names, **options) if names else instep.create_strategy(**options)
