"""The CIFAR-10 and ImageNet recipes, from their flags to their files."""

import html.parser
import itertools
import math
import subprocess
import sys
from pathlib import Path

import instep
from instep.cluster.network import free_port
from instep.data import Dataset
from instep.tools.zoo import datasets, recipes
from instep.zoo import Config
from tools.zoo.parts import command, encoded, photo, result_in, write, write_cifar

import keras
import numpy as np
import pytest
from helpers import INSTEP, assert_same, mirrored
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

PRUNING = "-pruning_method polynomial_decay -pruning_end_step 2 -pruning_frequency 1"
PARAMETERS = {"digits": 71_754, "mnist": 320 + 18_496 + 401_536 + 1_290, "cifar10": 853_018, "imagenet": 25_557_032}


@pytest.mark.parametrize("recipe", ["cifar10", "imagenet"])
def test_the_models_have_the_published_parameters_and_weight_decay(recipe):
    own = recipes.recipe_for(Config(recipe))
    with keras.StatelessScope(initialize_variables=False):
        model = own.model(own.classes)
    assert sum(math.prod(weight.shape) for weight in model.trainable_weights) == PARAMETERS[recipe]
    assert {2 * weight.regularizer.l2 for weight in model.weights if weight.name == "kernel"} == {1e-4}


@pytest.mark.parametrize(
    ("recipe", "batch", "epochs", "rates"),
    [
        ("cifar10", 128, 182, {0: 0.1, 90.9: 0.1, 91: 0.01, 135.9: 0.01, 136: 0.001, 181: 0.001}),
        ("imagenet", 1024, 90, {0: 0.004, 2.49: 0.2, 5: 0.4, 29.9: 0.4, 30: 0.04, 60: 0.004, 80: 0.0004}),
    ],
)
def test_the_published_schedules(recipe, batch, epochs, rates):
    optimizer = recipes.recipe_for(Config(recipe)).optimizer(batch, 1000 * epochs, None).get_config()
    schedule = keras.optimizers.schedules.deserialize(optimizer["learning_rate"])
    assert {epoch: float(schedule(round(1000 * epoch))) for epoch in rates} == pytest.approx(rates)
    assert optimizer["momentum"] == 0.9


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append((self.tags[-1][0] if self.tags else "", data.strip()))


def test_cifar_from_its_files_to_a_model_a_report_events_and_predictions():
    images, labels = write_cifar("data", rows=8)["test_batch"]
    names = ["<script>alert(1)</script>", *(f"=class {number}" for number in range(1, 10))]
    write("data/batches.meta.txt", "\n".join(names).encode())
    flags = "-resnet_size 8 -batch_size 20 -train_epochs 2 -ebe 1 -log_steps 2 -data_format channels_first -ds off"
    done = command(
        f"train cifar10 -dd data -md out {flags} {PRUNING} -enable_tensorboard -enable_checkpoint_and_export"
    )
    assert (done.stderr, done.stdout.count("Step "), done.stdout.count("images/s")) == ("", 2, 4)

    result, model = result_in("out"), keras.models.load_model("out/model.keras")
    scores = model.evaluate(images, labels, verbose=0, return_dict=True)
    assert_same({name: result[name] for name in scores}, scores)
    assert sorted(scores) == ["accuracy", "loss", "top_5_accuracy"]
    kernels = [weight for weight in model.get_weights() if weight.ndim > 1]
    assert [(kernel == 0).mean() for kernel in kernels] == [result["sparsity"]] * 8 == [0.5] * 8
    assert sorted(path.name for path in Path("out").glob("model.ckpt*")) == [
        f"model.ckpt-000{epoch}.weights.h5" for epoch in (1, 2)
    ]

    train, test = (EventAccumulator(f"out/{split}").Reload() for split in ("train", "validation"))
    assert [event.step for event in train.Scalars("examples_per_second")] == [2, 4]
    assert test.Scalars("epoch_loss")[-1].value == pytest.approx(scores["loss"], rel=1e-4)

    guesses, page = model.predict(images, verbose=0).argmax(1), Page("out/report.html")
    counts = np.bincount(10 * labels + guesses)
    assert [int(text) for tag, text in page.texts if tag == "td" and text] == counts[counts > 0].tolist()
    sources = [own[name] for _, own in page.tags for name in ("src", "href") if name in own]
    assert [source[:15] for source in sources] == ["data:image/png;"] * (guesses != labels).sum()
    assert ("span", names[0]) in page.texts
    assert "script" not in dict(page.tags)

    for row, image in enumerate(images):
        write(f"files/{row}.png", encoded(keras.utils.array_to_img(image, scale=False)))
    command("predict --model_dir=out --output out.csv files")
    assert [int(line.split(",")[1]) for line in Path("out.csv").read_text().splitlines()[1:]] == guesses.tolist()


def weights_in(folder):
    return keras.models.load_model(f"{folder}/model.keras", compile=False).get_weights()


def test_a_pruned_run_that_stops_and_goes_on_equals_an_unbroken_one(capsys):
    (x, y), _ = datasets.digit_arrays()
    pruning = {"pruning_method": "polynomial_decay", "pruning_end_step": 6, "pruning_frequency": 2}

    def train(folder, steps, replicas):
        config = Config("digits", None, folder, batch_size=8, train_steps=steps, steps_per_loop=2, **pruning)
        return instep.zoo.run(config, ((x[:32], y[:32]), None), mirrored(replicas))

    assert train("parts", 2, 1)["sparsity"] == pytest.approx(0.5 - 0.5 * (2 / 3) ** 3, abs=1e-3)
    resumed, whole = train("parts", 7, 2), train("whole", 7, 1)
    assert "resuming from step 2" in capsys.readouterr().err
    for name, expected in {"steps": 7, "sparsity": 0.5, "accuracy": None, "train_loss": whole["train_loss"]}.items():
        assert_same(resumed[name], expected)
    assert_same(weights_in("parts"), weights_in("whole"))


def test_overrides_of_dicts_train_and_score_in_fp16_with_a_fixed_scale():
    (x, y), (test_x, test_y) = datasets.digit_arrays()
    train = Dataset.from_tensor_slices({"image": x[:1400], "label": y[:1400]})
    config = Config("digits", train_epochs=2, batch_size=40, dtype="fp16", loss_scale=128)
    result = instep.zoo.run(config, (train, Dataset.from_tensor_slices((test_x, test_y)).batch(40)), mirrored(2))
    model = keras.models.load_model("runs/digits/model.keras")
    assert (model.optimizer.loss_scale_factor, model.layers[1].compute_dtype) == (128, "float16")
    assert result["accuracy"] == pytest.approx((np.asarray(model(test_x)).argmax(1) == test_y).mean(), abs=0.01)
    assert (result["steps"], result["accuracy"] > 0.8, keras.config.dtype_policy().name) == (70, True, "float32")


def matrix():
    """For each recipe, every strategy, type and layout, with and without pruning."""
    strategies = ("off", "default", "one_device", "mirrored", "multi_worker_mirrored", "central_storage")
    types = itertools.cycle(("fp32", "fp16", "bf16"))
    for recipe, (number, strategy) in itertools.product(PARAMETERS, enumerate(strategies)):
        layout = ("channels_last", "channels_first")[number % 2]
        flags = f"-distribution_strategy {strategy} -dtype {next(types)} -data_format {layout} {PRUNING * (number > 2)}"
        yield pytest.param(recipe, flags, marks=[] if (recipe, number) == ("digits", 5) else pytest.mark.every_count)
    yield pytest.param("digits", "-run_eagerly", marks=pytest.mark.every_count)


@pytest.mark.parametrize(("recipe", "flags"), list(matrix()))
def test_a_recipe_runs_on_synthetic_data(recipe, flags):
    result = instep.testing.run_synthetic(recipe, ".", f"{flags} -train_steps 3 -batch_size 4 -num_gpus 0 --data_dir=")
    assert (result["trainable_parameters"], result["steps"]) == (PARAMETERS[recipe], 3)
    assert math.isfinite(result["train_loss"])
    assert result["sparsity"] == pytest.approx(0.5 if "pruning" in flags else 0, abs=0.01)
    assert list(Path().iterdir()) == []


@pytest.mark.every_count
def test_class_folders_on_workers_that_are_started_by_hand_equal_one_device():
    for number in range(15):
        write(f"data/{'abc'[number % 3]}/{number}.jpg", encoded(photo(number), "JPEG"))
    line = "train imagenet -data_dir data -resnet_size 18 -batch_size 6 -train_epochs 1 -learning_rate 0.001"
    hosts = ",".join(f"127.0.0.1:{free_port('127.0.0.1')}" for _ in range(2))
    both = f"{line} -model_dir two -worker_hosts {hosts} -ds multi_worker_mirrored -all_reduce_alg ring -task_index"
    workers = [subprocess.Popen([*INSTEP, *both.split(), str(index)], stdout=sys.stderr) for index in range(2)]
    assert [worker.wait(600) for worker in workers] == [0, 0]
    command(f"{line} -model_dir one -ds off")
    assert (result_in("two")["workers"], result_in("two")["steps"]) == (2, 2)
    assert_same(weights_in("two"), weights_in("one"), atol=1e-4)
