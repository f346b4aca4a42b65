"""The layers for text and tables by themselves, beside what TensorFlow gave."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import instep
from instep import tf
from instep.data import Dataset
from instep.layers import FeatureSpace, HashedCrossing, Hashing, IntegerLookup, StringLookup, TextVectorization

import cloudpickle
import jax
import keras
import numpy as np
import pytest
from helpers import assert_same, run, script
from PIL import Image

from . import text_cases as cases

RECORDED = json.loads((cases.RECORDS / "results.json").read_text())
RELEASED = Path(__file__).parents[1] / "survival" / "crc32-lookup"


def assert_recorded(actual, expected, path="result"):
    """Integers must be equal, however large."""
    actual = cases.plain(actual)
    if isinstance(expected, dict | list):
        assert len(actual) == len(expected), path
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_recorded(actual[key], expected[key], f"{path}[{key!r}]")
    else:
        assert actual == (pytest.approx(expected, 1e-5, 2e-4) if isinstance(expected, float) else expected), path


@pytest.mark.parametrize("name", cases.CASES)
def test_a_program_gives_what_it_gave_with_tensorflow(name):
    assert_recorded(cases.CASES[name](tf), RECORDED[name])
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("bins", [1, 7, 2**16, 2**31 - 1])
def test_a_device_crosses_as_the_host_does(bins):
    columns = list(np.random.default_rng(0).integers(-(2**31), 2**31, (3, 500), "int32"))
    assert jax.jit(HashedCrossing(bins))(columns).tolist() == HashedCrossing(bins)(columns).tolist()


def test_what_keras_saved_with_tensorflow_opens_and_is_saved_again():
    model, space = (keras.saving.load_model(cases.RECORDS / name) for name in ("model.keras", "space.keras"))
    for _ in range(2):
        assert_recorded(model.predict(cases.MOVED_INPUTS, verbose=0), RECORDED["moved_model"])
        assert_recorded(space(cases.ROWS), RECORDED["feature_spaces"][0])
        model.save("model.keras")
        space.save("space.keras")
        model, space = map(keras.saving.load_model, ("model.keras", "space.keras"))


def test_keras_has_the_names_after_importing_instep_alone():
    program = f"""
        import sys
        import instep
        import keras

        assert "instep.layers" not in sys.modules and "Hashing" in dir(keras.layers)
        print(keras.saving.load_model({str(RELEASED / "model.keras")!r}).predict([["wind"]], verbose=0).item())
        from keras.layers import IntegerLookup

        assert IntegerLookup is instep.layers.IntegerLookup and keras.utils.FeatureSpace is instep.layers.FeatureSpace
    """
    assert float(run([sys.executable, script(program)]).stdout) == 7


def test_what_the_release_saved_keeps_its_buckets():
    expected = json.loads((RELEASED / "predictions.json").read_text())

    def predicted(model):
        return dict(zip(expected, np.ravel(model(np.array(list(expected))[:, None])).tolist(), strict=True))

    def new_model(**options):
        lookup = StringLookup(vocabulary=["earth", "wind"], num_oov_indices=5, mask_token="", **options)
        return keras.Sequential([keras.Input((1,), dtype="string"), lookup, keras.layers.Embedding(8, 1)])

    loaded, restored = keras.saving.load_model(RELEASED / "model.keras"), new_model()
    instep.Checkpoint(shutil.copytree(RELEASED / "checkpoint", "old"), model=restored).restore()
    loaded.save("again.keras")
    loaded.save_weights("again.weights.h5")
    with instep.Checkpoint("again", model=restored) as checkpoint:
        checkpoint.save(1)
    from_weights, from_checkpoint, told, untold = new_model(), new_model(), new_model(oov_method="crc32"), new_model()
    from_weights.load_weights("again.weights.h5")
    instep.Checkpoint("again", model=from_checkpoint).restore()
    told.load_weights(RELEASED / "model.weights.h5")
    for model in (loaded, restored, keras.saving.load_model("again.keras"), from_weights, from_checkpoint, told):
        assert predicted(model) == expected
    with pytest.warns(UserWarning, match='oov_method="crc32"'):
        untold.load_weights(RELEASED / "model.weights.h5")
    assert predicted(untold) != expected


def test_a_checkpoint_holds_what_was_adapted():
    def layers():
        return {"words": TextVectorization(output_mode="tf_idf"), "bins": keras.layers.Discretization(num_bins=5)}

    saved, new = layers(), layers()
    saved["words"].adapt(cases.TEXTS)
    saved["bins"].adapt(np.stack([cases.TABLE["age"], cases.TABLE["pay"]], 1))
    with instep.Checkpoint("run", **saved) as checkpoint:
        checkpoint.save(1)
    instep.Checkpoint("run", **new).restore()
    assert_recorded(new["words"](cases.TEXTS[:4]), RECORDED["moved_model"]["text"])
    assert_recorded(list(new["bins"].bin_boundaries), RECORDED["statistics"][3])
    with pytest.raises(ValueError, match="other lookup"):
        instep.Checkpoint("run", words=new["bins"]).restore()


def test_layers_work_in_threads_and_after_pickling():
    words = TextVectorization(standardize=lambda x: np.char.upper(x), split=lambda x: np.char.split(x, "-"))
    words.adapt(["a-b", "b-c-b"])
    ids, space = IntegerLookup(vocabulary=[2**40, 5]), cases.feature_space(keras)
    space.adapt(cases.TABLE, verbose=0)
    function = pickle.loads(cloudpickle.dumps(lambda text, n, row: (words(text), ids(n), space(row))))
    row = {name: np.repeat(column[:1], 60) for name, column in cases.ROWS.items()}
    rows = Dataset.from_tensor_slices((["c-x", "B-a"] * 30, np.array([5, 2**40, 0] * 20), row))
    ((texts, numbers, features),) = rows.map(function, num_parallel_calls=4).batch(60)
    assert (texts.tolist(), numbers.tolist()) == ([[3, 1], [2, 4]] * 30, [2, 1, 0] * 20)
    assert_recorded(features, [RECORDED["feature_spaces"][1]] * 60)


def test_an_integer_vocabulary_from_a_file_and_counted_batch_by_batch():
    Path("ids.txt").write_bytes(b"\xef\xbb\xbf9007199254740993\r\n-4\r\n")
    assert IntegerLookup(vocabulary="ids.txt")([-4, 2**53 + 1, 2**53]).tolist() == [2, 1, 0]
    lookup = IntegerLookup()
    for batch in ([1, 2], [2, 3]):
        lookup.update_state(np.array(batch))
    lookup.finalize_state()
    assert lookup.get_vocabulary() == [-1, 2, 3, 1]


def test_a_folder_of_images_with_the_defaults():
    for index in range(40):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 30), (index * 6,) * 3).save(f"photos/{index % 2}/{index}.jpg")
    dataset = keras.utils.image_dataset_from_directory("photos")
    assert isinstance(dataset, Dataset) and dataset.class_names == ["0", "1"]
    orders = []
    for _ in range(2):
        x, y = map(np.concatenate, zip(*dataset, strict=True))
        orders.append((x[:, 0, 0, 0] / 6).round().astype(int).tolist())
        assert (x.shape, x.dtype, y.tolist()) == ((40, 256, 256, 3), "float32", [index % 2 for index in orders[-1]])
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == list(range(40))
    Path("photos/1/cut.jpg").write_bytes(Path("photos/1/1.jpg").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cut\.jpg cannot be read"):
        list(keras.utils.image_dataset_from_directory("photos", image_size=8))


def test_bicubic_resizing_and_grey_images():
    """TensorFlow takes this filter from a table, and libpng rounds greys otherwise, so neither is among the records."""
    Path("photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7), "uint16")
    Image.fromarray(pixels * 257).save("photos/deep.png")
    options = {"color_mode": "grayscale", "image_size": (9, 11), "interpolation": "bicubic", "batch_size": None}
    (image,) = keras.utils.image_dataset_from_directory("photos", None, **options)
    assert_same(image, keras.ops.image.resize(np.float32(pixels)[..., None], (9, 11), "bicubic"), atol=1e-3)


def adapted(layer, data, **options):
    layer.adapt(data, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Hashing(0), "num_bins"),
        (lambda: Hashing(3, salt=(1, 2, 3)), "salt"),
        (lambda: Hashing(3, mask_value="")([1]), "one type"),
        (lambda: Hashing(3)(["a", float("nan")]), "missing values"),
        (lambda: Hashing(3, output_mode="count", sparse=True), "sparse"),
        (lambda: HashedCrossing(3)([np.zeros(2), np.zeros(2)]), "Discretization"),
        (lambda: HashedCrossing(3)([[1], [1, 2]]), "shapes"),
        (lambda: IntegerLookup(vocabulary=[1])(["a"]), "StringLookup"),
        (lambda: IntegerLookup(vocabulary=[1])(np.array([np.nan])), "missing values"),
        (lambda: IntegerLookup(vocabulary=[1], num_oov_indices=0)([2]), "not in the vocabulary"),
        (lambda: IntegerLookup(salt=1), "farmhash"),
        (lambda: StringLookup(vocabulary=["a"])([["a"], ["a", "b"]]), "differ in length"),
        (lambda: TextVectorization(vocabulary=["a"])([b"\xff"]), "encoding="),
        (lambda: TextVectorization(vocabulary=["a"])([["a", "b"]]), "split=None"),
        (lambda: TextVectorization(split="comma"), "whitespace"),
        (lambda: TextVectorization(ragged=True), "padded"),
        (lambda: TextVectorization(output_mode="count", output_sequence_length=3), "Leave it out"),
        (lambda: adapted(TextVectorization(), []), "no rows"),
        (lambda: adapted(TextVectorization(), np.array([np.nan, "a"], object)), "missing values"),
        (lambda: adapted(IntegerLookup(), Dataset.range(3).repeat()), "never ends"),
        (lambda: adapted(IntegerLookup(), Dataset.from_tensors({"a": 1})), "Choose one"),
        (lambda: adapted(keras.layers.Normalization(), Dataset.range(0)), "no rows"),
        (lambda: adapted(keras.layers.Normalization(), Dataset.from_tensors([[np.nan]])), "missing values"),
        (lambda: adapted(keras.layers.Discretization([1.0]), np.ones(3)), "num_bins"),
        (lambda: FeatureSpace({"a": "float_normalized"})({"a": [1.0]}), "adapt first"),
        (lambda: adapted(FeatureSpace({"a": "float_normalized"}), {"b": [1.0]}), "'a' is missing"),
        (lambda: keras.utils.image_dataset_from_directory("absent"), "no folder"),
        (lambda: keras.utils.image_dataset_from_directory("."), "no files"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(instep.InputError, match=message):
        mistake()


def test_a_saved_layer_cannot_name_a_file():
    Path("secret.txt").write_text("password")
    config = keras.saving.serialize_keras_object(StringLookup())
    config["config"]["vocabulary"] = "secret.txt"
    with pytest.raises(ValueError, match="outside itself"):
        keras.saving.deserialize_keras_object(config)


def test_a_models_width_cannot_change():
    lookup = StringLookup(vocabulary=["a"], output_mode="multi_hot")
    keras.Sequential([keras.Input((1,), dtype="string"), lookup])
    with pytest.raises(ValueError, match="pad_to_max_tokens"):
        lookup.adapt(["a", "b"])
    assert lookup.get_vocabulary() == ["[UNK]", "a"]


@pytest.mark.every_count
def test_a_folder_and_a_vocabulary_in_a_bucket(s3):
    s3.copy_in(cases.make_folders(Path("pets")), "pets")
    s3.put("words.txt", b"text\n3\n")
    options = {"image_size": (4, 5), "shuffle": False, "verbose": False}
    ((x, y),) = keras.utils.image_dataset_from_directory(f"{s3.url}/pets", **options)
    assert_recorded([x.reshape(8, -1)[:, ::7], y], RECORDED["folders"][0][:2])
    ((texts, _),) = keras.utils.text_dataset_from_directory(f"{s3.url}/pets/", class_names=["dogs"], shuffle=False)
    assert TextVectorization(vocabulary=f"{s3.url}/words.txt")(texts).tolist() == [[2, 1, 1], [2, 3, 1], [2, 1, 1]]
