"""A worker's copy of a model computes what the original does. These tests need no other process."""

import instep
from instep.servers.copies import Copies
from instep.servers.partitions import partition_for
from instep.servers.payloads import Shipment, Unpacked
from instep.servers.update_rules import MERGE

import keras
import numpy as np
import pytest
from helpers import assert_same
from keras import layers
from scenarios.parts import normal

IMAGE, SEQUENCE, TOKENS = normal(2, 8, 8, 3), normal(2, 4, 3), np.array([[1, 2, 0], [3, 0, 0]])


def copied(value, view=None):
    values = {}

    def enrol(variables):
        values.update(enumerate(map(np.asarray, variables)))
        return [(key, partition_for("", value.shape, value.dtype, None, [0])) for key, value in values.items()]

    shipment, view = Shipment(enrol), view or Copies(lambda: None)
    packed, unpacked = shipment.pack(value, "It")[0], Unpacked(view)
    for payload in shipment.payloads:
        unpacked.open(payload)
    view.begin([None])
    view.refresh((), {(key, 0): array for key, array in values.items()})
    return unpacked.load(packed)


def changed(layer, shape, change):
    layer.build(shape)
    change(layer)
    return layer


MAKERS = {
    "augmentation": (
        IMAGE,
        lambda: [layers.Rescaling(2), layers.RandomFlip(), layers.Normalization(mean=1, variance=2)],
    ),
    "recurrent": (SEQUENCE, lambda: [layers.Bidirectional(layers.GRU(2, return_sequences=True, dropout=0.2))]),
    "stacked cells": (SEQUENCE, lambda: [layers.RNN([layers.LSTMCell(2), layers.SimpleRNNCell(2)])]),
    "wrappers": (SEQUENCE, lambda: [layers.TimeDistributed(layers.Dense(2)), layers.Lambda(lambda x: x[:, 1:] * 2)]),
    "spectral": (IMAGE, lambda: [layers.SpectralNormalization(layers.Conv2D(2, 3)), layers.GroupNormalization(2)]),
    "pipeline": (IMAGE, lambda: [layers.Pipeline([layers.Resizing(4, 4), layers.RandomBrightness(0.2)])]),
    "masked": (TOKENS, lambda: [layers.Embedding(4, 2, mask_zero=True), layers.GlobalAveragePooling1D()]),
    "encoded": (TOKENS, lambda: [layers.CategoryEncoding(4), layers.Discretization([0.5])]),
    "quantized": (SEQUENCE, lambda: [changed(layers.Dense(2), (None, 4, 3), lambda own: own.quantize("int8"))]),
    "half": (SEQUENCE, lambda: [layers.EinsumDense("abc,cd->abd", (4, 2), dtype="mixed_float16")]),
    "looked up": (TOKENS, lambda: [layers.Embedding(4, 2, lora_rank=1), layers.Flatten(), layers.PReLU()]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.every_count] * (n != "augmentation")) for n in MAKERS]
)
def test_layers(name):
    x, make = MAKERS[name]
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *make()])
    assert_same(np.asarray(copied(model)(x, training=True)), np.asarray(model(x, training=True)))


def test_a_graph_with_operations_shared_layers_and_attention():
    inputs, shared = keras.Input((4, 3)), layers.Dense(3)
    x = layers.MultiHeadAttention(1, 2)(shared(inputs), shared(inputs * 2), use_causal_mask=True)
    model = keras.Model(inputs, {"out": keras.ops.tanh(x[:, 0] + 1)})
    copy = copied(model)
    assert copy is not model and len(copy.weights) == len(model.weights)
    assert_same(copy(SEQUENCE), model(SEQUENCE))


def test_a_lookup_of_text():
    lookup = instep.layers.StringLookup(vocabulary=["a", "b"])
    assert np.asarray(copied(lookup)(["b", "c", "a"])).tolist() == [2, 0, 1]


LAYER = None


def kernel():
    return LAYER.kernel


def kernel_through_another_function():
    return kernel()


def test_a_function_gets_the_copy_of_a_global_that_it_uses_through_another(monkeypatch):
    monkeypatch.setitem(globals(), "LAYER", changed(layers.Dense(1, kernel_initializer="ones"), (None, 2), id))
    found = copied(kernel_through_another_function)()
    assert found is not LAYER.kernel and np.asarray(found).tolist() == [[1], [1]]


def test_what_kerass_metric_assigns_is_added_and_what_a_subclass_assigns_is_not():
    class Both(keras.metrics.Sum):
        def update_state(self, value):
            super().update_state(value)
            self.total.assign(value)

    copied(Both(), view := Copies(lambda: None)).update_state(2.0)
    assert [changes[0][0][0] for changes in view.updates] == [MERGE, None]


def test_the_ids_that_keras_keeps_become_those_of_the_copies_and_no_other_number_changes():
    inputs, dense = keras.Input((1,)), layers.Dense(1, kernel_initializer="ones", bias_initializer="ones")
    model, optimizer = keras.Model(inputs, dense(inputs)), keras.optimizers.SGD(0.5, weight_decay=1.0)
    optimizer.exclude_from_weight_decay([dense.bias])
    optimizer.build(dense.weights)
    dense.serial_number = id(dense.kernel)
    model, optimizer = copied((model, optimizer))
    layer = model.layers[1]
    assert layer.serial_number == id(dense.kernel) != id(layer.kernel)
    optimizer.apply([np.zeros((1, 1), "float32"), np.zeros(1, "float32")], layer.weights)
    layer.alias = layer.kernel  # Keras would refuse a variable that it did not know.
    assert [weight.numpy().item() for weight in layer.weights] == [0.5, 1]
    assert [own["class_name"] for own in model.get_config()["layers"]] == ["InputLayer", "Dense"]
    assert len(model.get_config()["layers"][1]["inbound_nodes"]) == 1


def test_a_replaced_setting_is_noticed_though_the_new_value_has_the_old_ones_id():
    shipment, layer = Shipment(lambda variables: []), layers.Identity()
    vars(layer)["table"] = np.zeros(1)
    shipment.pack(layer, "It")
    assert shipment.is_unchanged
    del vars(layer)["table"]
    vars(layer)["table"] = np.ones(1)
    assert not shipment.is_unchanged
