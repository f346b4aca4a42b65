"""Programs that run both on Keras with TensorFlow and on instep. As a script it records what TensorFlow gives:

    KERAS_BACKEND=tensorflow .venv-foreign/bin/python tests/data/text_cases.py

`api` has Keras, as `api.keras`, and tf.data's or instep's datasets, as `api.data`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

RECORDS = Path(__file__).with_name("from_tensorflow")
TEXTS = [
    "The cat, the DOG; and the bird!",
    "  the\tdog\nbarks\x0bat\x0cthe\rcat ",
    "",
    "Ünïcode ÄND ß stay\u00a0as\u2003they\x1care — “quoted” 日本語",
    "don't stop_me (now) [UNK] a-b",
    "the the the bird",
    "!!!",
]
# FarmHash has another formula above 3, 7, 16, 32 and 64 bytes.
WORDS = ["", "é", "日本語", "a\0b", *(("farm" * 50)[:length] for length in (1, 3, 4, 8, 16, 17, 32, 33, 64, 65, 200))]
IDS = [0, 1, -1, 7, -13, 2**24 + 1, 2**31 - 1, -(2**31), 2**32 + 7, 2**53 + 1, 2**63 - 1, -(2**63)]
TOKENS = [["a", "c", "d"], ["d", "z", "b"], ["d", "", "c"], ["q", "q", "q"]]
NUMBERS = [[12, 2**40, 0], [12, -5, 36], [2**40, 12, -1], [7, 7, 7]]
TABLE = {
    "age": np.random.default_rng(0).normal(40, 12, 150).astype("float32"),
    "pay": np.random.default_rng(1).lognormal(3, 1, 150).astype("float32"),
    "town": np.random.default_rng(2).choice(["Oslo", "Zürich", "Lima", "Kyoto"], 150),
    "job": np.random.default_rng(3).choice(["cook", "pilot", "nurse"], 150),
    "shop": np.random.default_rng(4).integers(-3, 4, 150) * 1000,
    "user": np.random.default_rng(5).integers(0, 2**30, 150),
}
ROWS = {name: np.array([*column[:3], "new" if column.dtype.kind == "U" else 5]) for name, column in TABLE.items()}
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def plain(value):
    """As JSON holds it."""
    if isinstance(value, dict | list | tuple):
        return {k: plain(v) for k, v in value.items()} if isinstance(value, dict) else list(map(plain, value))
    if hasattr(value, "shape"):
        return plain(np.asarray(value).tolist())
    return value.decode() if isinstance(value, bytes) else round(value, 6) if isinstance(value, float) else value


@case
def hashing(api):
    hashing, found = api.keras.layers.Hashing, []
    inputs = [WORDS, [b"\xff\xfe", b"x"], np.array(IDS), np.int32(IDS[:8]), np.uint8([0, 200]), [True, False], "a"]
    inputs += [np.array([2**64 - 1], "uint64"), np.float32([1.9, -1.9, 1e10])]
    for salt in (None, 133, [2**62 + 1, -7]):
        found += [hashing(2**31 - 1, salt=salt)(x) for x in inputs]
    for mode in ("int", "one_hot", "multi_hot", "count"):
        found += [hashing(4, "", output_mode=mode)(TOKENS), hashing(4, 0, output_mode=mode)(np.array(NUMBERS))]
        found += [hashing(3, output_mode=mode)(x) for x in (["a", "b"], [["a"], ["b"]])]
    return [*found, hashing(1, "a")(["a", "b"])]


@case
def crossing(api):
    layer, words, ids = api.keras.layers.HashedCrossing, np.array(WORDS[4:], object), np.array(IDS[1:])
    found = [layer(2**31 - 1)(x) for x in ([words, ids], [ids, ids[::-1], words], [ids[:, None], ids[:, None]])]
    return [*found, layer(5, "one_hot")([words, words[::-1]]), layer(99)([np.array("a"), np.array(3)])]


@case
def unknown_tokens(api):
    layers, found = api.keras.layers, []
    for salt in (None, 5, (1, 2)):
        for mask in (None, ""):
            found.append(layers.StringLookup(None, 97, mask, vocabulary=["f", "é"], salt=salt)(WORDS))
        found.append(layers.IntegerLookup(None, 97, 0, vocabulary=[7], oov_method="farmhash", salt=salt)(np.array(IDS)))
    return [*found, layers.IntegerLookup(num_oov_indices=97, vocabulary=[2**53 + 1, -1])(np.array(IDS))]


@case
def lookups(api):
    found = []
    for kind, rows, mask in (("StringLookup", TOKENS, ""), ("IntegerLookup", NUMBERS, 0)):
        make, rows = getattr(api.keras.layers, kind), np.array(rows)
        for mode in ("int", "one_hot", "multi_hot", "count", "tf_idf"):
            for options in ({}, {"mask_token": mask, "num_oov_indices": 2, "max_tokens": 5}):
                layer = make(output_mode=mode, **options)
                layer.adapt(rows[:3])
                found += [layer.get_vocabulary(), layer(rows), layer(rows[0]), layer(rows[:, :1])]
        for data in (rows[:, 0], api.data.Dataset.from_tensor_slices(rows.ravel()).batch(5)):
            layer = make(9, output_mode="tf_idf", pad_to_max_tokens=True)
            layer.adapt(data)
            found.append(layer(rows))
        layer = make(vocabulary=rows[0, :2].tolist(), mask_token=mask, invert=True)
        found.append(np.asarray(layer(np.array([[0, 1, 2], [3, 4, -2]]))).astype(object))
    return found


@case
def vectorization(api):
    found = []
    for options in [
        {},
        {"max_tokens": 6, "output_sequence_length": 4},
        {"standardize": "lower", "output_sequence_length": 9},
        {"standardize": "strip_punctuation", "split": "character", "max_tokens": 20, "ngrams": 2},
        {"standardize": None, "ngrams": (3, 1)},
        *({"output_mode": mode, "ngrams": 2, "max_tokens": 12} for mode in ("multi_hot", "count", "tf_idf")),
        {"output_mode": "tf_idf", "max_tokens": 30, "pad_to_max_tokens": True},
    ]:
        layer = api.keras.layers.TextVectorization(**options)
        layer.adapt(api.data.Dataset.from_tensor_slices(TEXTS[:-1]).batch(4))
        found += [layer.get_vocabulary(), layer(TEXTS), layer([[TEXTS[0]], ["new cat"]]), layer(TEXTS[0])]
    for options in ({}, {"output_sequence_length": 2}, {"ngrams": 2}, {"output_mode": "tf_idf"}):
        layer = api.keras.layers.TextVectorization(split=None, **options)
        layer.adapt(TOKENS[:3])
        found += [layer.get_vocabulary(), layer(TOKENS), layer(["D", "c!", "e"])]
    return found


@case
def statistics(api):
    layers, values = api.keras.layers, np.stack([TABLE["age"], TABLE["pay"]], 1)
    rows, found = api.data.Dataset.from_tensor_slices(values), []
    for data, axis in ((rows, -1), (rows.batch(16), -1), (rows.batch(16).map(lambda x: (x, x)), None)):
        layer = layers.Normalization(axis)
        layer.adapt(data)
        found.append(layer(values[:2]))
    for data, options in ((values, {}), (rows.batch(70), {}), (rows.batch(16), {"steps": 3})):
        layer = layers.Discretization(num_bins=5)
        layer.adapt(data, **options)
        found.append(list(layer.bin_boundaries))
    return found


def feature_space(keras, output_mode="concat"):
    space = keras.utils.FeatureSpace
    features = {"age": "float_normalized", "pay": space.float_discretized(4), "town": "string_categorical"}
    features |= {"job": "string_hashed", "shop": space.integer_categorical(num_oov_indices=2), "user": "integer_hashed"}
    crosses = [("town", "pay"), space.cross(("shop", "job"), 5)]
    return space(features, output_mode, crosses, crossing_dim=6, hashing_dim=3)


@case
def feature_spaces(api):
    found, rows = [], api.data.Dataset.from_tensor_slices(TABLE)
    for mode, data in (("concat", rows), ("dict", rows.batch(50)), ("concat", TABLE)):
        space = feature_space(api.keras, mode)
        space.adapt(data, verbose=0)
        found += [space(ROWS), space({name: column[0] for name, column in ROWS.items()})]
    return found


def make_folders(root):
    generator = np.random.default_rng(0)
    for index, (mode, shape) in enumerate(
        [("RGB", (9, 13, 3)), ("L", (2, 3)), ("RGBA", (12, 5, 4)), ("P", (7, 7, 3))] * 2
    ):
        (folder := root / ["dogs", "cats"][index % 3 > 0]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(generator.integers(0, 256, shape, "uint8"))
        (image.quantize(32) if mode == "P" else image).save(folder / f"{index}.{'bmp' if index == 4 else 'png'}")
        (folder / f"{index}.txt").write_text(f"text {index} é", encoding="utf-8")
    return root


@case
def folders(api):
    images, texts, found = api.keras.utils.image_dataset_from_directory, api.keras.utils.text_dataset_from_directory, []
    with tempfile.TemporaryDirectory() as folder:
        root = str(make_folders(Path(folder)))
        methods = ("bilinear", "nearest", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic")
        for options in [
            *({"interpolation": method} for method in methods),
            {"crop_to_aspect_ratio": True, "label_mode": "binary", "color_mode": "rgba"},
            {"pad_to_aspect_ratio": True, "label_mode": "categorical", "data_format": "channels_first"},
        ]:
            dataset = images(root, image_size=(4, 5), shuffle=False, verbose=False, **options)
            x, y = next(iter(dataset))
            found.append([np.asarray(x).reshape(8, -1)[:, ::7], y, list(x.shape), np.asarray(x).dtype.name])
        for part in images(root, validation_split=0.3, subset="both", seed=3, class_names=["dogs", "cats"]):
            found += [part.class_names, [Path(path).name for path in part.file_paths]]
        found.append(list(texts(root, batch_size=3, shuffle=False, max_length=6)))
        found.append(list(texts(root, [3, 1, 4, 1, 5, 9, 2, 6], batch_size=None, shuffle=False)))
    return found


def moved_model(keras):
    """One of each layer, with vocabularies that are given and adapted."""
    words, tags = keras.layers.TextVectorization(output_mode="tf_idf"), keras.layers.StringLookup(num_oov_indices=50)
    words.adapt(TEXTS)
    tags.adapt(TOKENS)
    ids = keras.layers.IntegerLookup(vocabulary=[2**53 + 1, 7], num_oov_indices=3, output_mode="count")
    kinds = {"text": "string", "tag": "string", "id": "int64", "name": "string"}
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in kinds.items()}
    layers = {"text": words, "tag": tags, "id": ids, "name": keras.layers.Hashing(1000, salt=4)}
    return keras.Model(inputs, {name: layers[name](x) for name, x in inputs.items()})


MOVED_INPUTS = {
    "text": np.array(TEXTS[:4], object)[:, None],
    "tag": np.array([["d"], ["new"], ["other"], ["é"]], object),
    "id": np.array(IDS[-4:])[:, None],
    "name": np.array(WORDS[-4:], object)[:, None],
}

if __name__ == "__main__":
    import tensorflow as tf

    RECORDS.mkdir(exist_ok=True)
    results = {name: function(tf) for name, function in CASES.items()}
    (model := moved_model(tf.keras)).save(RECORDS / "model.keras")
    results["moved_model"] = model({name: tf.constant(x) for name, x in MOVED_INPUTS.items()})
    (space := feature_space(tf.keras)).adapt(TABLE, verbose=0)
    space.save(str(RECORDS / "space.keras"))
    lines = (f"{json.dumps(name)}: {json.dumps(plain(own), separators=(',', ':'))}" for name, own in results.items())
    (RECORDS / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
