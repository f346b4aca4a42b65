"""`instep predict`, and pretrained weights."""

import csv
import json
import os
from pathlib import Path

import instep
from instep.tools.zoo import results
from instep.tools.zoo.pretrained import Pretrained
from instep.tools.zoo.views import View
from tools.zoo.parts import command, encoded, photo, result_in, write

import keras
import numpy as np
import pytest
from helpers import INSTEP, assert_same, run
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from safetensors.numpy import save_file

COLOURS = {"=red()": (250, 0, 0), 'green, "dark"': (0, 90, 0), "blå": (0, 0, 200)}


@pytest.fixture
def colours():
    """A model folder whose model names an image's strongest channel."""
    layers = [keras.layers.Rescaling(0.01), keras.layers.GlobalAveragePooling2D(), keras.layers.Softmax()]
    os.mkdir("model")
    keras.Sequential([keras.Input((4, 4, 3)), *layers]).save("model/model.keras")
    Path("model/model.json").write_text(results.describe_input(View(4, 3, 4), list(COLOURS)))
    red, green, blue = (encoded(Image.new("RGB", (9, 7), colour)) for colour in COLOURS.values())
    for path, content in {"in/b.PNG": green, "in/a/z.JPEG": blue, "in/c, d.png": red, "=1+1": red}.items():
        write(path, content)
    for path in ("in/.hidden.png", "in/notes.txt"):
        write(path, b"litter")


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def chance(level):
    return f"{np.exp(level / 100) / (np.exp(level / 100) + 2):.6f}"


EXPECTED = [
    ["file", "class_index", "label", "probability"],
    ["./=1+1", "0", "'=red()", chance(250)],
    ["in/a/z.JPEG", "2", "blå", chance(200)],
    ["in/b.PNG", "1", 'green, "dark"', chance(90)],
    ["in/c, d.png", "0", "'=red()", chance(250)],
]


def test_one_row_for_each_image_in_order_and_as_text(colours):
    command("predict --model-dir model --batch-size 3 --output new/out.csv =1+1 in in/b.PNG")
    assert rows_of("new/out.csv") == EXPECTED


def test_two_workers_name_the_unreadable_images_and_finish_the_rest(colours):
    write("in/a/cut.jpg", encoded(photo(width=300), "JPEG")[:-400])
    write("in/z.png", b"<html>")
    line = "predict --model-dir model --workers 2 --output out.csv =1+1 in"
    lines = run([*INSTEP, *line.split()], code=2).stderr.splitlines()
    assert rows_of("out.csv") == EXPECTED
    assert len(lines) == 3
    assert "in/a/cut.jpg cannot be read: it is damaged" in lines[0]
    assert "in/z.png cannot be read: it is not a JPEG" in lines[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--output out.csv in", "Give one of --model-dir and --pretrained"),
        ("--model-dir model --pretrained model --output out.csv in", "Give one of"),
        ("--model-dir in --output out.csv in", "has no model.keras"),
        ("--model-dir model --output out.csv absent", "absent does not exist"),
        ("--model-dir model --output out.csv model", "holds no files named like images"),
        ("--model-dir model --output in/b.PNG in/a", "named like an image"),
        ("--model-dir model --output in in", "is a folder"),
        ("--model-dir model --output out.csv/below in", "cannot be written"),
        ("--pretrained ./absent --output out.csv in", "does not exist"),
        ("--pretrained model --output out.csv in", "needs model.safetensors"),
    ],
)
def test_bad_input_exits_2_and_leaves_the_output(colours, line, message):
    write("out.csv", b"earlier")
    assert message in command(f"predict {line}", 2).stderr
    assert Path("out.csv").read_text() == "earlier"


def test_a_model_file_never_runs_code(colours):
    keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Lambda(lambda x: x[:, 0, 0])]).save("model/model.keras")
    assert "model.keras cannot be loaded" in command("predict --model-dir model --output out.csv in", 2).stderr


MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def reference(pixels, blocks, is_bottleneck, classes):
    """PyTorch's ResNet in NumPy. It makes up each weight as it needs it, and returns those with the logits."""
    draw, weights = np.random.default_rng(0), {}

    def weight(name, shape, middle, spread):
        weights[name] = middle + spread * (draw.random(shape, np.float32) - 0.5)
        return weights[name]

    def windows(x, size, stride):
        padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2])
        return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def layer(x, convolution, norm, width, size, stride=1):
        kernel = weight(f"{convolution}.weight", (width, len(x), size, size), 0, 4 / size / len(x) ** 0.5)
        x = np.tensordot(kernel, windows(x, size, stride), ([1, 2, 3], [0, 3, 4]))
        middles = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        scale, bias, mean, variance = (weight(f"{norm}.{n}", width, m, 0.5)[:, None, None] for n, m in middles.items())
        weights[f"{norm}.num_batches_tracked"] = np.array(9)
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias

    x = layer(((pixels / 255 - MEAN) / STD).transpose(2, 0, 1), "conv1", "bn1", 64, 7, 2).clip(0)
    x = windows(x, 3, 2).max((3, 4))
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block in range(blocks[stage - 1]):
            name, stride, y = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1, x
            shapes = (
                [(width, 1), (width, 3, stride), (4 * width, 1)] if is_bottleneck else [(width, 3, stride), (width, 3)]
            )
            for n, shape in enumerate(shapes, 1):
                y = layer(y.clip(0), f"{name}.conv{n}", f"{name}.bn{n}", *shape)
            if y.shape != x.shape:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", len(y), 1, stride)
            x = (x + y).clip(0)
    return weights, weight("fc.weight", (classes, len(x)), 0, 0.02) @ x.mean((1, 2)) + weight("fc.bias", classes, 0, 1)


def write_pretrained(size):
    """Return the logits of photo.png."""
    write("photo.png", encoded(photo()))
    pixels = np.asarray(photo().resize((53, 40), Image.Resampling.BICUBIC))[4:36, 10:42]
    weights, logits = reference(pixels, (2, 2, 2, 2) if size == 18 else (3, 4, 6, 3), size == 50, classes=3)
    own = {"input_size": [3, 32, 32], "interpolation": "bicubic", "crop_pct": 0.8, "mean": MEAN, "std": STD}
    config = {"architecture": f"resnet{size}", "num_classes": 3, "label_names": list("abc"), "pretrained_cfg": own}
    write("weights/config.json", json.dumps(config).encode())
    save_file(weights, "weights/model.safetensors")
    return logits


@pytest.mark.parametrize("size", [50, pytest.param(18, marks=pytest.mark.every_count)])
def test_a_pretrained_resnet_agrees_with_an_independent_one(size):
    logits = write_pretrained(size)
    command("predict --pretrained weights --output out.csv photo.png")
    _, index, label, probability = rows_of("out.csv")[1]
    assert (int(index), label) == (logits.argmax(), "abc"[logits.argmax()])
    assert 0.4 < float(probability) < 0.99
    assert_same(float(probability), np.exp(logits.max()) / np.exp(logits).sum())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b"{", "does not describe"),
        ("config.json", b'{"architecture": "vit_base"}', "its architecture is vit_base"),
        ("model.safetensors", b"\x80\x04pickle", "truncated or damaged"),
    ],
)
def test_other_weights_are_refused(name, content, message):
    write_pretrained(18)
    write(f"weights/{name}", content)
    with pytest.raises(instep.InputError, match=message):
        Pretrained("weights")


@pytest.mark.every_count
def test_fine_tuning_keeps_the_body_and_learns_a_persons_own_classes():
    write_pretrained(18)
    for number in range(20):
        tint = Image.new("RGB", (60, 45), ("red", "blue")[number % 2])
        write(
            f"data/{('red', 'blue')[number % 2]}/{number}.jpg", encoded(Image.blend(photo(number), tint, 0.7), "JPEG")
        )
    command("train imagenet --data-dir data --pretrained weights --batch-size 8 --model-dir out -ds off")
    assert (result_in("out")["accuracy"], result_in("out")["steps"]) == (1, 20)
    before, after = instep.zoo.load_pretrained("weights"), keras.models.load_model("out/model.keras")
    kernels = [np.ravel(model.get_layer("conv1").kernel) for model in (before, after)]
    assert np.corrcoef(kernels)[0, 1] > 0.99
    command("predict --model-dir out --output out.csv data")
    assert [row[2] for row in rows_of("out.csv")[1:]] == ["blue"] * 10 + ["red"] * 10
