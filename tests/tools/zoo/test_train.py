"""`instep train`, and `instep.zoo.run` behind it."""

import errno
import gzip
import json
import os
import sys
from pathlib import Path

import instep
from instep.tools.cli.main import main

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import INSTEP, assert_same, idx_bytes, mirrored, run, script

RECOUNT = """
    import json, sys, keras, numpy as np
    table = np.loadtxt(sys.argv[1], delimiter=",")[::5]
    model = keras.models.load_model("out/model.keras")
    chances, truth = model.predict(table[:, :64].reshape(-1, 8, 8, 1), verbose=0), table[:, 64].astype(int)
    assert "instep" not in sys.modules
    loss = -np.log(chances[np.arange(len(truth)), truth]).mean()
    print(json.dumps([(chances.argmax(1) == truth).mean(), float(loss), model.count_params()]))
"""


@pytest.fixture
def bars():
    """A small set in MNIST's format, where the class is the row of a bright bar."""
    Path("data").mkdir()
    for split, rows in (("train", 50), ("t10k", 20)):
        labels = np.arange(rows, dtype=np.uint8) % 10
        images = np.zeros((rows, 28, 28), np.uint8)
        images[np.arange(rows), 2 * labels + 4] = 255
        Path(f"data/{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
        Path(f"data/{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return images, labels


def test_digits_on_two_workers_reaches_97_percent_and_stock_keras_recounts_it(monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    done = run([*INSTEP, "train", "digits", "--workers", "2", "--model-dir", "out"])
    assert (done.stderr, "[worker 1]" in done.stdout) == ("", False)
    assert sorted(os.listdir("out")) == ["checkpoints", "model.json", "model.keras", "report.html", "result.json"]
    result = json.loads(Path("out/result.json").read_text())
    assert result["accuracy"] >= 0.97
    assert (result["workers"], result["replicas"], result["steps"]) == (2, 2, 30 * 23)  # 1,437 rows in 64s
    assert result["examples_per_second"] > 0
    digits = Path(instep.__file__).parent / "tools/zoo/digits/digits.csv.gz"
    recounted = json.loads(run([sys.executable, script(RECOUNT), digits]).stdout)
    assert_same([result["accuracy"], result["loss"], result["trainable_parameters"]], recounted)


def test_mnist_reads_idx_files_and_its_model_takes_raw_pixels(bars):
    flags = "--data-dir data --train-epochs 8 --batch-size 10 --distribution-strategy one_device"
    assert CliRunner().invoke(main, f"train mnist {flags}").exit_code == 0
    result = json.loads(Path("runs/mnist/result.json").read_text())
    assert (result["accuracy"], result["steps"], result["replicas"]) == (1.0, 40, 1)
    model = keras.models.load_model("runs/mnist/model.keras")
    np.testing.assert_array_equal(model.predict(bars[0][..., None], verbose=0).argmax(1), bars[1])


def test_the_seed_and_not_the_strategy_decides_the_result(capsys):
    def loss(seed, strategy):
        config = instep.zoo.Config("digits", train_epochs=1, batch_size=479, seed=seed, resume=seed == 2)
        return instep.zoo.run(config, strategy_override=strategy)["loss"]

    assert loss(1, mirrored(3)) == pytest.approx(loss(1, mirrored(1)), rel=2e-4) != loss(2, mirrored(1))
    assert "holds a finished run, and --seed was 1 and is 2" in capsys.readouterr().err


def test_mnist_without_a_folder_comes_from_keras(monkeypatch, bars):
    monkeypatch.setattr(keras.datasets.mnist, "load_data", lambda: (bars, bars))
    assert instep.zoo.run(instep.zoo.Config("mnist", train_epochs=1), strategy_override=mirrored(1))["steps"] == 1

    def offline():
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.datasets.mnist, "load_data", offline)
    done = CliRunner().invoke(main, "train mnist")
    assert (done.exit_code, "pass --data-dir" in done.stderr) == (2, True)


def test_a_full_disk_leaves_the_earlier_result_whole(monkeypatch):
    def fill_the_disk(model, path):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out").mkdir()
    for name in ("model.keras", "result.json"):
        Path("out", name).write_text("earlier")
    monkeypatch.setattr(keras.Model, "save", fill_the_disk)
    rows = (np.zeros((4, 8, 8, 1)), np.arange(4))
    with pytest.raises(instep.InputError, match="No space left"):
        instep.zoo.run(instep.zoo.Config("digits", model_dir="out", train_epochs=1), datasets_override=(rows, rows))
    assert [path.read_text() for path in Path("out").glob("*.*")] == ["earlier"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cifar", "digits"),
        ("digits --batch-size 0", "--batch-size is 0"),
        ("digits --train-epochs -1", "--train-epochs is -1"),
        ("digits --seed -1", "--seed is -1"),
        ("digits --data-dir data", "reads no --data-dir"),
        ("digits --workers 2 --distribution-strategy mirrored", "trains in one process"),
        ("digits --model-dir file", "cannot be written: it is a file"),
        ("digits --model-dir file/below", "cannot be written"),
        ("mnist --data-dir absent", "absent does not exist"),
    ],
)
def test_bad_input_exits_2_before_training(arguments, message):
    Path("file").touch()
    done = CliRunner().invoke(main, f"train {arguments}")
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert not Path("runs").exists()


def test_bad_data_on_two_workers_is_one_short_message(bars):
    Path("data/t10k-labels-idx1-ubyte").write_bytes(idx_bytes(bars[1])[:-3])
    done = run([*INSTEP, "train", "mnist", "--workers", "2", "--data-dir", "data"], code=2)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert "t10k-labels-idx1-ubyte is truncated" in done.stderr
