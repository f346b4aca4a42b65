"""Keras's files hold sharded models, and pass through a host one weight at a time."""

import tracemalloc
import zipfile

from instep.state.sharding import deferred, padding
from state.parts import mlp

import keras
import numpy as np
import pytest
from engine.parts import twins
from helpers import assert_same, launch, mirrored, script
from scenarios.parts import normal

WIDTHS = [500] * 13  # twelve kernels of 1 MB


def compiled(*widths, **options):
    model = mlp(*widths, **options)
    model.compile("adam", "mse")
    return [model]


def traced_memory(work):
    """What stays, and the peak."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_host_never_holds_the_model(name, monkeypatch):
    strategy = mirrored(3, shard="parameters")
    with strategy.scope():
        model, other = mlp(*WIDTHS), mlp(*WIDTHS, kernel_initializer="zeros")
    _, saving = traced_memory(lambda: (model.save if name.endswith("keras") else model.save_weights)(name))
    kept, peak = traced_memory(lambda: other.load_weights(name))
    loading = peak - kept  # A CPU device may adopt the NumPy array of its shard.
    assert max(saving, loading) < 0.5 * 4 * model.count_params()
    stock = mlp(*WIDTHS)
    stock.load_weights(name)
    assert_same([stock.get_weights(), other.get_weights()], [model.get_weights()] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_is_loaded_straight_from_its_file_into_shards(dtype, monkeypatch):
    (stock,) = compiled(7, 11, 5, dtype=dtype)
    stock.fit(normal(4, 7), normal(4, 5), verbose=0)
    stock.save("model.keras")
    sources, cut = [], padding.cut
    monkeypatch.setattr(padding, "cut", lambda value, *rest: sources.append(type(value)) or cut(value, *rest))
    monkeypatch.setattr(deferred.DeferredInit, "into", None)
    with mirrored(3, shard="parameters").scope():
        model = keras.saving.load_model("model.keras")
    assert sources == [np.memmap] * 12
    open("model.keras", "wb").close()  # Nothing may still lie in the file.
    for own, expected in zip(*([*m.weights, *m.optimizer.variables] for m in (model, stock)), strict=True):
        np.testing.assert_array_equal(own.numpy(), expected.numpy())


class Keeping(keras.layers.Dense):
    def load_own_variables(self, store):
        super().load_own_variables(store)
        self.kept = store["0"]


def test_a_layer_that_keeps_what_it_loads_does_not_keep_the_file():
    with mirrored(2, shard="parameters").scope():
        model = keras.Sequential([keras.Input((4,)), Keeping(2, kernel_initializer="ones")])
    model.save_weights("model.weights.h5")
    model.load_weights("model.weights.h5")
    model.set_weights([2 * value for value in model.get_weights()])
    model.save_weights("model.weights.h5")
    assert_same(model.layers[0].kept, np.ones((4, 2)))


def test_an_archive_that_was_packed_again_and_a_file_in_parts_load_too():
    model, stock = twins(mirrored(3, shard="parameters"), lambda: compiled(7, 11, 5))
    stock.set_weights([value + 1 for value in stock.get_weights()])
    stock.save("model.keras")
    with zipfile.ZipFile("model.keras") as source, zipfile.ZipFile("packed.keras", "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    model.load_weights("packed.keras")
    model.save_weights("parts.weights.json", max_shard_size=400 / 2**30)
    model.set_weights([0 * value for value in model.get_weights()])
    model.load_weights("parts.weights.json")
    assert_same(model.get_weights(), stock.get_weights(), rtol=0, atol=0)


def test_two_workers_save_and_load_padded_and_tensor_parallel_weights():
    program = """
        import instep, keras, numpy as np, os
        instep.set_logical_cpus(2)
        strategy = instep.create_strategy(shard="parameters", tensor=2)
        x, y = np.linspace(0, 1, 35).reshape(5, 7), np.ones((5, 5))
        with strategy.scope():
            saved, read = (keras.Sequential([keras.Input((7,)), keras.layers.Dense(5)]) for _ in range(2))
            saved.save_weights("untrained.weights.h5")
            read.compile("sgd", "mse")
            early = keras.callbacks.LambdaCallback(on_train_begin=lambda _: strategy.is_chief and read.get_weights())
            read.fit(x, y, verbose=0, callbacks=[early])
            model = keras.saving.load_model("start.keras")
        alone = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: strategy.is_chief and model.get_weights())
        model.fit(x, y, epochs=2, verbose=0, callbacks=[alone, keras.callbacks.ModelCheckpoint("end.keras")])
        model.save_weights("end.weights.h5")
        weights = model.get_weights()
        model.set_weights([value * 0 + strategy.is_chief for value in weights])
        assert all((value == 1).all() for value in model.get_weights())
        model.load_weights("end.weights.h5")
        assert all((new == old).all() for new, old in zip(model.get_weights(), weights))
    """
    (stock,) = compiled(7, 11, 5)
    stock.save("start.keras")
    launch(2, script(program))
    stock.fit(np.linspace(0, 1, 35).reshape(5, 7), np.ones((5, 5)), epochs=2, verbose=0)
    assert_same(keras.saving.load_model("end.keras").get_weights(), stock.get_weights())
