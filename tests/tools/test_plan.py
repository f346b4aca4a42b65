"""The planner, against what devices really hold."""

import json
import os
import runpy
import sys
import zipfile
from pathlib import Path

import instep
from instep.cluster.free_memory import host_room
from instep.engine.executables import OneProgram

import jax
import keras
import numpy as np
import pytest
from helpers import INSTEP, launch, run, script
from keras import layers
from scenarios.parts import labels, normal
from state.parts import mlp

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

    def call(self, x, training=False):
        for layer in self.stem:
            x = layer(x)
        return self.head(self.frozen(x))


def option_of(plan, **settings):
    return next(option for option in plan.options if option.settings == settings)


class Compiled(Exception):
    """It carries XLA's analysis of a step's memory."""


@pytest.fixture
def only_compiling(monkeypatch):
    def compile_alone(program, written, read, steps):
        raise Compiled(program.jitted.lower(written, read, steps[0]).compile().memory_analysis())

    monkeypatch.setattr(OneProgram, "__call__", compile_alone)


@pytest.mark.usefixtures("only_compiling")
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (transformer, {"shard": "parameters", "tensor": 2}),
        (transformer, {"shard": "optimizer", "shard_group": 2}),
        (Convolutional, {"shard": "parameters"}),
        (Convolutional, {"tensor": 4}),
    ],
)
def test_a_device_holds_what_the_plan_says(make, settings):
    data = (labels(50, 32, 16),) * 2 if make is transformer else (normal(32, 8, 8, 3), normal(32, 7))
    option = option_of(instep.plan(make, 32, 4, "1GB", batch=data), **settings)
    pasted = {"instep": instep}
    exec(option.code, pasted)
    assert repr(pasted["strategy"]) == repr(option.strategy())
    with pasted["strategy"].scope():
        model = make()
    with pytest.raises(Compiled) as caught:
        model.train_on_batch(*data)
    held = caught.value.args[0].argument_size_in_bytes - sum(4 * own.size for own in data) / option.mesh["batch"]
    assert option.weight_bytes + option.optimizer_bytes == pytest.approx(held, rel=0.02)


@pytest.mark.every_count
def test_memory_is_near_that_of_xlas_own_analysis():
    """The quick compiler fuses nothing, so this takes a process with a user's settings."""
    program = script(f"""
        import instep, json, runpy, numpy as np
        instep.set_logical_cpus(2)
        from instep.engine.executables import OneProgram
        def analyse(program, written, read, steps):
            found = program.jitted.lower(written, read, steps[0]).compile().memory_analysis()
            print(option.total_bytes / (found.argument_size_in_bytes + found.temp_size_in_bytes))
            return written, [np.zeros((), "float32")]
        OneProgram.__call__ = analyse
        make = lambda: runpy.run_path({str(EXAMPLE)!r})["make_model"](256, 128, 4, 1, 1000)
        x = np.zeros((16, 256), "int32")
        plan = instep.plan(make, 16, accelerator="local")
        for settings in ({{}}, {{"shard": "optimizer", "micro_batch": 2}}):
            option = next(own for own in plan.options if own.settings == settings)
            with option.strategy().scope():
                make().train_on_batch(x, x)
    """)
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_DISABLE", "XLA_FLAGS"))}
    ratios = list(map(float, run([sys.executable, program], env=settings).stdout.split()))
    assert ratios == pytest.approx([1, 1], abs=0.2)


def test_the_layouts_are_the_usual_ones_and_make_a_layout_map():
    option = option_of(instep.plan(transformer, 32, 4, "1GB"), tensor=2)
    layout_map = instep.dtensor.LayoutMap(mesh := instep.dtensor.create_mesh(option.mesh))
    layout_map.update(option.layouts)
    with instep.MeshStrategy(mesh, layout_map).scope():
        cuts = {weight.path: weight for weight in transformer().weights}
    expected = {"query/kernel": 1, "value/bias": 0, "attention_output/kernel": 0}
    expected = {**{f"attention_0/{name}": d for name, d in expected.items()}, "up_0/kernel": 1, "down_0/kernel": 0}
    assert {path: cuts[path].layout.sharding_specs.index("model") for path in expected} == expected
    assert cuts["down_0/bias"].layout.is_fully_replicated()


def test_less_memory_asks_for_slower_settings_and_then_for_more_devices():
    def plan(memory, devices=8):
        return instep.plan(lambda: mlp(*[8192] * 9), 2**16, devices, memory, accelerator="a100")

    before = sum(array.nbytes for array in jax.live_arrays())
    roomy = plan("64GiB")
    tight, short = plan(roomy.recommended.total_bytes - 1), plan("1GiB")
    assert tight.recommended.total_bytes < roomy.recommended.total_bytes
    assert tight.recommended.step_seconds >= roomy.recommended.step_seconds
    size, replicated = 8 * 8193 * 8192 * 4, roomy.options[0]
    assert (replicated.name, replicated.weight_bytes) == ("replicated", size)
    assert replicated.traffic_bytes == pytest.approx(2 * size * 7 / 8)
    assert short.recommended is None
    assert plan("1GiB", short.devices_needed).recommended
    assert not plan("1GiB", short.devices_needed - 1).recommended
    with pytest.raises(ValueError, match=f"would fit on {short.devices_needed} devices"):
        short.strategy()
    with pytest.raises(ValueError, match="for 8 devices, and this job has 4"):
        roomy.strategy()
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 2**20


def test_times_follow_the_published_figures():
    def plan(accelerator, devices=8, **options):
        return instep.plan(lambda: mlp(*[8192] * 5), 2**16, devices, accelerator=accelerator, tensor=1, **options)

    one = plan("A100", 1)
    assert one.model_flops == (3 * 4 - 1) * 2 * 2**16 * 8192**2  # The input needs no gradient.
    assert (one.peak_flops, one.memory) == (156e12, 0.75 * 80 * 2**30)
    assert 0.5 < one.model_flops / one.peak_flops / one.options[0].step_seconds < 0.7
    sent = 2 * 7 / 8 * 4 * 8193 * 8192 * 4
    for options, bandwidth in [
        ({}, 450e9),
        ({"link": "pcie"}, 32e9),
        ({"link": "80gbit", "devices_per_host": 2}, 20e9),
    ]:
        seconds = plan("h100", **options).options[0].communication_seconds
        assert seconds == pytest.approx(sent / (0.8 * bandwidth), rel=0.02)


def test_settings_that_are_given_stay():
    plan = instep.plan(transformer, 32, 4, "1GB", tensor=2, pipeline=1, remat=True, micro_batch=None)
    expected = [{"tensor": 2, "remat": True} | shard for shard in ({}, {"shard": "optimizer"}, {"shard": "parameters"})]
    assert [option.settings for option in plan.options] == expected


def test_what_the_engine_would_refuse_is_left_out():
    assert {option.mesh["model"] for option in instep.plan(transformer, 24, 24, "1GB").options} == {1, 2, 4}
    plan = instep.plan(Convolutional, 32, 2, "1GB", input_shape=(8, 8, 3))
    assert not any("micro_batch" in option.settings for option in plan.options)
    assert "rows of a batch interact" in str(plan)


@pytest.mark.parametrize(
    ("accelerator", "policy", "dropout", "is_fused"),
    [("h100", "mixed_bfloat16", 0, True), ("h100", "float32", 0, False), ("h100", "mixed_bfloat16", 0.1, False)],
)
def test_scores_count_where_keras_would_store_them(accelerator, policy, dropout, is_fused):
    def make():
        x = keras.Input((4096, 64))
        attention = layers.MultiHeadAttention(8, 8, dropout=dropout, dtype=policy)
        return keras.Model(x, attention(x, x, use_causal_mask=True))

    stock = jax.nn.dot_product_attention
    scores = 8 * 4096**2 * 2
    assert (instep.plan(make, 1, 1, accelerator=accelerator).options[0].temporary_bytes < scores) == is_fused
    assert jax.nn.dot_product_attention is stock


def test_a_loop_costs_each_of_its_turns():
    def plan(length):
        return instep.plan(lambda: keras.Sequential([keras.Input((length, 64)), layers.GRU(64)]), 256, 1, "1GB")

    short, long = plan(50), plan(100)
    assert long.model_flops == pytest.approx(2 * short.model_flops)
    assert short.model_flops == pytest.approx(50 * 256 * 2 * 64 * 192 * 5, rel=0.05)
    assert long.options[0].temporary_bytes == pytest.approx(2 * short.options[0].temporary_bytes, rel=0.1)


def test_a_given_model_stays_as_it_is():
    model = mlp(8, 8)
    model.compile("adam", "mse", metrics=["accuracy"])
    assert instep.plan(model, 4, 2, "1MB").options[0].optimizer_bytes == pytest.approx(2 * 72 * 4, abs=16)
    assert not model.optimizer.built


@pytest.mark.every_count
def test_workers_get_one_plan_for_their_job_and_train_by_it():
    program = script("""
        import instep, json, keras, numpy as np
        def build():
            model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(256), keras.layers.Dense(1)])
            model.compile("adam", "mse")
            return model
        plan = instep.plan(build, 16)
        with instep.create_strategy(**plan.recommended.settings).scope():
            build().fit(np.ones((16, 64)), np.ones((16, 1)), verbose=0)
        print(json.dumps(plan.as_dict()))
    """)
    first, second = (json.loads(line.partition("] ")[2]) for line in launch(2, program).stdout.splitlines())
    assert first == second
    assert (first["devices"], first["machine"]) == (2, "cpu, as measured")
    assert 0 < first["options"][0]["communication_seconds"] < first["options"][0]["step_seconds"]


@pytest.mark.parametrize(
    ("groups", "folder", "limit", "used"),
    [
        ("0::/job", "job", "memory.max", "memory.current"),
        ("4:memory:/", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_a_containers_memory_limit_counts(tmp_path, groups, folder, limit, used):
    group = f"sys/fs/cgroup/{folder}"
    files = {"proc/self/cgroup": groups, "proc/meminfo": "MemAvailable:  9000 kB", f"{group}/cgroup.procs": "1\n2"}
    files |= {f"{group}/{limit}": "5000", f"{group}/{used}": "3000", f"{group}/memory.stat": "inactive_file 400"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_room(2, tmp_path) == (5000 - 3000 + 400) / 2
    (tmp_path / group / limit).write_text("max\n")
    assert host_room(2, tmp_path) == 9000 * 1024 / 2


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
    assert all(part in text for part in ("Recommended: mesh 1x4", "instep.create_strategy(tensor=4)"))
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
        (lambda: transformer, {"devices": 64, "memory": None}, "this job has 4 to measure"),
        (lambda: transformer, {"accelerator": "h10"}, "one of: a100"),
        (lambda: transformer, {"accelerator": "l4", "link": "nvlink"}, "has no NVLink"),
        (lambda: transformer, {"link": "fast"}, "such as 200gbit"),
        (lambda: transformer, {"lora_rank": 4}, "for a published model"),
        (lambda: transformer, {"tensor": 3}, "tensor must divide the devices"),
        (lambda: transformer, {"devices": 3, "tensor": 3}, "does not divide the 4 attention heads"),
        (lambda: transformer, {"shards": "none"}, "no argument shards"),
        (lambda: Convolutional, {"input_shape": (8, 8, 3), "micro_batch": 1}, "its rows interact"),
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
