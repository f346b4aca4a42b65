"""tf.data datasets and PyTorch loaders. These need the library, so `make test-foreign` runs them apart."""

import importlib.util
import json
from pathlib import Path

import instep
from training.parts import Crash, CrashAt, assert_equal, backup, compiled, outcome

import keras
import numpy as np
import pytest
from helpers import assert_same, launch, mirrored, script
from scenarios.parts import table

PROGRAM = """
    import json, sys, instep
    instep.set_logical_cpus(2)
    strategy = instep.create_strategy()
    import keras, numpy as np
    x = np.random.default_rng(0).normal(size=(19, 3)).astype("float32")
    y = (x[:, 0] > 0).astype("int64")
    {source}

    def result(data, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(2, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
        history = model.fit(data(), epochs=2, shuffle=False, validation_data=data(), verbose=0, **options).history
        return history, model.evaluate(data(), verbose=0), model.predict(data(), verbose=0).tolist()

    def results():
        is_loader = type(in_order()).__name__ == "DataLoader"  # Keras refuses class weights for those.
        return [result(in_order, class_weight=None if is_loader else {{0: 1.0, 1: 2.0}}), result(shuffled)]

    found = {{}}
    with strategy.scope():
        found["distributed"] = results()
        try:
            result(unseeded)
        except ValueError as error:
            found["error"] = str(error)
    found["stock"] = results()
    json.dump(found, open(f"{{strategy.cluster_resolver.task_id}}.json", "w"))
"""
SOURCES = {
    "tensorflow": """import tensorflow as tf
    rows = lambda: tf.data.Dataset.from_tensor_slices((x, y))
    in_order = lambda: rows().batch(7).prefetch(2)
    shuffled = lambda: rows().shuffle(19).filter(lambda x, y: True).batch(7)
    unseeded = lambda: rows().shuffle(19, seed=strategy.cluster_resolver.task_id).batch(7)
    """,
    "torch": """import torch
    rows = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    in_order = lambda: torch.utils.data.DataLoader(rows, 7, num_workers=1)
    shuffled = lambda seed=0: torch.utils.data.DataLoader(rows, 7, True, generator=torch.Generator().manual_seed(seed))
    unseeded = lambda: shuffled(strategy.cluster_resolver.task_id)
    """,
}


@pytest.mark.parametrize("library", SOURCES)
def test_two_workers_with_two_replicas_each_match_stock_keras(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed; `make test-foreign` runs this test")
    launch(2, script(PROGRAM.format(source=SOURCES[library])))
    for worker in (0, 1):
        found = json.loads(Path(f"{worker}.json").read_text())
        assert_same(found["distributed"], found["stock"])
        assert "data differ at batch 1" in found["error"]


def shuffled_tf_data():
    tf = pytest.importorskip("tensorflow")
    tf.random.set_seed(1)
    return tf.data.Dataset.from_tensor_slices(table(20)).shuffle(20, seed=1).batch(5)


def shuffled_loader(has_own_generator):
    torch = pytest.importorskip("torch")
    torch.manual_seed(1)
    rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, table(20)))
    generator = torch.Generator().manual_seed(2) if has_own_generator else None
    return torch.utils.data.DataLoader(rows, batch_size=5, shuffle=True, generator=generator)


@pytest.mark.parametrize("make", [shuffled_tf_data, lambda: shuffled_loader(False), lambda: shuffled_loader(True)])
@pytest.mark.parametrize("save_freq", [3, 4, "epoch"])
def test_a_shuffled_run_resumes(make, save_freq):
    def fit(*callbacks):
        model = compiled(mirrored(2))
        model.fit(make(), epochs=4, verbose=0, callbacks=list(callbacks))
        return outcome(model)

    with pytest.raises(Crash):
        fit(backup(save_freq), CrashAt(10))
    assert_equal(fit(backup(save_freq)), fit())


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is None, reason="`make test-foreign` runs it")
def test_beside_tensorflow_keras_keeps_its_text_layers():
    program = """
        import instep
        import keras
        import tensorflow
        from instep import tf

        assert keras.layers.Hashing is not tf.keras.layers.Hashing and tf.keras.layers.Dense is keras.layers.Dense
        texts = tensorflow.data.Dataset.from_tensor_slices(["a b", "b"]).batch(2)
        words = tf.keras.layers.TextVectorization()
        words.adapt(texts)
        with instep.create_strategy().scope():
            assert keras.Sequential([words]).predict(texts).tolist() == [[3, 2], [2, 0]]
    """
    launch(1, script(program))


def test_a_pytorch_dataset_draws_by_its_row_in_any_number_of_threads():
    torch = pytest.importorskip("torch")

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.rand(2) if index % 3 else torch.full((2,), 1.0 + index), index

    def passes(threads):
        torch.manual_seed(0)
        keras.utils.set_random_seed(0)
        dataset = instep.data.Dataset.from_source(Noisy(), threads).shuffle(12, seed=threads)
        return [{int(row): values.tolist() for values, row in dataset} for _ in range(2)], torch.rand(1)

    (first, second), after = passes(1)
    assert ([first, second], after) == passes(4) and after == torch.rand(1, generator=torch.manual_seed(0))
    assert len({*np.ravel([*first.values(), *second.values()])}) == 32 + 4
