"""`instep.verify`, programs that give nothing to compare, and the files that a script keeps."""

import os
import sys
from pathlib import Path

import instep
from instep.tools.cli.main import main
from instep.tools.verification import diagnosis, figures
from instep.tools.verification.causes import Cause
from instep.tools.verification.journal import Printed
from instep.tools.verification.side import Census
from tools.verification.programs import FIT, LOOP, START, edited

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import INSTEP, run, script

WRITES = """
import json, pathlib, shutil, sys
assert sys.argv[1:] == ["--steps", "a b"] and instep.Checkpoint("kept", model=model).restore() is None
callbacks = [
    instep.callbacks.BackupAndRestore("kept", save_freq=1),
    keras.callbacks.ModelCheckpoint("old.weights.h5", save_weights_only=True),
    keras.callbacks.CSVLogger("old.txt", append=True),
]
model.fit(x, y, batch_size=BATCH, callbacks=callbacks)
assert open("old.txt").read().startswith("old0,") or not strategy.is_chief
pathlib.Path("new/deep").mkdir(parents=True, exist_ok=True)
model.save("new/deep/model.keras")
keras.models.load_model("new/deep/model.keras")
if strategy.is_chief:
    np.save("link", x)
    pathlib.Path("new/a").write_text("a")
    pathlib.Path("new/a").replace("old.txt")
    pathlib.Path("old.weights.h5").unlink()
    shutil.rmtree("kept", ignore_errors=True)
    shutil.rmtree("folder")
"""


@pytest.mark.every_count
@pytest.mark.parametrize(
    "settings", ['shard="parameters", tensor=2, micro_batch=1, remat=True', "pipeline=2", 'parallel="auto", pipeline=2']
)
def test_one_device_runs_without_the_options_that_need_several(settings):
    options = f"create_strategy({settings})"
    assert "create_strategy()" in FIT
    assert run(
        [*INSTEP, "verify", "--replicas", 4, script(FIT.replace("create_strategy()", options))]
    ).stdout.startswith("SAME")


@pytest.mark.every_count
def test_options_that_need_more_devices_are_no_difference():
    program = script(FIT.replace("create_strategy()", "create_strategy(pipeline=2, tensor=2)"))
    assert "or use 4 devices. Give verify a number of devices" in run([*INSTEP, "verify", program], code=2).stderr


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("flag", ["--replicas", pytest.param("--workers", marks=pytest.mark.every_count)])
def test_a_scripts_files_stay_as_they_are(flag):
    program = script(FIT.rpartition("model.fit")[0], WRITES)
    with instep.Checkpoint("kept", weight=np.ones(2000)) as checkpoint:
        checkpoint.save(7)
    os.mkdir("folder")
    for name in ("old.txt", "old.weights.h5", "folder/old"):
        Path(name).write_text("old")
    os.symlink("folder/old", "link.npy")
    before = contents()
    text = run([*INSTEP, "verify", flag, 2, program, "--steps", "a b"]).stdout
    assert text.startswith("SAME") and "ended early" not in text
    assert contents() == before


@pytest.mark.every_count
@pytest.mark.parametrize(
    ("flag", "program", "words"),
    [
        ("--replicas", "print('hello')", "takes no training step"),
        (
            "--replicas",
            edited(
                FIT, {"model.fit(x, y, batch_size=BATCH, epochs=50, validation_data=(x, y))": "model.evaluate(x, y)"}
            ),
            "takes no training step",
        ),
        ("--replicas", edited(FIT, {"with strategy.scope():": "if True:"}), "takes no training step"),
        ("--replicas", edited(LOOP, {"create_strategy()": "OneDeviceStrategy('CPU:0')"}), "one device in both runs"),
        ("--replicas", edited(FIT, {"import jax\n": "instep.set_logical_cpus(2)\n"}), "2 devices in both runs"),
        ("--replicas", edited(FIT, {"create_strategy()": "MirroredStrategy(['CPU:0', 'CPU:1'])"}), "name no devices"),
        ("--workers", edited(FIT, {"create_strategy()": "MirroredStrategy()"}), "does not span workers"),
        ("--replicas", edited(FIT, {"create_strategy()": "ParameterServerStrategy()"}), "asynchronously"),
        ("--workers", START + "\n1 / 0", "ZeroDivisionError"),
        ("--replicas", "def (", "SyntaxError"),
        ("--replicas", "import os; os._exit(5)", "code 5"),
        ("--replicas", "import argparse; argparse.ArgumentParser().error('Give --data')", "error: Give --data"),
    ],
    ids=lambda value: value[-24:].strip().replace("\n", " "),
)
def test_nothing_to_compare_is_no_pass(flag, program, words):
    done = run([*INSTEP, "verify", flag, 2, script(program)], code=2)
    assert "Nothing to compare" in done.stderr and words in done.stderr and not done.stdout


@pytest.mark.every_count
def test_an_error_after_training_is_no_pass():
    done = run([*INSTEP, "verify", script(LOOP, "model.sav('model.keras')")], code=2)
    assert "fails after training, on one device too" in done.stderr and "AttributeError" in done.stderr


@pytest.mark.parametrize(
    ("spread", "alone", "verdicts"),
    [
        ("loss 0.4312", "loss 0.4313", [False]),
        ("epoch 2: loss=1.2e-01", "epoch 2: loss=3.6e-01", [True]),
        ("loss nan", "loss 0.5", [True]),
        ("3 replicas, accuracy 0.25", "1 replicas, accuracy 0.75", [True]),
        ("replicas=3 rows seen: 40", "replicas=1 rows seen: 120", [True]),
        ("[0.5  0.25]", "[0.5   0.251]", [False]),
        ("batch 8 on 3 devices", "batch 24 on 1 devices", []),
        ("per-replica loss 0.1", "per-replica loss 0.3", []),
        ("worker 0: loss 0.1", "worker 0: loss 0.3", []),
        ("losses [0.1, 0.2]", "losses [0.3]", []),
        (
            "at 10:15:01.25, took 1.5, 3.5 ms, 80.1 rows/s, loss 0.5",
            "at 10:15:09.75, took 2.5, 1.5 ms, 9.5 rows/s, loss 0.5",
            [False],
        ),
    ],
)
def test_printed_figures(spread, alone, verdicts):
    lines = figures.compared(*([Printed("train.py:9", text, True, False)] for text in (spread, alone)), 5e-4)
    assert [other is not None for _, other in lines] == verdicts


def train(average, rows=10):
    strategy = instep.create_strategy()
    with strategy.scope():
        weight = instep.Variable(1.0, name="slope")

    def replica_step(x):
        _, gradient = instep.value_and_grad(lambda: average((weight * x) ** 2), weight)()
        weight.assign_sub(0.001 * gradient)

    for batch in strategy.distribute_dataset(instep.data.Dataset.range(rows).batch(4)):
        strategy.run(replica_step, (batch,))


def test_a_function_with_a_mistake_raises():
    with pytest.raises(instep.VerificationError, match="compute_average_loss") as raised:
        instep.verify(train, [lambda losses: losses.mean()], replicas=2)
    (difference,) = raised.value.report.differences
    # The means of 0, 1 and 4, 9, and that of all four.
    assert difference.quantity == "the loss" and difference.gap.startswith("7 on 2 replicas and 3.5 on one device")


@pytest.mark.every_count
def test_a_right_function_gives_its_report():
    report = instep.verify(
        train, [lambda losses: instep.compute_average_loss(losses)], {"rows": 20}, workers=2, steps=4
    )
    assert (report.steps, report.differences, report.compared) == (4, [], ["batches", "losses", "weights"])
    with pytest.raises(instep.InputError, match="has not finished in 1 s"):
        instep.verify(__import__("time").sleep, [60], timeout=1)


REPORTS = """
import logging
from time import perf_counter

def report(loss, replicas):
    logging.basicConfig(level=logging.INFO)
    print("luck", perf_counter() % 1)
    logging.getLogger(__name__).info("loss %.4f", loss / replicas)
"""
PICKLED = """
import time
import instep

def train():
    strategy = instep.create_strategy()
    with strategy.scope():
        weight = instep.Variable(1.0)
    for _ in range(2):
        strategy.run(lambda: weight.assign(0.5 * weight))
    print("luck", time.time() % 1)
    print("weight", float(weight.value) / strategy.num_replicas_in_sync)

instep.verify(train)
"""


@pytest.mark.every_count
def test_an_imported_module_has_the_clock_and_its_log_is_compared():
    program = script(LOOP, "import reports\nreports.report(loss, N)")
    Path(program).with_name("reports.py").write_text(REPORTS)
    assert "At reports.py:8: what it prints" in run([*INSTEP, "verify", program], code=1).stdout


@pytest.mark.every_count
def test_a_function_of_the_main_script_has_the_clock_and_its_output_is_compared():
    assert "'weight 0.125' on 2 replicas and 'weight 0.25'" in run([sys.executable, script(PICKLED)], code=1).stderr


@pytest.mark.parametrize(
    "flags", ["--replicas 1", "--workers 0", "--replicas 2 --workers 2", "--steps 1", "--tolerance nan", "--timeout 0"]
)
def test_bad_flags(flags):
    result = CliRunner().invoke(main, ["verify", *flags.split(), script("")])
    assert result.exit_code == 2 and "Give" in result.output


def passed(*by_reader, first=4, is_whole=True):
    """The rows of a pass in which the readers take turns."""
    turns = sorted((n, reader, row) for reader, rows in enumerate(by_reader) for n, row in enumerate(rows))
    return Census([row for *_, row in turns], [reader for _, reader, _ in turns], first, is_whole, is_per_replica=True)


ALL, EVEN, ODD = list(range(40)), list(range(0, 40, 2)), list(range(1, 40, 2))
SAMPLED = np.random.default_rng(0).integers(40, size=(3, 400)).tolist()


@pytest.mark.parametrize(
    ("spread", "alone", "causes"),
    [
        (passed(EVEN[::-1], ODD), passed(ALL), []),
        (passed([0, 1] * 10, [0, 1] * 10), passed([0, 1] * 20), []),
        (passed(EVEN * 9, ODD * 9, is_whole=False), passed(ALL * 9, is_whole=False), []),
        (passed(*SAMPLED[:2], is_whole=False), passed(SAMPLED[2], is_whole=False), []),
        (passed(ALL, ALL), passed(ALL), [Cause.SAME_ROWS]),
        (passed(ALL, range(40, 80)), passed(range(80, 120)), [Cause.SAME_ROWS]),  # as with random augmentation
        (passed(EVEN, [*ODD[1:], 0]), passed(ALL), [Cause.SAME_ROWS]),
        (passed(EVEN, ODD[1:]), passed(ALL), [Cause.DROPPED_ROWS]),
        (passed(EVEN * 9, ODD[5:] * 9, is_whole=False), passed(ALL * 9, is_whole=False), [Cause.DROPPED_ROWS]),
        (passed(ALL, ALL, first=8), passed(ALL), [Cause.SAME_ROWS, Cause.LARGE_PIECES]),
        (passed(EVEN, ODD, first=2), passed(ALL), [Cause.SMALL_BATCHES]),
    ],
)
def test_the_rows_of_a_pass(spread, alone, causes):
    assert [cause for *_, cause in diagnosis.of_rows(spread, alone, "2 workers")] == causes
