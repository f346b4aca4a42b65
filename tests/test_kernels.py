"""The CPU's faster forms give the values and the gradients of JAX's own operations, and reach no other platform."""

import functools

import instep
from instep.kernels import onednn
from instep.kernels.convolution import TARGET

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


def assert_as_stock(function, *arrays, **tolerance):
    both = with_gradients(function)
    assert_same(instep.function(both)(*arrays), jax.jit(both)(*arrays), **tolerance)


@st.composite
def convolutions(draw):
    rank = draw(st.sampled_from([2, 2, 1, 3]))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    kernel, dilations, spread = each(1, 3), each(1, 2), draw(st.sampled_from([(1,) * rank] * 3 + [(2,) * rank]))
    sizes, spatial = each(6, 9), "DHW"[-rank:]
    rows, inputs, outputs = draw(st.integers(1, 3)), *(draw(st.sampled_from([1, 3, 8, 17])) for _ in range(2))
    layout = draw(st.sampled_from([f"N{spatial}C", f"NC{spatial}", f"C{spatial}N"]))
    shape = [{"N": rows, "C": inputs, **dict(zip(spatial, sizes, strict=True))}[name] for name in layout]
    function = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=each(1, 3),
        padding=list(zip(each(-1, 3), each(0, 3), strict=True)),
        lhs_dilation=spread,
        rhs_dilation=dilations,
        dimension_numbers=(layout, f"{spatial}IO", layout),
    )
    return function, normal(*shape), normal(*kernel, inputs, outputs)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(convolutions())
def test_any_convolution(case):
    assert_as_stock(*case, atol=2e-4)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.tuples(*[st.integers(1, 3)] * 2), st.booleans(), st.sampled_from(["valid", "same"]), st.booleans())
def test_max_pooling_keeps_its_choice_among_ties(window, overlaps, padding, is_last):
    layout = "channels_last" if is_last else "channels_first"
    x = np.maximum(normal(2, 7, 6, 6).round(), 0)
    x[0, 3, 3, 3] = -np.inf
    assert_as_stock(lambda x: keras.ops.max_pool(x, window, 1 if overlaps else window, padding, layout), x, rtol=1e-6)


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
    assert TARGET not in text and "select_and_scatter" in text
    assert (text.count("stablehlo.convolution"), text.count("all_reduce")) == (2, 1)


@needs_onednn
def test_onednn_serves_steps_and_nothing_else(monkeypatch):
    calls, stock = [], onednn.Convolution.run
    monkeypatch.setattr(onednn.Convolution, "run", lambda *arguments: calls.append(stock(*arguments)))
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
