"""The CPU's faster forms give the values and the gradients of JAX's own operations, and reach no other platform."""

import functools
from unittest import mock

import instep
from instep.engine.kernels import onednn, products
from instep.engine.kernels.statistics import cheaper_statistics
from instep.state import context

import jax
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios.parts import normal

needs_onednn = pytest.mark.skipif(onednn.library() is None, reason="oneDNN has no wheel for this machine")


def with_gradients(function):
    def both(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, pull_back(normal(*result.shape, seed=1))

    return both


def assert_as_stock(function, *arrays, reference=None, dtype="float32", **tolerance):
    """In another `dtype`, the stock operation works in float32 on the same values, and rounds once."""

    def narrow(*arrays):
        return function(*(array.astype(dtype) for array in arrays)).astype("float32")

    def wide(*arrays):
        rounded = [array.astype(dtype).astype("float32") for array in arrays]
        return (reference or function)(*rounded).astype(dtype).astype("float32")

    expected = jax.jit(with_gradients(wide), compiler_options={"xla_allow_excess_precision": False})(*arrays)
    tolerance |= {} if dtype == "float32" else {"rtol": 2**-7}
    assert_same(instep.function(with_gradients(narrow))(*arrays), expected, **tolerance)


types = st.sampled_from(["float32", "float32", "bfloat16"])


@st.composite
def convolutions(draw):
    rank = draw(st.sampled_from([2, 2, 1, 3]))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    kernel, dilations, spread = each(1, 3), each(1, 2), draw(st.sampled_from([(1,) * rank] * 3 + [(2,) * rank]))
    sizes, spatial = each(6, 9), "DHW"[-rank:]
    rows, inputs, outputs = draw(st.integers(1, 3)), *(draw(st.sampled_from([1, 3, 8, 17])) for _ in range(2))
    groups = draw(st.sampled_from([1, 1, 2, 16] if max(inputs, outputs) < 8 else [1, 1, 2]))
    layout = draw(st.sampled_from([f"N{spatial}C", f"NC{spatial}", f"C{spatial}N"]))
    shape = [{"N": rows, "C": groups * inputs, **dict(zip(spatial, sizes, strict=True))}[name] for name in layout]
    function = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=each(1, 3),
        padding=list(zip(each(-1, 3), each(0, 3), strict=True)),
        lhs_dilation=spread,
        rhs_dilation=dilations,
        feature_group_count=groups,
        dimension_numbers=(layout, f"{spatial}IO", layout),
    )
    return function, normal(*shape), normal(*kernel, inputs, groups * outputs)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(convolutions(), types)
def test_any_convolution(case, dtype):
    settings = case[0].keywords

    def padded_first(x, kernel):
        """XLA's own negative padding can read beyond the array."""
        spatial = iter(zip(settings["padding"], settings["lhs_dilation"], strict=True))
        sides = [((0, 0), 1) if name in "NC" else next(spatial) for name in settings["dimension_numbers"][0]]
        x = jax.lax.pad(x, 0.0, [(*padding, spread - 1) for padding, spread in sides])
        return case[0](x, kernel, padding="VALID", lhs_dilation=None)

    assert_as_stock(*case, reference=padded_first, dtype=dtype, atol=2e-4)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [((3, 3), 1, 1), ((1, 1), 1, 1), ((2, 3), 2, 1), ((3, 3), 1, 2)]
)
def test_a_convolution_between_16_channels(kernel, stride, dilation):
    convolve = functools.partial(keras.ops.conv, strides=stride, padding="same", dilation_rate=dilation)
    assert_as_stock(convolve, normal(3, 7, 6, 16), normal(*kernel, 16, 16), atol=2e-4)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([0, -1, [0, 1], (2, 0), (0, -2)]), st.booleans(), st.integers(1, 4), st.sampled_from([0, 300]))
def test_statistics_and_softmax(axes, keepdims, pieces, offset):
    def statistics(x):
        mean, variance = keras.ops.moments(x, axes, keepdims)
        return mean - offset + variance * keras.ops.softmax(x).max()

    x = normal(6, 5, 4) + offset
    with cheaper_statistics(), context.at(context.here(), batch=context.Batch(6, mirrored(pieces)._group)):
        found = jax.jit(with_gradients(statistics))(x)
    assert_same(found, jax.jit(with_gradients(statistics))(x), atol=2e-5 + offset * 1e-6)


def test_gelu_and_its_two_derivatives():
    def each(gelu):
        return [jax.jit(jax.vmap(own))(x) for own in (gelu, jax.grad(gelu), jax.grad(jax.grad(gelu)))]

    x = np.array([*np.linspace(-8, 8, 1001), -1e4, 1e4], "float32")
    with cheaper_statistics():
        found = each(lambda x: keras.ops.gelu(x, approximate=False))
    assert_same(found, each(lambda x: jax.nn.gelu(x, approximate=False)), rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_convolution_and_its_bias_in_half_precision(dtype):
    def convolve(x, kernel, bias):
        result = keras.ops.conv(x, kernel, 2, "same")
        return jax.numpy.stack([result, jax.numpy.broadcast_to(bias, result.shape)])

    assert_as_stock(convolve, normal(8, 12, 12, 4), normal(3, 3, 4, 5), normal(5), dtype=dtype)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.tuples(*[st.integers(1, 3)] * 2), st.booleans(), st.sampled_from(["valid", "same"]), st.booleans())
def test_max_pooling_keeps_its_choice_among_ties(window, overlaps, padding, is_last):
    layout = "channels_last" if is_last else "channels_first"
    x = np.maximum(normal(2, 7, 6, 6).round(), 0)
    x[0, 3, 3, 3] = -np.inf
    assert_as_stock(lambda x: keras.ops.max_pool(x, window, 1 if overlaps else window, padding, layout), x, rtol=1e-6)


@st.composite
def contractions(draw):
    """Any order of a batch's dimensions, rows, columns and summed ones, in each of the three arrays."""
    counts = [draw(st.integers(least, 2)) for least in (0, 1, 1, 1)]
    batch, rows, columns, summed = (
        names[:count] for names, count in zip(("ab", "mn", "pq", "kl"), counts, strict=True)
    )
    sizes = {name: draw(st.sampled_from([4, 1, 3, 17, 20])) for name in batch + rows + columns + summed}
    arrays = [batch + rows + summed, batch + summed + columns, batch + rows + columns]
    left, right, out = ("".join(draw(st.permutations(names))) for names in arrays)
    shapes = [[sizes[name] for name in names] for names in (left, right)]
    return functools.partial(jax.numpy.einsum, f"{left},{right}->{out}"), normal(*shapes[0]), normal(*shapes[1], seed=2)


def for_any_size():
    return mock.patch.multiple(products, _LEAST_WORK=1, _LEAST_SIDE=2)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(contractions(), types)
def test_any_product(case, dtype):
    with for_any_size():
        assert_as_stock(*case, dtype=dtype, atol=1e-3)


@needs_onednn
@pytest.mark.parametrize("rows", [4, pytest.param(5, marks=pytest.mark.every_count)])
def test_each_replica_multiplies_its_own_rows(monkeypatch, rows):
    calls, stock = [], onednn.Prepared.run
    monkeypatch.setattr(onednn.Prepared, "run", lambda *arguments: calls.append(stock(*arguments)))
    x = normal(rows, 6, 8)

    def trained(strategy):
        keras.utils.set_random_seed(0)
        tokens = keras.Input(x.shape[1:])
        attended = keras.layers.MultiHeadAttention(2, 4)(tokens, tokens)
        model = keras.Model(tokens, keras.layers.SimpleRNN(8, return_sequences=True)(attended))
        model.compile("sgd", "mse")
        (instep.distribute(model, strategy) if strategy else model).fit(x, x, verbose=0)
        return model.get_weights()

    with for_any_size():
        assert_same(trained(mirrored(2)), trained(None))
    assert calls


def test_the_gradient_of_a_dense_layer_over_time_in_bfloat16():
    x = normal(4, 64, 128)

    def trained(strategy):
        keras.utils.set_random_seed(0)
        stack = [keras.layers.Dense(units, dtype="mixed_bfloat16") for units in (512, 128)]
        model = keras.Sequential([keras.Input(x.shape[1:]), *stack])
        model.compile(keras.optimizers.SGD(1.0), "mse")
        (instep.distribute(model, strategy) if strategy else model).train_on_batch(x, x)
        return model.get_weights()

    assert_same(trained(mirrored(2)), trained(None), atol=5e-4)


def step_of(strategy, layer):
    with strategy.scope():
        model = keras.Sequential([keras.Input((8, 8, 3)), layer, keras.layers.MaxPooling2D()])

    def replica_step(x):
        return instep.value_and_grad(lambda: model(x).sum(), model.trainable_variables)()[1]

    batch = next(iter(strategy.distribute_dataset([normal(4, 8, 8, 3)])))
    return instep.function(lambda batch: strategy.run(replica_step, (batch,))), batch


@needs_onednn
@pytest.mark.parametrize("platform", ["cuda", "tpu", "cpu"])
def test_other_platforms_and_exports_get_the_stock_operations(platform):
    step, batch = step_of(mirrored(2), keras.layers.Conv2D(4, 3))
    text = step.export(platform, batch).mlir_module()
    assert onednn.TARGET not in text and "select_and_scatter" in text
    assert (text.count("stablehlo.convolution"), text.count("all_reduce")) == (2, 1)


@needs_onednn
def test_onednn_serves_steps_and_nothing_else(monkeypatch):
    calls, stock = [], onednn.Prepared.run
    monkeypatch.setattr(onednn.Prepared, "run", lambda *arguments: calls.append(stock(*arguments)))
    x = normal(4, 8, 8, 3)

    def trained(strategy):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Conv2D(4, 3), keras.layers.Conv2D(3, 3, 2)])
        model.compile("sgd", "mse")
        (instep.distribute(model, strategy) if strategy else model).fit(x, x[:, :2, :2], verbose=0)
        return model.get_weights()

    expected = trained(None)
    assert not calls
    assert_same(trained(mirrored(2)), expected)
    assert len(calls) == 2 * 5
    monkeypatch.setattr(onednn, "library", lambda: None)
    assert_same(trained(mirrored(2)), expected)
    assert len(calls) == 2 * 5
