"""The passes work on the data axes of any mesh."""

import itertools
import re

import instep
from engine.parts import collectives, compiled_programs, loop, twins
from instep import dtensor
from instep.engine.kernels import onednn

import jax.numpy as jnp
import keras
import pytest
from helpers import assert_same, mirrored
from keras import layers
from scenarios.parts import labels, normal
from state.parts import grid, piece_shapes, rules

MEGATRON = {"d1_kernel": (None, "model"), "d1_bias": ("model",), "d2_kernel": ("model", None)}


def convolutional():
    stack = [layers.Conv2D(4, 3, name="c"), layers.Flatten(), layers.Dense(8, "tanh", name="d1")]
    return keras.Sequential([keras.Input((5, 5, 2)), *stack, layers.Dense(2, name="d2")]), keras.optimizers.SGD(
        0.1, 0.9
    )


def by_fit(strategy, model, optimizer, batch):
    model.compile(optimizer, "mse")
    model.train_on_batch(*batch)


def by_run(strategy, model, optimizer, batch):
    loop(
        strategy, instep.function, model, optimizer, lambda x, y: keras.losses.MeanSquaredError()(y, model(x)), [batch]
    )


def by_function(strategy, model, optimizer, batch):
    @instep.function
    def step(x, y):
        _, grads = instep.value_and_grad(lambda: jnp.mean((model(x) - y) ** 2), model.trainable_variables)()
        optimizer.apply(grads, model.trainable_variables)

    step(*next(iter(strategy.distribute_dataset([batch]))))


@pytest.fixture
def trained(monkeypatch):
    """One step, which must equal stock Keras's. Gives the model and the compiled program."""
    programs = compiled_programs(monkeypatch)

    def train(strategy, make, batch, way=by_fit):
        model, optimizer, stock, stock_optimizer = twins(strategy, make)
        way(strategy, model, optimizer, batch)
        by_fit(None, stock, stock_optimizer, batch)
        assert_same(model.get_weights(), stock.get_weights())
        return model, programs[-1]

    return train


def on_mesh(mesh, batch_dim="batch", **layouts):
    return instep.MeshStrategy(mesh, rules(mesh, **layouts), batch_dim)


def along_the_batch_axis(program):
    """On a 2 x 2 mesh, the collective of each buffer that travels between devices 0 and 2."""
    groups = r"replica_groups=(?:\{\{0,2\}|\[2,2\]<=\[2,2\]T|mesh\S+ \{'(?:axis_0|batch)'\})"
    found = re.findall(rf" (all-reduce|all-gather|reduce-scatter)\(([^)]*)\).*{groups}", program.as_text())
    return [kind for kind, buffers in found for _ in buffers.split(",")]


def kernels(program):
    return len(re.findall(r'custom_call_target="instep_onednn', program.as_text()))


IMAGES = normal(8, 5, 5, 2), normal(8, 2)


@pytest.mark.parametrize("way", [by_fit, by_run, by_function])
def test_a_mesh_without_model_axes_has_the_program_of_a_mirrored_strategy(trained, way):
    strategies = (
        mirrored(4),
        on_mesh(grid(batch=4, model=1), **MEGATRON),
        on_mesh(grid(hosts=2, cards=2), ("hosts", "cards")),
    )
    programs = [trained(strategy, convolutional, IMAGES, way)[1] for strategy in strategies]
    assert [(collectives(own), kernels(own)) for own in programs] == [(["all-reduce"], 2 * bool(onednn.library()))] * 3


@pytest.mark.parametrize("way", [by_fit, by_run, by_function])
def test_gradients_share_a_bucket_along_the_batch_axis_and_kernels_run_on_blocks(trained, way):
    _, program = trained(on_mesh(grid(batch=2, model=2), **MEGATRON), convolutional, IMAGES, way)
    assert along_the_batch_axis(program) == ["all-reduce"]
    assert collectives(program) == ["all-reduce"] * 3  # The model axis takes one each way.
    assert kernels(program) == 2 * bool(onednn.library())
    assert "f32[36,8]" not in program.as_text()  # No device has the first dense kernel or its gradient whole.


def test_large_products_use_the_kernel_on_both_axes(trained):
    def wide():
        stack = [layers.Dense(1024, "tanh", name="d1"), layers.Dense(512, name="d2")]
        return keras.Sequential([keras.Input((512,)), *stack]), keras.optimizers.SGD(1.0)

    _, program = trained(on_mesh(grid(batch=2, model=2), **MEGATRON), wide, (normal(1024, 512), normal(1024, 512)))
    assert (collectives(program), kernels(program)) == (["all-reduce"] * 2, 5 * bool(onednn.library()))


@pytest.mark.parametrize("table", [("model", None), (None, "model"), (("model", "batch"), None)])
def test_a_cut_embedding_table_joins_the_bucket(trained, table):
    def embedding():
        stack = [layers.Embedding(20, 6, name="e"), layers.GlobalAveragePooling1D(), layers.Dense(2)]
        return keras.Sequential([keras.Input((3,), dtype="int32"), *stack]), keras.optimizers.SGD(1.0)

    _, program = trained(
        on_mesh(grid(batch=2, model=2), e_embeddings=table), embedding, (labels(20, 8, 3), normal(8, 2))
    )
    assert along_the_batch_axis(program).count("all-reduce") == 1
    assert "f32[20,6]" not in program.as_text()


@pytest.mark.parametrize("way", [by_fit, by_run])
@pytest.mark.parametrize(
    ("kernel", "piece"),
    [(("batch", "model"), (18, 4)), ((None, ("model", "batch")), (36, 2)), ((("batch", "model"), None), (9, 8))],
)
def test_weights_may_be_cut_along_the_batch_axis_too(trained, way, kernel, piece):
    model, program = trained(on_mesh(grid(batch=2, model=2), d1_kernel=kernel), convolutional, IMAGES, way)
    assert piece_shapes(model.weights[2]) == {piece}
    assert {"all-gather", "reduce-scatter"} <= set(along_the_batch_axis(program))


def test_a_recurrent_layer_sums_once_along_the_batch_axis(trained):
    def recurrent():
        return keras.Sequential([keras.Input((3, 2)), layers.GRU(4, name="r")]), keras.optimizers.SGD(1.0)

    strategy = on_mesh(grid(batch=2, model=2), **{"r/.*/kernel": (None, "model")})
    assert along_the_batch_axis(trained(strategy, recurrent, (normal(6, 3, 2), normal(6, 4)))[1]) == ["all-reduce"]


def test_a_scatter_in_a_branch_is_partitioned_safely():
    def by_diagonal(model, optimizer, batch):
        model.compile(optimizer, lambda y, found: -jnp.diagonal(keras.ops.log_softmax(found @ y.T)))
        model.train_on_batch(*batch)

    strategy = on_mesh(grid(batch=2, model=2))
    *own, stock, stock_optimizer = twins(strategy, convolutional)
    for each in (own, (stock, stock_optimizer)):
        by_diagonal(*each, (normal(7, 5, 5, 2), normal(7, 2)))
    assert_same(own[0].get_weights(), stock.get_weights())


def test_a_row_of_an_uneven_batch_may_be_assigned():
    def assigned(w, x):
        return ((x @ w).at[0].set(w[0]) ** 2).sum()

    mesh, w, x = grid(batch=2, model=2), normal(8, 8), normal(7, 8)
    laid_out = dtensor.relayout(w, dtensor.Layout(["model", "batch"], mesh))
    found = instep.function(assigned)(laid_out, *instep.MeshStrategy(mesh).distribute_dataset([x]))
    assert_same(found, (w[0] ** 2).sum() + ((x[1:] @ w) ** 2).sum())


def test_rows_keep_their_order_along_several_batch_axes():
    strategy = instep.MeshStrategy(grid(), batch_dim=("y", "x"))
    (batch,) = strategy.distribute_dataset([jnp.arange(9)])
    assert instep.function(jnp.cumsum)(batch).tolist() == [0, 1, 3, 6, 10, 15, 21, 28, 36]


def test_a_dimension_that_several_axes_cut():
    mesh, values = grid(), jnp.arange(8.0)
    for axes in itertools.permutations("xy"):
        layout = dtensor.Layout([axes], mesh)
        array = dtensor.relayout(values, layout)
        pieces = [[0, 1], [2, 3], [4, 5], [6, 7]] if axes == ("x", "y") else [[0, 1], [4, 5], [2, 3], [6, 7]]
        assert [piece.tolist() for piece in dtensor.unpack(array)] == pieces
        assert dtensor.fetch_layout(array) == dtensor.Layout.from_string(layout.to_string()) == layout
        assert (layout.num_shards(0), dtensor.pack(dtensor.unpack(array), layout).tolist()) == (4, values.tolist())
    with pytest.raises(ValueError, match='axis "x" twice'):
        dtensor.Layout([("x", "y"), "x"], mesh)
    with pytest.raises(ValueError, match=r'axis "x x y" \(4 devices\) does not divide'):
        dtensor.relayout(values[:6], dtensor.Layout([("x", "y")], mesh))
