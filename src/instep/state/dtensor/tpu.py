"""Meshes of TPU cores."""

from collections.abc import Sequence

from instep.base.errors import InputError
from instep.cluster.devices import tpu_cores
from instep.state.dtensor.mesh import Mesh, check_axes, fit_shape, num_global_devices

from jax.experimental import mesh_utils


def initialize_tpu_system() -> None:
    """Join the slice's other hosts, which TF_CONFIG lists, and check that there is a TPU."""
    num_global_devices("TPU")
    tpu_cores()


def create_tpu_mesh(mesh_dim_names: Sequence[str], mesh_shape: Sequence[int], mesh_name: str = "") -> Mesh:
    """A mesh of all TPU cores, ordered so that each axis follows the slice's links and the last has the fastest."""
    names = check_axes(mesh_dim_names)
    if len(names) != len(mesh_shape):
        raise InputError(
            f"The mesh has the axes {list(names)} and the shape {list(mesh_shape)}. Give a length for each."
        )
    initialize_tpu_system()
    cores = tpu_cores()
    shape = fit_shape(dict(zip(names, mesh_shape, strict=True)), len(cores))
    return Mesh.of_devices(
        mesh_utils.create_device_mesh(shape, cores, allow_split_physical_axes=True), names, mesh_name
    )
