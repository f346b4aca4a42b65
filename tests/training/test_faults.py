"""Real workers that are killed, stuck or told to stop end as an unbroken run does."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import instep
from instep.tools.cli.main import main
from instep.tools.zoo import datasets
from training.parts import X, Y, compiled, eventually, outcome

import keras
import pytest
from click.testing import CliRunner
from helpers import INSTEP, assert_same, launch, script

JOB = """
    import json, os, pathlib, signal, sys, time
    import instep, keras
    from training.parts import X, Y, compiled, outcome

    strategy = instep.create_strategy(shard="optimizer")
    worker, start = strategy.cluster_resolver.task_id, int(os.environ["INSTEP_RESTARTS"])
    fault = [*sys.argv[1:], *[""] * 9][start]

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def wait_for_a_signal():
        pathlib.Path("ready").touch()
        time.sleep(2)

    class Faults(keras.callbacks.Callback):
        taken = 0

        def on_train_batch_end(self, batch, logs=None):
            self.taken += 1
            if self.taken == 5 and worker == 1 and fault:
                exec(fault)

    model, faults = compiled(strategy), Faults()
    backup = instep.callbacks.BackupAndRestore("backup", 3)
    model.fit(X, Y, batch_size=6, epochs=5, verbose=0, callbacks=[faults, backup])
    found = outcome(model)
    if strategy.is_chief:
        found["weights"] = [weight.tolist() for weight in found["weights"]]
        pathlib.Path("result.json").write_text(json.dumps([found, faults.taken]))
"""


@pytest.fixture(autouse=True)
def tests_are_importable(monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    )


def result():
    return json.loads(Path("result.json").read_text())


def on_one_device():
    model = compiled()
    model.fit(X, Y, batch_size=6, epochs=5, verbose=0)
    return outcome(model)


def test_a_job_outlives_a_kill_a_stall_and_a_sigterm_bit_for_bit():
    launch(2, script(JOB))
    expected, _ = result()
    assert_same(expected, on_one_device())
    faults = ["kill()", "time.sleep(600)", "os.kill(os.getpid(), signal.SIGTERM)"]
    done = launch(2, "--max-restarts", 3, "--stall-timeout", 5, "script.py", *faults)
    assert result()[0] == expected
    reports = [line for line in done.stderr.splitlines() if line.startswith("instep: ") and "restart" not in line]
    assert [report.split()[1:5] for report in reports] == [
        ["worker", "1", "was", "killed"],
        ["worker", "1", "has", "stalled"],
        ["the", "job", "stopped", "on"],
    ]
    assert f"resuming from step {20 - result()[1]} " in done.stderr
    assert (f"saved step {20 - result()[1]} " in reports[2], Path("backup").exists()) == (True, False)


@pytest.mark.every_count
def test_sigterm_to_the_launcher_saves_and_the_next_start_may_have_other_workers():
    command = [*INSTEP, "launch", "--workers", "2", "--max-restarts", "3", script(JOB), "wait_for_a_signal()"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        eventually(Path("ready").exists)
        launcher.send_signal(signal.SIGTERM)
        report = launcher.communicate(timeout=120)[1]
    assert (launcher.returncode, len(report.splitlines())) == (143, 1), report
    model, step = compiled(), int(report.partition("saved step ")[2].split()[0])
    taken = []
    counter = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: taken.append(1))
    model.fit(X, Y, batch_size=6, epochs=5, verbose=0, callbacks=[instep.callbacks.BackupAndRestore("backup"), counter])
    assert len(taken) == 20 - step
    assert_same(outcome(model), on_one_device())


def test_sigterm_ends_a_loop_of_ones_own_at_a_checkpoint_and_is_then_given_back():
    before = signal.getsignal(signal.SIGTERM)
    checkpoint = instep.Checkpoint("saved", total=0)
    with pytest.raises(instep.Preempted) as stop:
        for step in range(1, 1000):
            checkpoint.total += step
            checkpoint.save(step, every=500)
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
    checkpoint.total = None
    assert (stop.value.code, checkpoint.restore(), checkpoint.total) == (143, step, step * (step + 1) // 2)
    assert (step < 10, signal.getsignal(signal.SIGTERM)) == (True, before)


def test_train_carries_on_from_its_model_folder(monkeypatch):
    def train(flags, code=0):
        done = CliRunner().invoke(
            main, f"train digits --train-epochs 2 --batch-size 479 --distribution-strategy off {flags}"
        )
        assert done.exit_code == code, done.output
        return done.stderr, not code and json.loads(Path("runs/digits/result.json").read_text())["loss"]

    _, expected = train("")
    with monkeypatch.context() as patch:
        patch.setattr(keras.callbacks.History, "on_epoch_end", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert "saved step 3 " in train("--no-resume", code=143)[0]
    assert "unfinished run, at step 3, and --seed was 0 and is 1" in train("--seed 1", code=2)[0]
    with monkeypatch.context() as patch:
        (images, labels), test = datasets.digit_arrays()
        images[700, 3, 3] += 1
        patch.setattr(datasets, "digit_arrays", lambda: ((images, labels), test))
        assert "To go on with this data, give --accept-data-change" in train("", code=2)[0]
        shutil.copytree("runs", "kept")
        assert "resuming from step 3 " in train("--accept-data-change")[0]
        shutil.rmtree("runs")
        os.rename("kept", "runs")
    report, loss = train("")
    assert ("resuming from step 3 " in report, loss) == (True, expected)


SAVER = """
    import instep, numpy as np
    checkpoint = instep.Checkpoint("saved", keep=2, value=np.zeros(10**6))
    for step in range(1, 10**6):
        checkpoint.value[:] = step
        checkpoint.save(step)
"""


def test_a_kill_during_a_save_leaves_the_checkpoint_before_and_nothing_else():
    def is_writing():
        begun = [path.parent for path in Path().glob("saved/step-*/instep-unfinished")]
        return any((path / "arrays").exists() and not (path / "checkpoint.json").exists() for path in begun)

    def is_stopped_in_a_save():
        saver.send_signal(signal.SIGSTOP)
        os.waitpid(saver.pid, os.WUNTRACED)
        if any(Path().glob("saved/step-*/checkpoint.json")) and is_writing():
            return True
        return saver.send_signal(signal.SIGCONT)

    with subprocess.Popen([sys.executable, script(SAVER)]) as saver:
        try:
            eventually(is_stopped_in_a_save)
        finally:
            saver.kill()
    with instep.Checkpoint("saved", keep=1, value=None) as checkpoint:
        step = checkpoint.restore()
        assert set(checkpoint.value) == {step}
        checkpoint.save(step + 1)
    assert sorted(os.listdir("saved")) == [f"step-{step + 1}"]
