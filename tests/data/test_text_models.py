"""The layers for text and tables under strategies: at the head of a model, in a step, and adapting."""

import instep
from instep import testing
from instep.data import Dataset
from instep.layers import Hashing, IntegerLookup, StringLookup, TextVectorization
from instep.testing import strategies as named

import keras
import numpy as np
import pytest
from helpers import assert_same, launch, mirrored, script
from keras import layers

from . import text_cases as cases
from .test_text_layers import RECORDED, assert_recorded

SEVERAL = testing.combine(strategy=[named.mirrored_2, named.multi_worker_2x1])
WORDS, IDS = ["earth", "wind", "and", "fire"], [2**53 + 1, 1, -7, 0]


def own_batches(strategy, rows, size):
    """The batches of one device, as each replica's own."""
    pieces = rows.batch(size // strategy.num_replicas_in_sync)
    return strategy.distribute_datasets_from_function(
        lambda c: pieces.shard(c.num_input_pipelines, c.input_pipeline_id)
    )


@pytest.mark.every_count(cases="mirrored")
@testing.generate(SEVERAL)
def test_adapting_to_a_distributed_dataset_gives_the_result_of_one_device(strategy):
    def both(rows, size):
        rows = Dataset.from_tensor_slices(rows)
        return strategy.distribute_dataset(rows.batch(size)), own_batches(strategy, rows, size)

    values = np.stack([cases.TABLE["age"], cases.TABLE["pay"]], 1)
    for way in (0, 1):
        with strategy.scope():
            words, space = TextVectorization(output_mode="tf_idf"), cases.feature_space(keras)
            ids = IntegerLookup(9, output_mode="tf_idf", pad_to_max_tokens=True)
            scale, bins = layers.Normalization(), layers.Discretization(num_bins=5)
        words.adapt(both((cases.TEXTS, np.zeros(7)), 6)[way])  # The last batch has nothing for one replica.
        assert_recorded(words(cases.TEXTS[:4]), RECORDED["moved_model"]["text"])
        ids.adapt(both(np.array(cases.NUMBERS)[:, :1], 2)[way])
        assert_recorded(ids(np.array(cases.NUMBERS)), RECORDED["lookups"][-3])
        scale.adapt(both(values, 16)[way])
        assert_recorded(scale(values[:2]), RECORDED["statistics"][1])
        bins.adapt(both(values, 16)[way], steps=3)
        assert_recorded(list(bins.bin_boundaries), RECORDED["statistics"][5])
        space.adapt(both(cases.TABLE, 32)[way], verbose=0)
        assert_recorded(space(cases.ROWS), RECORDED["feature_spaces"][0])
    ids.adapt(both(np.ravel(cases.NUMBERS), 5)[0])  # Each batch is one document.
    assert_recorded(ids(np.array(cases.NUMBERS)), RECORDED["lookups"][-2])


@testing.generate(testing.combine(strategy=[named.multi_worker_2x1]))
def test_each_worker_handles_only_its_own_texts(strategy):
    seen = []
    with strategy.scope():
        words = TextVectorization(standardize=lambda x: seen.extend(x.tolist()) or x, output_sequence_length=1)
        model = keras.Sequential([keras.Input((), dtype="string"), words])
    texts = Dataset.from_tensor_slices([f"{index:0300}" for index in range(40_000)]).batch(10_000)
    words.adapt(strategy.distribute_dataset(texts))  # more counts than fit in one frame
    assert (len(seen), words.vocabulary_size()) == (20_000, 40_002)
    seen.clear()
    assert model.predict(texts, verbose=0).ravel().tolist() == list(range(40_001, 1, -1))
    assert len(seen) <= 20_000 + 10_000  # Keras builds a model from a whole batch.


@testing.generate(testing.combine(strategy=[named.default, named.mirrored_2, named.multi_worker_2x1]))
def test_a_model_takes_text_and_wide_ids_from_any_source(strategy):
    with strategy.scope():
        model = cases.moved_model(keras)
    x = {**cases.MOVED_INPUTS, "unused": np.array(list("abcd"))}
    rows = Dataset.from_tensor_slices(cases.MOVED_INPUTS)
    sources = [x, rows.batch(3), strategy.distribute_dataset(rows.batch(3)), own_batches(strategy, rows, 4)]
    for source in (*sources, (batch for batch in [(x,)])):
        assert_recorded(model.predict(source, verbose=0), RECORDED["moved_model"])
    assert_recorded([model(x), model.predict_on_batch(x)], [RECORDED["moved_model"]] * 2)


def test_wide_ids_in_a_dataset_of_numbers():
    with mirrored(2).scope():
        model = keras.Sequential([IntegerLookup(vocabulary=IDS)])
    assert model.predict(Dataset.from_tensor_slices(np.array([*IDS, 2**53])).batch(3)).tolist() == [1, 2, 3, 4, 0]
    assert keras.Sequential([IntegerLookup(vocabulary=[2**40 + 1])])(np.float64([2**40 + 1, 2**40])).tolist() == [1, 0]
    inputs = keras.Input((), dtype="int32")
    with pytest.raises(ValueError, match="would cut it"):
        keras.Model(inputs, layers.HashedCrossing(3)([inputs, inputs]))(np.array(IDS))


class TwoTowers(keras.Model):
    """Only its code says where each input goes."""

    def __init__(self, words, ids):
        super().__init__()
        self.words = keras.Sequential([*words, layers.Embedding(6, 2), layers.GlobalAveragePooling1D()])
        self.ids, self.table, self.head = ids, layers.Embedding(5, 2), layers.Dense(1)

    def call(self, x):
        return self.head(self.words(x["text"]) + self.table(self.ids(x["id"])))


@pytest.mark.every_count(cases="multi_worker")
@testing.generate(SEVERAL)
def test_training_on_tokens_is_training_on_their_numbers(strategy):
    generator = np.random.default_rng(0)
    rows = [generator.integers(2, 6, length) for length in (1, 3, 2, 1, 2, 2, 1)]
    places, y = generator.integers(0, 4, 7), generator.normal(size=(7, 1))
    tokens = {"text": [" ".join(WORDS[n - 2] for n in row) for row in rows], "id": np.array(IDS)[places]}
    numbers = Dataset.from_tensor_slices(({"text": rows, "id": places + 1}, y)).padded_batch(4)
    histories = []
    for front, data in (
        (([], lambda x: x), {"x": numbers, "validation_data": numbers}),
        (
            ([TextVectorization(vocabulary=WORDS)], IntegerLookup(vocabulary=IDS)),
            {"x": tokens, "y": y, "batch_size": 4, "validation_data": Dataset.from_tensor_slices((tokens, y)).batch(4)},
        ),
    ):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = TwoTowers(*front)
            model.compile("sgd", "mse")
        histories.append(model.fit(**data, epochs=2, shuffle=False, verbose=0).history)
    assert_same(histories[1], histories[0])


@pytest.mark.parametrize("options", [{}, {"output_sequence_length": 2}, {"output_mode": "count"}])
def test_a_sequential_model_of_texts_is_saved(options):
    texts, y = ["Fire!", "wind and fire", "earth", "no wind", "and"], np.arange(5.0)
    numbers = [[5, 0, 0], [3, 4, 5], [2, 0, 0], [1, 3, 0], [4, 0, 0]]
    counts = [np.bincount(row, minlength=6)[1:].tolist() for row in numbers]
    expected = counts if "output_mode" in options else [row[: options.get("output_sequence_length")] for row in numbers]
    with mirrored(2).scope():
        model = keras.Sequential([TextVectorization(vocabulary=WORDS, **options), layers.Identity()])
        model.compile("sgd", lambda y, numbers: keras.ops.sum(numbers * 1.0, -1))
    history = model.fit(texts, y, validation_split=0.4, verbose=0).history
    assert_same([*history["loss"], *history["val_loss"]], [np.sum(expected[:3]) / 3, np.sum(expected[3:]) / 2])
    model.compile("sgd", "mse")
    model.save("model.keras")
    assert keras.saving.load_model("model.keras").predict(np.array(texts)[:, None], verbose=0).tolist() == expected


@pytest.mark.every_count(cases="multi_worker")
@testing.generate(SEVERAL)
def test_integers_in_compiled_code_are_tokens(strategy):
    """They could all be mistaken for the layers' own results."""
    ids = np.int32([0, 1, -1, 7, -13])
    with strategy.scope():
        lookup, hashing = IntegerLookup(vocabulary=[7, 0, 1]), Hashing(2**31 - 1)
        inputs = keras.Input((), dtype="int32")
        back = IntegerLookup(vocabulary=[7, 0, 1], invert=True)(lookup(inputs))
        model = keras.Model(inputs, [lookup(inputs), hashing(inputs), back])
    expected = [[2, 3, 0, 1, 0], RECORDED["hashing"][2][:5], [0, 1, -1, 7, -1]]
    assert_recorded(model.predict(ids, verbose=0), expected)
    (batch,) = strategy.distribute_dataset(Dataset.from_tensor_slices(ids).batch(5))
    step = instep.function(lambda x: strategy.gather(strategy.run(model, (x,)), 0))
    assert_recorded(step(batch), expected)
    for call in (model, model.predict):  # Two layers take this input, so it must fit on a device.
        with pytest.raises(ValueError, match="would cut it"):
            call(np.array([2**40]))


@pytest.mark.every_count
@testing.generate(SEVERAL)
def test_a_model_begins_with_a_feature_space(strategy):
    with strategy.scope():
        space = cases.feature_space(keras)
        space.adapt(cases.TABLE, verbose=0)
        models = [keras.Model(space.get_inputs(), space.get_encoded_features()), keras.Sequential([space])]
    for model in models:
        assert_recorded(model.predict(cases.ROWS, verbose=0), RECORDED["feature_spaces"][0])


def test_text_that_no_single_layer_takes_is_refused():
    inputs = keras.Input((1,), dtype="string")
    with pytest.raises(ValueError, match=r"dataset\.map"):
        keras.Model(inputs, [StringLookup(vocabulary=WORDS)(inputs), Hashing(3)(inputs)]).predict([["fire"]])
    with (strategy := mirrored(2)).scope():
        model = keras.Model(inputs, TextVectorization(vocabulary=WORDS)(inputs))
    with pytest.raises(ValueError, match="output_sequence_length"):
        model.predict(own_batches(strategy, Dataset.from_tensor_slices(["a b", "c"]), 2))


@pytest.mark.every_count
def test_workers_that_hold_one_replica_count_its_rows_once():
    program = """
        import instep
        import numpy as np

        strategy = instep.MultiWorkerMirroredStrategy(tensor=2)
        lookup = instep.layers.IntegerLookup(output_mode="tf_idf")
        lookup.adapt(strategy.distribute_dataset(instep.data.Dataset.from_tensor_slices([[1], [1], [2]]).batch(2)))
        np.testing.assert_allclose(lookup.idf_weights[1:], np.log([1 + 3 / 3, 1 + 3 / 2]), 1e-6)
    """
    launch(2, script(program))
