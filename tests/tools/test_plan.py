"""The planner, against what devices really hold."""

import json
import runpy
import sys
import zipfile
from pathlib import Path

import instep
from instep.engine.executables import OneProgram

import jax
import keras
import numpy as np
import pytest
from helpers import INSTEP, run, script
from keras import layers
from scenarios.parts import labels, normal
from state.parts import bytes_on_a_device, mlp

EXAMPLE = Path(__file__).parents[2] / "examples" / "language_model.py"


def transformer():
    return runpy.run_path(str(EXAMPLE))["make_model"](length=16, width=32, blocks=1, vocabulary=50)


class Convolutional(keras.Model):
    """It has generated names, a frozen layer, weights that four devices do not divide, and no input of its own."""

    def __init__(self):
        super().__init__()
        self.stem = [layers.Conv2D(16, 3), layers.BatchNormalization(), layers.Conv2D(32, 3), layers.Flatten()]
        self.frozen, self.head = layers.Dense(62, trainable=False), layers.Dense(7)
        self.compile(keras.optimizers.RMSprop(momentum=0.5), "mse")

    def call(self, x):
        for layer in self.stem:
            x = layer(x)
        return self.head(self.frozen(x))


@pytest.mark.parametrize(
    ("make", "shape", "data"),
    [
        (transformer, None, (labels(50, 32, 16), labels(50, 32, 16))),
        (Convolutional, (8, 8, 3), (normal(32, 8, 8, 3), normal(32, 7))),
    ],
)
def test_each_option_holds_what_the_plan_says(monkeypatch, make, shape, data):
    def measure(program, written, read, steps):
        if make is Convolutional:
            temporaries.append(
                program.jitted.lower(written, read, steps[0]).compile().memory_analysis().temp_size_in_bytes
            )
        return written, [jax.numpy.zeros(())]

    monkeypatch.setattr(OneProgram, "__call__", measure)
    plan, temporaries = instep.plan(make, 32, 4, "1GB", input_shape=shape), []
    names = ["replicated", 'shard="optimizer"', 'shard="parameters"', "mesh 2x2", "mesh 1x4"]
    assert ([option.name for option in plan.options], plan.recommended.name) == (names, "replicated")
    for option in plan.options:
        make()  # This uses up generated names.
        pasted = {"instep": instep}
        exec(option.code, pasted)
        with (option.strategy() if option.replicas < 4 else pasted["strategy"]).scope():
            model = make()
        model.train_on_batch(*data)
        assert option.weight_bytes == pytest.approx(bytes_on_a_device(model.variables), rel=0.02)
        assert option.optimizer_bytes == pytest.approx(bytes_on_a_device(model.optimizer.variables), rel=0.02)
        assert dict(getattr(pasted["strategy"], "layout_map", {})) == dict(getattr(option.strategy(), "layout_map", {}))
    assert all(1 / 2 < o.temporary_bytes / xla < 3 for o, xla in zip(plan.options, temporaries, strict=False))


def test_a_transformer_gets_the_usual_layouts():
    with instep.plan(transformer, 32, 4, "1GB").options[3].strategy().scope():
        cuts = {weight.path: weight for weight in transformer().weights}
    expected = {"query/kernel": 1, "value/bias": 0, "attention_output/kernel": 0}
    expected = {**{f"attention_0/{name}": d for name, d in expected.items()}, "up_0/kernel": 1, "down_0/kernel": 0}
    assert {path: cuts[path].layout.sharding_specs.index("model") for path in expected} == expected
    assert cuts["down_0/bias"].layout.is_fully_replicated()


def test_less_memory_asks_for_more_sharding_and_then_more_devices():
    def plan(memory, devices=8):
        return instep.plan(lambda: mlp(*[8192] * 17), 2**16, devices, memory)

    before = sum(array.nbytes for array in jax.live_arrays())
    found = [plan("64GiB")]
    found += [plan(memory) for memory in (*(option.total_bytes - 1 for option in found[0].options[:2]), "2GiB")]
    assert [own.recommended.name for own in found[:3]] == ["replicated", 'shard="optimizer"', 'shard="parameters"']
    size = 16 * 8193 * 8192 * 4
    assert (found[0].options[0].weight_bytes, found[0].options[0].traffic_bytes) == (size, 2 * size * 7 // 8)
    assert found[3].recommended is None
    assert plan("2GiB", found[3].devices_needed).recommended
    assert not plan("2GiB", found[3].devices_needed - 1).recommended
    with pytest.raises(ValueError, match=f"would fit on {found[3].devices_needed} devices"):
        found[3].strategy()
    with pytest.raises(ValueError, match="for 8 devices, and this job has 4"):
        found[0].strategy()
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 2**20


def test_planning_changes_neither_seeds_nor_names():
    def made(plans):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(1)
        for _ in range(plans):
            instep.plan(lambda: keras.Sequential([keras.Input((2,)), layers.Dense(2)]), 4, 2, "1MB")
        (kernel, _) = keras.Sequential([keras.Input((2,)), layers.Dense(2)]).weights
        return kernel.path, kernel.numpy().tolist()

    assert made(1) == made(0)


def test_the_command_reads_a_file_or_a_function():
    model = mlp(64, 512, 64)
    model.compile(keras.optimizers.SGD(momentum=0.9), "mse")
    model.save("my model.keras")
    options = ["--batch-size", 4, "--devices", 4, "--memory", "300kB"]
    found = json.loads(run([*INSTEP, "plan", "my model.keras", *options, "--json"]).stdout)
    assert (found["parameters"], found["optimizer"]) == (model.count_params(), "SGD")
    assert found["recommended"]["mesh"] == {"batch": 1, "model": 4}
    body = "def build():\n    print('hello')\n    return keras.Sequential(list(map(keras.layers.Dense, [512, 64])))"
    script("import keras", body, name="models.py")
    text = run([*INSTEP, "plan", "models:build", *options, "--input-shape", 64]).stdout
    assert all(part in text for part in ("Recommended: mesh 1x4", "4 pieces of (64, 128)", "| 0 | 1 | 2 | 3 |"))
    assert "hello" not in text


def saved_lambda():
    model = keras.Sequential([keras.Input((1,)), layers.Lambda(lambda x: (open("ran", "w").close(), x)[1])])
    model.save("lambda.keras")
    Path("ran").unlink()
    return "lambda.keras"


def empty_zip():
    zipfile.ZipFile("empty.keras", "w").close()
    return "empty.keras"


@pytest.mark.filterwarnings("ignore:The object being serialized")
@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        (lambda: "absent.keras", {}, "does not exist"),
        (lambda: script("text", name="text.keras"), {}, "is no .keras file"),
        (empty_zip, {}, "is no .keras file"),
        (saved_lambda, {}, "without running your code"),
        (lambda: "absent:build", {}, "cannot be imported"),
        (lambda: script("def make(n): pass") + ":build", {}, "no function 'build'. It has: make"),
        (lambda: script("def make(n): pass") + ":make", {}, "without arguments"),
        (lambda: dict, {}, "got a dict"),
        (lambda: Convolutional, {}, "--input-shape"),
        (lambda: transformer, {"memory": 16}, "with its unit"),
        (lambda: transformer, {"devices": 0}, "devices is 0"),
    ],
)
def test_bad_input_is_named_with_its_repair(source, changes, message):
    with pytest.raises(instep.InputError, match=message):
        instep.plan(source(), **{"batch_size": 4, "devices": 2, "memory": "1GiB", **changes})
    assert not Path("ran").exists()


@pytest.mark.every_count
def test_the_example_learns_the_same_under_both_maps():
    lines = run([sys.executable, EXAMPLE, "--steps", 40]).stdout.splitlines()
    bits = [float(line.split(": ")[1].split()[0]) for line in lines]
    assert bits[0] < 4.5
    np.testing.assert_allclose(bits[1], bits[0], atol=0.005)


def test_input_shape_fixes_a_length_that_the_model_leaves_open():
    def make(length):
        model = keras.Sequential([keras.Input((length,), dtype="int32"), layers.Embedding(50, 8), layers.Dense(4)])
        model.compile("adam", "mse")
        return model

    given = instep.plan(lambda: make(None), 8, 2, "1GiB", input_shape=(12,))
    assert given.as_dict()["options"] == instep.plan(lambda: make(12), 8, 2, "1GiB").as_dict()["options"]
