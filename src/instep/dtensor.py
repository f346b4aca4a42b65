"""Meshes of devices, and layouts that say how an array or a Keras weight is cut over one."""

from instep.state.dtensor.arrays import (
    call_with_layout,
    check_layout,
    copy_to_mesh,
    fetch_layout,
    is_dtensor,
    pack,
    relayout,
    unpack,
)
from instep.state.dtensor.keras_classes import with_layout
from instep.state.dtensor.layout import MATCH, UNSHARDED, Layout
from instep.state.dtensor.layout_map import LayoutMap
from instep.state.dtensor.mesh import Mesh, create_mesh, num_global_devices, num_local_devices
from instep.state.dtensor.tpu import create_tpu_mesh, initialize_tpu_system
from instep.state.dtensor.variable import DVariable

__all__ = [
    "MATCH",
    "UNSHARDED",
    "DVariable",
    "Layout",
    "LayoutMap",
    "Mesh",
    "call_with_layout",
    "check_layout",
    "copy_to_mesh",
    "create_mesh",
    "create_tpu_mesh",
    "fetch_layout",
    "initialize_tpu_system",
    "is_dtensor",
    "num_global_devices",
    "num_local_devices",
    "pack",
    "relayout",
    "unpack",
    "with_layout",
]
