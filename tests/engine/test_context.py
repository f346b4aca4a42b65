"""`context`: one device's numbers for each kind of attention, and the memory of a long sequence."""

import re

import instep
from engine import models
from engine.parts import before_each_program, twins
from engine.transformer import fitted, tokens, transformer

import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import layers
from scenarios.parts import normal


class Compiled(BaseException):
    """It carries a program out of `fit`, before that runs."""


def first_program(monkeypatch, model, *batch):
    def look(jitted, arguments):
        raise Compiled(jitted.lower(*arguments).compile())

    with monkeypatch.context() as patches, pytest.raises(Compiled) as caught:
        before_each_program(patches, look)
        model.train_on_batch(*batch)
    return caught.value.args[0]


@pytest.mark.every_count(cases="4")
@pytest.mark.parametrize(
    ("devices", "options"), [(3, {"context": 3}), (4, {"context": 2, "micro_batch": 1, "remat": True})]
)
def test_causal_attention_with_dropout_at_a_length_that_is_not_divided(devices, options):
    model, stock = twins(mirrored(devices, **options), lambda: [transformer(blocks=1)])
    assert_same(*(fitted(own, *tokens(4), batch_size=4) for own in (model, stock)))


def test_grouped_queries_and_padding_between_two_sequences():
    def make():
        words, memory = keras.Input((8,), dtype="int32"), keras.Input((6, 4))
        x = layers.Embedding(5, 8, mask_zero=True)(words)
        x = layers.GroupQueryAttention(2, 4, 2)(x, x, use_causal_mask=True)
        model = keras.Model([words, memory], layers.MultiHeadAttention(2, 4)(x, layers.Dense(8)(memory)))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return [model]

    model, stock = twins(mirrored(4, context=2), make)
    x = [np.triu(np.arange(32).reshape(4, 8) % 4 + 1)[:, ::-1], normal(4, 6, 4)]
    assert_same(*(fitted(own, x, normal(4, 8, 8), None, batch_size=4) for own in (model, stock)))


def attending(x):
    return layers.MultiHeadAttention(2, 4, use_bias=False)(x, x)


def over_the_queries(x):
    return layers.Dot((2, 1))([layers.Softmax(1)(layers.Dot(2)([layers.Dense(4)(x), layers.Dense(4)(x)])), x])


def pairs_of_features(x):
    return layers.Dense(3)(layers.Flatten()(layers.Dot(2)([x, layers.Dense(6)(x)])))


def two_kinds(x):
    return layers.Attention()([x, x]) + layers.AdditiveAttention()([x, x])


@pytest.mark.filterwarnings("ignore:context is 2, and the attention in (dot|additive)")
@pytest.mark.filterwarnings("error:context is 2, and the attention in .*(multi_head|muon)")
@pytest.mark.parametrize("body", [attending, over_the_queries, pairs_of_features, two_kinds])
def test_keras_remat_muon_and_products_that_only_look_like_attention(body):
    def make():
        with keras.RematScope("full" if body is attending else None):
            model = keras.Model(start := keras.Input((10, 5)), body(layers.Dense(6, "tanh")(start)))
        model.compile(keras.optimizers.Muon(epsilon=1e-2) if body is attending else keras.optimizers.SGD(0.1), "mse")
        return [model]

    model, stock = twins(mirrored(2, context=2), make)
    y = normal(4, *model.output.shape[1:])
    assert_same(*(fitted(own, normal(4, 10, 5), y, None) for own in (model, stock)))


def test_what_runs_along_the_sequence_is_named_once():
    def make():
        model = keras.Sequential(
            [keras.Input((6, 3)), layers.Dense(4), layers.GRU(4, return_sequences=True, name="gru")]
        )
        model.compile("sgd", "mse")
        return [model]

    model, stock = twins(mirrored(2, context=2), make)
    with pytest.warns(UserWarning, match="context is 2, and scan in .*gru cannot be cut along the sequence") as caught:
        assert_same(*(fitted(own, normal(5, 6, 3), normal(5, 6, 4), None, batch_size=3) for own in (model, stock)))
    assert len(caught) == 1


def test_a_model_without_sequences_is_told_so():
    with instep.MirroredStrategy(["CPU:0", "CPU:1"], context=2).scope():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(4)])
    with pytest.warns(UserWarning, match="the model has no sequences"):
        assert_same(model.predict(x := normal(3, 6), verbose=0), x @ model.get_weights()[0])


@pytest.mark.every_count(cases="gpt2|mixtral")
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_four_devices_need_under_a_third_of_the_memory_and_no_scores_at_8192_tokens(monkeypatch, name):
    pytest.importorskip("keras_hub", reason="KerasHub is not installed")
    sizes = []
    for strategy in (mirrored(1), mirrored(4, context=4)):
        with strategy.scope():
            model = models.language_model(name, 8192)
        program = first_program(monkeypatch, model, *models.text(1, 8192))
        sizes.append(program.memory_analysis().temp_size_in_bytes)
    assert sizes[1] <= 0.3 * sizes[0]
    assert not re.findall(r"\[[\d,]*(?:8192,(?:\d+,)*(?:8192|2048)|2048,(?:\d+,)*8192)[\d,]*\]", program.as_text())
