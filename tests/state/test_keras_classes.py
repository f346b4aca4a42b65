"""`with_layout`, against the plain classes under the same seed."""

import os
import sys

import instep
from instep import dtensor
from instep.dtensor import DVariable, Layout, with_layout
from state.parts import U, grid, layout, piece_shapes

import keras
import numpy as np
import pytest
from helpers import assert_same, run, script
from keras import initializers, layers
from scenarios.parts import labels, normal

KERNEL, SEPARABLE = (
    {"kernel": "kernel", "bias": "bias"},
    {"depthwise": "depthwise_kernel", "pointwise": "pointwise_kernel"},
)
NORM = {"gamma": "gamma", "beta": "beta"}


@pytest.mark.parametrize(
    ("name", "args", "rank", "weights"),
    [
        ("Dense", [4], 2, KERNEL),
        *((f"Conv{n}D{t}", [4, 2], n + 2, KERNEL) for n in (1, 2, 3) for t in ("", "Transpose")),
        *((f"DepthwiseConv{n}D", [2], n + 2, {"depthwise": "kernel"}) for n in (1, 2)),
        *((f"SeparableConv{n}D", [4, 2], n + 2, SEPARABLE) for n in (1, 2)),
        ("Embedding", [6, 4], 0, {"embeddings": "embeddings"}),
        ("BatchNormalization", [], 2, {**NORM, "moving_mean": "moving_mean"}),
        ("LayerNormalization", [], 2, NORM),
        ("GRU", [2], 3, {"recurrent": "recurrent_kernel"}),
    ],
)
def test_a_layer_takes_a_layout_for_each_weight(name, args, rank, weights):
    def made(cls, **layouts):
        keras.utils.set_random_seed(1)
        return cls(*args, **layouts)

    x = normal(*[2] * rank) if rank else labels(6, 2, 2)
    plain = made(getattr(layers, name))
    expected, shapes = plain(x), {weight.name: weight.shape for weight in plain.weights}
    assert not any(isinstance(weight, DVariable) for weight in plain.weights)
    for is_cut in (False, True):
        layouts = {
            own: Layout.batch_sharded(
                grid(), "y" if is_cut else U, len(shape), max(d for d, n in enumerate(shape) if n > 1)
            )
            for own, shape in shapes.items()
        }
        layer = made(with_layout(getattr(layers, name)), **{f"{k}_layout": layouts[own] for k, own in weights.items()})
        output = layer(dtensor.copy_to_mesh(x, Layout.replicated(grid(), x.ndim)))
        assert_same(output, expected)
        assert is_cut or dtensor.fetch_layout(output) == Layout.replicated(grid(), output.ndim)
        for weight in layer.weights:
            assert isinstance(weight, DVariable)
            assert (
                weight.layout == layouts[weight.name]
                if weight.name in weights.values()
                else weight.layout.is_fully_replicated()
            )


@pytest.mark.parametrize("name", ["GlorotUniform", "HeNormal", "RandomNormal", "Orthogonal"])
def test_an_initializer_gives_the_same_values_under_any_layout(name):
    cls, shape = getattr(initializers, name), (512, 512)
    expected = np.asarray(cls(seed=5)(shape))
    called = with_layout(cls)(seed=5)(shape, layout=layout("x", "y"))
    assert (dtensor.fetch_layout(called), piece_shapes(called)) == (layout("x", "y"), {(256, 256)})
    np.testing.assert_array_equal(called, expected)
    np.testing.assert_array_equal(with_layout(cls)(seed=5, layout=layout(U, U))(shape), expected)


def test_initializers_with_state_or_numpy_work_too():
    plain = initializers.RandomUniform
    ours, theirs = (cls(seed=keras.random.SeedGenerator(1)) for cls in (with_layout(plain), plain))
    for _ in range(2):
        np.testing.assert_array_equal(ours((4, 2), layout=layout("x", U)), theirs((4, 2)))
    sort = dtensor.call_with_layout(lambda: np.sort(keras.random.normal((4,), seed=1)), layout("x"))
    np.testing.assert_array_equal(sort, np.sort(keras.random.normal((4,), seed=1)))


@pytest.mark.parametrize("mode", [instep.function, lambda f: f], ids=["compiled", "eager"])
def test_metrics_and_adam_work_on_a_mesh_without_run(mode):
    def made(kind, cut, **on_mesh):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([kind(layers.Dense)(4, "tanh", **cut), layers.Dense(2)])
        model.build((None, 3))
        return model, kind(keras.optimizers.Adam)(0.1, **on_mesh), kind(keras.metrics.MeanAbsoluteError)(**on_mesh)

    model, optimizer, metric = made(with_layout, {"kernel_layout": layout(U, "y")}, mesh=grid())
    stock, stock_optimizer, stock_metric = made(lambda cls: cls, {})
    stock.compile(stock_optimizer, "mse", metrics=[stock_metric])

    def loss_fn(x, y):
        metric.update_state(y, predicted := model(x))
        return keras.ops.mean((predicted - y) ** 2)

    @mode
    def step(x, y):
        optimizer.apply(instep.value_and_grad(loss_fn, model.weights)(x, y)[1], model.weights)
        return model(x)

    errors = []
    for seed in range(3):
        batch = normal(4, 3, seed=seed), normal(4, 2, seed=seed)
        predicted = step(*(dtensor.relayout(array, layout("x", U)) for array in batch))
        errors.append(stock.train_on_batch(*batch)[1])
    assert_same([model.get_weights(), metric.result()], [stock.get_weights(), np.mean(errors)])
    assert dtensor.fetch_layout(predicted).sharding_specs[0] == "x"
    assert [slot.layout for slot in optimizer.variables[:6]] == [layout()] * 2 + [layout(U, "y")] * 2 + [layout(U)] * 2
    assert piece_shapes(optimizer.variables[2]) == {(3, 2)}
    assert {variable.layout for variable in metric.variables} == {layout()}


def test_a_model_with_layouts_fits_and_opens_in_stock_keras():
    dense = with_layout(layers.Dense)(4, kernel_layout=layout(U, "y"))
    model = keras.Sequential([keras.Input((3,)), dense, layers.Dense(2)])
    model.compile(
        with_layout(keras.optimizers.Adam)(mesh=grid()),
        "mse",
        metrics=[with_layout(keras.metrics.MeanAbsoluteError)(mesh=grid())],
    )
    model.fit(normal(8, 3), normal(8, 2), batch_size=4, verbose=0)
    assert piece_shapes(dense.kernel) == {(3, 2)}
    model.save("model.keras")
    program = "import keras, numpy, sys\nnumpy.save('kernel', keras.models.load_model('model.keras').get_weights()[0])"
    run(
        [sys.executable, script(program, "assert 'instep' not in sys.modules")],
        env={**os.environ, "KERAS_BACKEND": "jax"},
    )
    np.testing.assert_array_equal(np.load("kernel.npy"), dense.kernel.numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias_layout": (U, U)}, r"d/bias has shape \(3,\).*\['unsharded'\]"),
        ({"kernal_layout": (U, U)}, "no weight for kernal_layout. It takes: kernel_layout, bias_layout"),
    ],
)
def test_a_layout_that_cannot_apply_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        with_layout(layers.Dense)(3, name="d", **{name: layout(*specs) for name, specs in options.items()})(
            normal(2, 2)
        )
