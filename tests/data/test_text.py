"""StringLookup, and rows of unequal length."""

import sys

import instep
from instep import testing
from instep.data import Dataset
from instep.layers import StringLookup
from instep.testing import strategies as named

import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import layers

VOCABULARY = ["earth", "wind", "and", "fire"]
TOKENS = np.array([["fire", "and", "earth", "michigan"]])


@testing.generate(testing.combine(strategy=[named.default, named.mirrored_2, named.multi_worker_2x1]))
def test_a_leading_lookup_runs_on_the_host(strategy):
    with strategy.scope():
        inputs, lookup = keras.Input((None,), dtype="string"), StringLookup(mask_token="")
        lookup.set_vocabulary(VOCABULARY)
        model = keras.Model(inputs, lookup(inputs))
    sources = [TOKENS, TOKENS.astype(object), TOKENS.astype(bytes), TOKENS.tolist(), (batch for batch in [(TOKENS,)])]
    sources += [
        Dataset.from_tensor_slices(TOKENS).batch(2),
        strategy.distribute_datasets_from_function(lambda c: [TOKENS][c.input_pipeline_id :]),
    ]
    for source in sources:
        assert model.predict(source, verbose=0).tolist() == [[5, 4, 2, 1]]
    assert model(TOKENS).tolist() == model.predict_on_batch(TOKENS).tolist() == [[5, 4, 2, 1]]
    assert "tensorflow" not in sys.modules


def test_a_model_trains_on_text_as_on_its_numbers_and_is_saved_with_its_vocabulary():
    numbers = np.random.default_rng(0).integers(0, 5, (9, 3))
    text, y, results = np.array(["?", *VOCABULARY])[numbers], numbers[:, :1].astype("float32"), []
    for x, front in ((numbers, []), (text, [StringLookup(vocabulary=VOCABULARY)])):
        keras.utils.set_random_seed(0)
        with mirrored(2).scope():
            model = keras.Sequential([*front, layers.Embedding(5, 2), layers.Flatten(), layers.Dense(1)])
            model.compile("sgd", "mse")
        results.append(
            [
                model.fit(x, y, shuffle=False, verbose=0, **o).history
                for o in ({"validation_split": 0.3}, {"validation_data": (x, y)})
            ]
        )
    assert_same(*results)
    model.save("model.keras")
    assert_same(keras.saving.load_model("model.keras").predict(text, verbose=0), model.predict(text, verbose=0))


def test_each_text_input_goes_through_its_own_lookup():
    inputs = {
        "word": keras.Input((1,), dtype="string", name="word"),
        "city": keras.Input((1,), dtype="string", name="city"),
        "n": keras.Input((1,), name="n"),
    }
    outputs = [
        StringLookup(vocabulary=VOCABULARY)(inputs["word"]),
        StringLookup(vocabulary=["Zürich", "fire"], output_mode="one_hot")(inputs["city"]) * inputs["n"],
    ]
    data = {"word": np.array([["fire"]]), "city": np.array([["Zürich"]]), "n": np.array([[3.0]])}
    assert [output.tolist() for output in keras.Model(inputs, outputs).predict(data, verbose=0)] == [[[4]], [[0, 3, 0]]]


def test_adapt_ranks_tokens_and_the_modes_encode_them():
    data = [["a", "c", "d"], ["d", "z", "b", ""]]
    lookup = StringLookup(mask_token="", max_tokens=5)
    lookup.adapt(Dataset.from_tensor_slices(data).padded_batch(2))
    assert lookup.get_vocabulary() == ["", "[UNK]", "d", "z", "c"]
    assert StringLookup(vocabulary=lookup.get_vocabulary(), mask_token="", invert=True)([2, 1, 9]).tolist() == [
        "d",
        "[UNK]",
        "[UNK]",
    ]
    row = np.array([["d", "d", "", "q"]])
    for mode, expected in {
        "multi_hot": [1, 1, 0],
        "count": [1, 2, 0],
        "tf_idf": [np.log(10 / 3) / 2, 2 * np.log(5 / 3), 0],
    }.items():
        lookup = StringLookup(mask_token="", max_tokens=3, output_mode=mode)
        lookup.adapt(data)
        assert_same(lookup(row), np.array([expected]))
    assert set(StringLookup(vocabulary=["a"], num_oov_indices=2)(list("bcdefgh")).tolist()) == {0, 1}


@pytest.mark.parametrize("content", [b"earth\nw\xc3\xafnd", b"\xef\xbb\xbfearth\r\nw\xc3\xafnd\r\n\r\n"])
def test_a_vocabulary_file_as_editors_save_it(tmp_path, content):
    (tmp_path / "words.txt").write_bytes(content)
    assert StringLookup(vocabulary="words.txt").get_vocabulary(include_special_tokens=False) == ["earth", "wïnd"]


def test_bad_vocabularies_and_tokens():
    for text, options in {
        "appears 2 times": ["a", "a"],
        "unknown token": ["a", "[UNK]"],
        "empty": [],
        "cannot be read": "absent.txt",
    }.items():
        with pytest.raises(ValueError, match=text):
            StringLookup(vocabulary=options)
    with pytest.raises(ValueError, match="'b' is not in the vocabulary"):
        StringLookup(vocabulary=["a"], num_oov_indices=0)(["b"])
    with pytest.raises(RuntimeError, match="no vocabulary"):
        StringLookup()(["b"])
    with pytest.raises(ValueError, match=r"dataset\.map"):
        instep.function(StringLookup(vocabulary=["a"]))(TOKENS)


@testing.generate(testing.combine(strategy=[named.mirrored_2, named.multi_worker_2x1]))
def test_batches_padded_to_their_own_longest_row(strategy):
    generator = np.random.default_rng(0)
    y = generator.integers(0, 2, 100)
    rows = [
        generator.integers(1, 5, generator.integers(4, 17 if index < 50 else 9)) + 4 * label
        for index, label in enumerate(y)
    ]
    dataset = Dataset.from_tensor_slices((rows, y)).padded_batch(50)
    keras.utils.set_random_seed(0)
    with strategy.scope():
        inputs = keras.Input((None,), dtype="int32")
        features = layers.BatchNormalization(momentum=0.5)(
            layers.Conv1D(4, 3, padding="same")(layers.Embedding(9, 4)(inputs))
        )
        model, encoder = (
            keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.GlobalAveragePooling1D()(features))),
            keras.Model(inputs, features),
        )
        model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    history = model.fit(dataset, epochs=6, validation_data=dataset, verbose=0).history
    assert history["val_accuracy"][-1] > 0.5
    assert_same(model.evaluate(dataset, verbose=0), [history["val_loss"][-1], history["val_accuracy"][-1]])
    predicted = encoder.predict(dataset, verbose=0)
    assert [len(row) for row in predicted] == [16] * 50 + [8] * 50
    assert_same(predicted, [row for x, _ in dataset for row in encoder(x)])
