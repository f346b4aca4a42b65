"""Real workers that come and go end with the weights of one device."""

import json
import os
import signal
import sys
from pathlib import Path

from elastic.jobs import PROGRAM, Job, gap, on_one_device

import pytest
from helpers import INSTEP, assert_same, run, script

ROWS, EPOCHS = 48, 40


def job_of(kind, shard="none", *flags, least=1, most=3, epochs=EPOCHS):
    job = Job(".", ["--min-workers", least, "--max-workers", most, *flags], [PROGRAM, kind, shard, ROWS, epochs])
    job.allow(0)
    return job


@pytest.mark.every_count(cases="loop|backup")
@pytest.mark.parametrize(("kind", "shard"), [("fit", "parameters"), ("loop", "optimizer"), ("backup", "none")])
def test_a_job_outlives_a_flipped_bit_and_its_chief_and_takes_in_a_host(kind, shard):
    with job_of(kind, shard, "--snapshot-every", 1, most=2) as job:
        job.start(0, 1)
        job.wait_for(2, steps=4)
        Path("flip-1").write_text("3 22")
        job.wait_for(2, after=0, steps=4)
        assert "worker 0 or worker 1 holds a corrupt copy of model/" in job.output(1)
        job.signal_host(0, signal.SIGKILL)
        job.wait_for(1, steps=2)
        job.start(2)
        job.wait_for(2, after=2, steps=2)
        result = job.finish()
    assert max(job.redone()[:2]) <= 1 and job.redone()[2:] == [0]
    assert gap(result, on_one_device("unbroken", kind, ROWS, EPOCHS)) < 1e-4


@pytest.mark.every_count
def test_two_hosts_that_leave_at_once_hand_their_shards_over():
    with job_of("fit", "parameters") as job:
        job.start(0, 1, 2)
        job.wait_for(3, steps=4)
        Path("flip-2").write_text("0 0")
        job.wait_for(3, after=0, steps=4)
        assert "worker 2 holds a corrupt copy of model/" in job.output(0)
        for host in (0, 1):
            job.launchers[host].terminate()
        assert [job.launchers[host].wait(100) for host in (0, 1)] == [143, 143]
        result = job.finish()
    assert not any(job.redone()[1:])
    assert gap(result, on_one_device("unbroken", "fit", ROWS, EPOCHS)) < 1e-4


@pytest.mark.every_count
def test_below_the_minimum_it_saves_without_a_callback_and_a_rerun_goes_on():
    with job_of("fit", "optimizer", "--join-timeout", 8, least=2, most=2) as job:
        job.start(0, 1)
        job.wait_for(2, steps=5)
        job.signal_host(0, signal.SIGKILL)
        assert job.launchers[1].wait(100) == 1
        assert f"Step {(step := job.last().number)} is saved" in job.output(1)
        Path("steps").unlink()
        job.start(0, 1)
        result = job.finish()
    assert (job.steps()[0].number, list(Path().glob(".instep/*/saved*"))) == (step + 1, [])
    assert gap(result, on_one_device("unbroken", "fit", ROWS, EPOCHS)) < 1e-4


@pytest.mark.every_count
def test_a_joiner_with_another_model_is_refused_and_a_slow_one_is_dropped():
    with job_of("fit", epochs=10**4, most=2) as job:
        job.start(0)
        job.wait_for(1, steps=5)
        job.start(1, WIDTH="14")
        assert (job.launchers[1].wait(100), "does not fit this program" in job.output(1)) == (2, True)
        job.start(2, SLOW="0.5")
        start = job.wait_for(2).start
        job.wait_for(1, after=start)
        assert "worker 1 is much slower than the rest: the others wait" in job.output(0)
    assert not any(job.redone())


SEVERAL_FITS = """
    import json, os, pathlib, random
    import instep, keras, numpy as np
    strategy = instep.create_strategy()
    x = np.random.normal(size=(12, 3)).astype("float32")  # without a seed
    if pathlib.Path("x.npy").exists():
        assert (np.load("x.npy") == x).all()
    np.save("x.npy", x)
    assert b"script.py" in pathlib.Path("/proc/self/cmdline").read_bytes()  # also in a fork of the spare
    keras.utils.set_random_seed(0)

    class Warmup(keras.callbacks.Callback):
        steps = 0

        def __init__(self, losses):
            self.losses = losses

        def on_train_batch_end(self, batch, logs=None):
            self.steps += 1
            self.losses.append(float(logs["loss"]))
            self.model.optimizer.learning_rate = 0.01 * self.steps
            with open("taken", "a") as log:
                log.write("x")
            if len(self.losses) in (11, 16) and not pathlib.Path(mark := f"killed-{len(self.losses)}").exists():
                pathlib.Path(mark).touch()
                os.kill(os.getpid(), 9)

    def train():
        with strategy.scope():
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        losses = []
        for _ in range(3):
            model.fit(x, x[:, :1], batch_size=4, epochs=2, verbose=0, callbacks=[Warmup(own := list(losses))])
            losses = own
        return losses, [weight.tolist() for weight in model.get_weights()]

    pathlib.Path("result").write_text(json.dumps(train()))
"""


def test_a_script_of_several_fits_goes_on_with_its_callbacks_state_and_its_unseeded_data():
    run([*INSTEP, "launch", "--max-workers", 1, script(SEVERAL_FITS)])
    found, taken = json.loads(Path("result").read_text()), len(Path("taken").read_text())
    unbroken = SEVERAL_FITS.replace('np.random.normal(size=(12, 3)).astype("float32")', 'np.load("x.npy")')
    run([sys.executable, script(unbroken)])
    assert (found, taken, Path(".instep").exists()) == (json.loads(Path("result").read_text()), 18 + 2, False)


OWN_RESUME = """
    import os
    os.environ["JAX_ENABLE_X64"] = "1"
    import pathlib, time, instep, jax, keras, numpy as np
    assert jax.numpy.ones(1, "float64").dtype == "float64"
    with instep.create_strategy().scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    done = sorted(pathlib.Path().glob("*.weights.h5"))
    if done:
        model.load_weights(done[-1])
    for epoch in range(len(done), 4):
        model.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0)
        model.save_weights(f"{epoch}.weights.h5")
        if epoch == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), 9)
    print(int(model.optimizer.iterations))
"""


@pytest.mark.every_count
def test_a_script_that_resumes_by_itself_is_not_led_back_and_keeps_its_variables_for_jax():
    assert run([*INSTEP, "launch", "--workers", 1, "--max-restarts", 1, script(OWN_RESUME)]).stdout.split()[-1] == "4"


@pytest.mark.every_count
def test_a_script_that_seeds_before_its_imports_draws_the_same_in_each_start():
    body = """
        import os, random, time, numpy as np
        random.seed(0), np.random.seed(0)
        import instep, keras
        from instep.cluster import progress
        print(random.random(), np.random.rand())
        progress.count_steps(1)
        if os.environ.get("INSTEP_RESTARTS") == "0":
            time.sleep(0.5)
            os.kill(os.getpid(), 9)
    """
    lines = run([*INSTEP, "launch", "--max-workers", 1, script(body)]).stdout.splitlines()
    assert lines == [f"[worker 0] {run([sys.executable, 'script.py']).stdout.strip()}"] * 2


@pytest.mark.every_count
def test_a_number_of_workers_that_the_options_do_not_fit_is_passed_over():
    program = script("import instep; print(instep.create_strategy(tensor=2).num_workers)")
    assert run([*INSTEP, "launch", "--max-workers", 3, program]).stdout.split()[-1] == "2"


@pytest.mark.every_count
def test_a_recipe_goes_on_from_memory_and_its_report_shows_the_loss():
    flags = ["train", "digits", "--train-epochs", "12", "--batch-size", "128"]
    run([*INSTEP, *flags, "--workers", 2, "--model-dir", "unbroken"])
    with Job(".", [], []) as job:
        variables = os.environ | {"CONTROL": str(job.folder), "HOST": "0"}
        job.run(0, [*INSTEP, *flags, "--max-workers", "2", "--model-dir", "broken"], variables)
        job.wait_until(lambda: "Epoch 3/" in job.output(0))
        next(own for own in job.processes() if "zoo_worker" in " ".join(own.cmdline())).kill()
        assert job.launchers[0].wait(200) == 0
    page = Path("broken/report.html").read_text()
    assert ("in memory" in job.output(0), page.count('<g class="loss"'), '<g class="save"' in page) == (True, 1, True)
    assert_same(*(json.loads(Path(name, "result.json").read_text())["loss"] for name in ("broken", "unbroken")))


@pytest.mark.every_count
def test_hosts_that_share_only_a_bucket_elect_a_leader_and_save_there(s3):
    with job_of("fit", "optimizer", "--job-dir", s3.url, "--host-timeout", 6, most=2) as job:
        job.start(0, 1)
        job.wait_for(2, steps=4)
        job.signal_host(0, signal.SIGKILL)
        job.wait_for(1, steps=2)
        job.launchers[1].terminate()
        assert job.launchers[1].wait(100) == 143
        assert f"saved step {(step := job.last().number)} in {s3.url}" in job.output(1)
        Path("steps").unlink()
        job.start(0, 1)
        result = job.finish()
    assert job.steps()[0].number == step + 1
    assert gap(result, on_one_device("unbroken", "fit", ROWS, EPOCHS)) < 1e-4
