"""Meshes, layouts, and the arrays and variables that lie on them."""

import pickle

import instep
from instep import dtensor
from instep.dtensor import MATCH, Layout, Mesh
from instep.state.dtensor import tpu
from state.parts import U, grid, layout, piece_shapes, values

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same

NAMES = [f"/job:localhost/replica:0/task:0/device:CPU:{index}" for index in range(4)]


def test_a_mesh_from_ids_equals_one_from_lengths():
    ids = np.arange(4).reshape(2, 2)
    meshes = [Mesh(["X", "Y"], ids), Mesh(["X", "Y"], ids, [0, 1, 2, 3], NAMES, "m"), grid(X=2, Y=-1)]
    assert len(set(meshes)) == 1
    assert meshes[1].to_string() == f"m|X=2,Y=2|0,1,2,3|0,1,2,3|{','.join(NAMES)}"
    assert (meshes[0].shape(), meshes[0].dim_size("Y"), meshes[0].device_type()) == ([2, 2], 2, "CPU")
    assert Mesh(["X", "Y"], ids.T) != meshes[0]
    assert (dtensor.create_mesh().dim_names, dtensor.num_global_devices("CPU")) == (["x"], 4)


def test_layouts_compare_by_value_and_survive_their_string():
    mesh = dtensor.create_mesh([("X", 2), ("Y", 1)], "named", ["CPU:3", "CPU:1"])
    made = [Layout.replicated(mesh, 2), Layout.batch_sharded(mesh, "X", 2), Layout.inner_sharded(mesh, "X", 2)]
    assert made == [Layout(specs, mesh) for specs in ([U, U], ["X", U], [U, "X"])]
    assert made[1].to_string() == f"sharding_specs:X,unsharded, mesh:named|X=2,Y=1|3,1|3,1|{NAMES[3]},{NAMES[1]}"
    for own in [*made, Layout([], mesh)]:
        assert Layout.from_string(own.to_string()) == pickle.loads(pickle.dumps(own)) == own


@pytest.mark.parametrize(
    ("specs", "pieces"),
    [
        ((U, U), [[[0, 1], [2, 3]]] * 4),
        (("x", U), [[[0, 1]], [[0, 1]], [[2, 3]], [[2, 3]]]),
        ((U, "y"), [[[0], [2]], [[1], [3]]] * 2),
        (("x", "y"), [[[0]], [[1]], [[2]], [[3]]]),
        (("y", "x"), [[[0]], [[2]], [[1]], [[3]]]),
    ],
)
def test_pack_and_unpack_follow_the_order_of_the_mesh(specs, pieces):
    for mesh in (grid(), dtensor.create_mesh({"x": 2, "y": 2}, devices=NAMES[::-1])):
        own = layout(*specs, mesh=mesh)
        assert [piece.tolist() for piece in dtensor.unpack(dtensor.copy_to_mesh([[0, 1], [2, 3]], own))] == pieces
        packed = dtensor.pack(pieces, own)
        assert (dtensor.fetch_layout(packed), np.asarray(packed).tolist()) == (own, [[0, 1], [2, 3]])


def test_relayout_keeps_values_and_matches_dimensions():
    rows = dtensor.relayout(values(4, 4), layout("x", U))
    for move in (dtensor.relayout, instep.function(dtensor.relayout)):
        both = move(rows, layout(MATCH, "y"))
        assert dtensor.fetch_layout(both) == layout("x", "y")
        assert_same(both, values(4, 4))
    line = dtensor.create_mesh({"z": 2}, devices=NAMES[2:])
    assert piece_shapes(dtensor.relayout(both, layout(U, "z", mesh=line))) == {(4, 2)}


def test_layouts_propagate_through_operations():
    product = dtensor.relayout(values(4, 2), layout("x", U)) @ dtensor.relayout(values(2, 4), layout(U, "y"))
    dtensor.check_layout(product, layout("x", "y"))
    dtensor.check_layout(keras.ops.sum(product, axis=0), layout("y"))
    assert_same(product + values(4, 4), values(4, 2) @ values(2, 4) + values(4, 4))


def test_a_dvariable_keeps_its_layout():
    variable = dtensor.DVariable(dtensor.call_with_layout(jnp.ones, layout("x", "y"), (4, 4)), name="v")
    add = instep.function(lambda: variable.assign_add(dtensor.relayout(values(4, 4), layout("y", U))))
    for change in (lambda: variable.assign(values(4, 4)), add, add, lambda: variable.assign_sub(1.0)):
        change()
        assert (variable.layout, piece_shapes(variable)) == (layout("x", "y"), {(2, 2)})
    assert isinstance(variable, dtensor.DVariable)
    assert_same(variable.numpy(), 3 * values(4, 4) - 1)
    assert piece_shapes(dtensor.DVariable("ones", shape=(4, 2), layout=layout("x", U))) == {(2, 2)}


def test_a_tpu_mesh_needs_a_tpu(monkeypatch):
    for start in (dtensor.initialize_tpu_system, lambda: dtensor.create_tpu_mesh(["x"], [4], "tpu")):
        with pytest.raises(ValueError, match="There is no TPU"):
            start()
    monkeypatch.setattr(tpu, "tpu_cores", jax.devices)
    assert dtensor.create_tpu_mesh(["x", "y"], [2, -1], "tpu") == grid()


def on_two_meshes():
    line = dtensor.create_mesh({"z": 2}, devices=NAMES[:2])
    return dtensor.relayout(values(2, 2), layout("x", U)), dtensor.relayout(values(2, 2), layout("z", U, mesh=line))


def on_two_shapes_of_mesh():
    return on_two_meshes()[0], dtensor.relayout(values(4, 2), layout("z", U, mesh=grid(z=4)))[:2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: grid(x=4, y=2), r"needs 8 devices, and there are 4.*\{'x': 2, 'y': 2\}"),
        (lambda: grid(x=3), r"cannot use all 4 devices.*\{'x': 4\}"),
        (lambda: grid(x=-1, y=-1), "one may be -1"),
        (lambda: dtensor.create_mesh([("x", 2), ("x", 2)]), '"x" is repeated'),
        (lambda: dtensor.create_mesh(device_type="GPU"), "There is no GPU"),
        (lambda: Mesh(["x"], np.arange(6)), "needs 6 devices"),
        (lambda: Mesh(["x"], [[0, 1]]), "1 dimension"),
        (lambda: Mesh(["x"], [0, 1], [0]), "This worker has the ids"),
        (lambda: Layout.from_string("sharding_specs:x, mesh:|x=2|0|0|CPU:0"), "is no mesh"),
        (lambda: layout("x", "z"), r"\"z\", which the mesh lacks.*\['x', 'y'\]"),
        (lambda: layout("x", "x"), r"\"x\" twice.*\['x', 'y'\]"),
        (
            lambda: dtensor.relayout(values(3, 4), layout("x", U)),
            r"\(3, 4\).*\(2 devices\).*\['unsharded', 'x'\], or 3",
        ),
        (lambda: dtensor.relayout(values(4), layout("x", U)), r"\(4,\).*2 dimension.*\['x'\]"),
        (lambda: dtensor.DVariable(values(3), "v", layout=layout("x", U)), r"v has shape \(3,\)"),
        (lambda: dtensor.DVariable(values(3)), "needs a layout"),
        (lambda: dtensor.fetch_layout(jnp.ones(2)), "lies on no mesh"),
        (lambda: dtensor.check_layout(on_two_meshes()[0], layout(U, U)), "Change it with"),
        (lambda: dtensor.pack([[0], [1], [2], [2]], layout("x")), "pieces 0 and 1 copies"),
        (lambda: dtensor.pack([[0]] * 3, layout("x")), "3 pieces for 4"),
        (lambda: dtensor.pack([[0], [0], [0], [0.0]], layout("x")), "int32.*float32"),
        (lambda: dtensor.pack([[[0]]] * 4, layout("x")), "1 dimension"),
        (lambda: jnp.add(*on_two_meshes()), r"two meshes.*\(2, 2\).*x=2, y=2.*z=2.*relayout"),
        (lambda: instep.function(jnp.add)(*on_two_meshes()), "two meshes"),
        (lambda: instep.function(jnp.add)(*on_two_shapes_of_mesh()), "two meshes"),
        (lambda: jnp.add(*on_two_shapes_of_mesh()), "two meshes"),
    ],
)
def test_a_mistake_is_named_with_its_repair(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize("specs", [[None], [("x", None)], "x"])
def test_a_spec_is_an_axis_name(specs):
    with pytest.raises(TypeError, match="UNSHARDED"):
        Layout(specs, grid())


@pytest.mark.parametrize(
    ("groups", "x_specs", "kernel_specs"),
    [
        (1, (U, "x", U), (U, U, "y")),
        (1, (U, U, "x"), ("y", U, U)),
        (2, ("x", U, "y"), (U, U, "y")),
        (4, ("x", U, U), (U, U, U)),
    ],
)
def test_convolutions_that_xla_partitions_wrongly_come_out_right(groups, x_specs, kernel_specs):
    def convolve(x, kernel):
        return (
            jax.lax.conv_general_dilated(x, kernel, [1], "VALID", None, None, ("NHC", "HIO", "NHC"), groups) ** 2
        ).sum()

    both = jax.jit(jax.value_and_grad(convolve, (0, 1)))
    x, kernel = np.sin(values(4, 6, 4)), np.cos(values(2, 4 // groups, 4))
    found = both(dtensor.relayout(x, layout(*x_specs)), dtensor.relayout(kernel, layout(*kernel_specs)))
    assert_same(found, both(x, kernel))


@pytest.mark.parametrize("shape", [(8,), (8, 3)])
def test_the_gradient_of_an_embedding_over_uneven_rows_comes_out_right(shape):
    slopes = jax.jit(jax.grad(lambda table, ids, weights: (table[ids[:7]] * (weights[:7] + 1)).sum()))
    arrays = values(*shape).astype("int32") % 5, values(*shape, 2)
    by_rows = [dtensor.relayout(array, Layout.batch_sharded(grid(), "x", array.ndim)) for array in arrays]
    assert_same(slopes(values(6, 2), *by_rows), slopes(values(6, 2), *arrays))


def test_a_custom_loop_convolves_on_a_mesh():
    strategy, x = instep.MeshStrategy(grid(batch=2, model=2)), np.sin(values(4, 10, 10, 2))
    with strategy.scope():
        model = keras.Sequential([keras.Input((10, 10, 2)), keras.layers.Conv2D(2, 3), keras.layers.DepthwiseConv2D(2)])
    slopes = instep.value_and_grad(lambda x: (model(x) ** 2).sum(), model.weights)
    found = instep.function(lambda x: strategy.reduce("mean", strategy.run(lambda x: slopes(x)[1], (x,)), None))
    stock = keras.models.clone_model(model)
    expected = jax.grad(lambda weights: (stock.stateless_call(weights, [], x)[0] ** 2).sum())(model.get_weights())
    assert_same(found(next(iter(strategy.distribute_dataset([x])))), expected)
