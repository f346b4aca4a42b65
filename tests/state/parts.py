"""What the tests of layouts share."""

import instep
from instep import dtensor

import keras
import numpy as np

U = dtensor.UNSHARDED


def grid(**axes):
    return dtensor.create_mesh(axes or {"x": 2, "y": 2})


def layout(*specs, mesh=None):
    return dtensor.Layout(list(specs), mesh or grid())


def piece_shapes(value):
    """The shapes that this worker's devices really hold."""
    array = value.value if isinstance(value, keras.Variable) else value
    return {shard.data.shape for shard in array.addressable_shards}


def bytes_on_a_device(variables):
    """The most that one device holds, read from the shards."""
    held = {}
    for shard in (shard for variable in variables for shard in variable.value.addressable_shards):
        held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return max(held.values())


def mlp(*widths, **options):
    names = [f"d{index + 1}" for index in range(len(widths) - 1)]
    dense = [keras.layers.Dense(n, "tanh", name=name, **options) for n, name in zip(widths[1:], names, strict=True)]
    return keras.Sequential([keras.Input(widths[:1]), *dense], name="mlp")


def rules(mesh, **layouts):
    """A LayoutMap. An underscore in a rule stands for any character."""
    found = dtensor.LayoutMap(mesh)
    found.update({rule.replace("_", "."): specs for rule, specs in layouts.items()})
    return found


def megatron(mesh):
    """The first layer is cut by columns, and the second by rows."""
    return instep.MeshStrategy(
        mesh, rules(mesh, d1_kernel=(None, "model"), d1_bias=("model",), d2_kernel=("model", None))
    )


def values(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)
