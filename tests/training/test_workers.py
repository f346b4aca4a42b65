"""Workers whose programs differ: in seeds, data, decisions, or in what they call."""

import json
import os
import subprocess
import sys
from pathlib import Path

from instep.cluster.network import free_port

import numpy as np
import pytest
from helpers import assert_same, launch, run, script

pytestmark = pytest.mark.xdist_group("workers")

PREAMBLE = """
    import json, os, pathlib, random, signal, time, warnings, instep, jax, keras, numpy as np
    from instep.data import Dataset
    strategy = instep.create_strategy()
    worker = strategy.cluster_resolver.task_id
    x = np.linspace(-1, 1, 300, dtype="float32").reshape(100, 3)
    y = x[:, :1] ** 2

    def make(*layers):
        with strategy.scope():
            model = keras.Sequential([keras.Input((3,)), *(layers or [keras.layers.Dense(1)])])
            model.compile("sgd", "mse")
        return model

    def weights(model):
        return np.concatenate([weight.ravel() for weight in model.get_weights()]).tolist()
"""
CASES = """
    results = {}

    def case(function):
        try:
            results[function.__name__] = function()
        except Exception as error:
            results[function.__name__] = [isinstance(error, ValueError), str(error)]

    @case
    def without_the_scope():
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(x, y, verbose=0)

    class Tally(keras.layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight((100,), "zeros", trainable=False)

        def call(self, x):
            rows = keras.ops.cast(keras.ops.round((x[:, 0] + 1) * 299 / 6), "int32")
            self.seen.assign_add(keras.ops.one_hot(rows, 100).sum(0))
            return x

    @case
    def unseeded():
        found = []
        for data in ([x, y, 32], [Dataset.from_tensor_slices((x, y)).shuffle(100).batch(32)]):
            model = make(Tally(), keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(1))
            model.fit(*data, epochs=3, verbose=0)
            found.append([int(model.optimizer.iterations.value), weights(model)])
        return found

    @case
    def seeded_differently():
        keras.utils.set_random_seed(worker)
        model = make(keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(1))
        before = weights(model)
        model.evaluate(x, y, verbose=0)
        shared = weights(model)
        model.fit(x, y, verbose=0)
        model.fit(Dataset.from_tensor_slices((x, y)).shuffle(100).batch(32), verbose=0)
        return before, shared, weights(model)

    @case
    def one_worker_decides():
        model = make()
        stop = lambda batch, logs: setattr(model, "stop_training", batch == 1)
        rate = keras.callbacks.LearningRateScheduler(lambda epoch: 0.25)
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop) if worker else rate]
        model.fit(x, y, epochs=5, callbacks=callbacks, verbose=0)
        return int(model.optimizer.iterations.value), float(model.optimizer.learning_rate), weights(model)

    @case
    def the_chief_works_alone():
        model = make()
        model.fit(x, y, verbose=0)
        if strategy.is_chief:
            model.save("chief.keras")
            np.save("predicted.npy", model.predict(x, verbose=0))
            model.evaluate(x, y, verbose=0)
        saved = weights(model)
        model.fit(x, y, verbose=0)
        model.save("all.keras")
        model.save(f"own-{worker}.keras")
        return saved, weights(model), weights(keras.models.load_model("all.keras"))

    @case
    def a_slow_reader():
        model, found = make(), []
        for value in (1.0, 2.0):
            model.set_weights([np.full(weight.shape, value) for weight in model.weights])
            model.save_weights("again.weights.h5")
            time.sleep(worker)
            model.load_weights("again.weights.h5")
            found.append(weights(model)[0])
        return found

    @case
    def a_thread_predicts():
        teacher, student = make(), make()
        teacher.set_weights([np.ones((3, 1)), np.zeros(1)])
        label = lambda rows: (rows, teacher.predict_on_batch(rows))
        twin = make()
        twin.set_weights(student.get_weights())
        student.fit(Dataset.from_tensor_slices(x).batch(20).map(label).prefetch(2), epochs=5, verbose=0)
        twin.fit(x, x.sum(1), batch_size=20, epochs=5, shuffle=False, verbose=0)
        return weights(student), weights(twin)

    @case
    def a_logger_adds_to_the_logs():
        class Logger(keras.callbacks.CSVLogger):
            def on_epoch_end(self, epoch, logs):
                logs["left"] = np.float32(3 - epoch)
                super().on_epoch_end(epoch, logs)

        return make().fit(x, y, epochs=2, callbacks=[Logger("log.csv")], verbose=0).history["left"]

    @case
    def own_rows_only():
        class Counting(np.ndarray):
            def __getitem__(self, rows):
                read.append(len(chosen := np.asarray(self)[rows]))
                return chosen

        model, read = make(), []
        model.fit(x.view(Counting), y, batch_size=50, verbose=0)
        return read[-2:]

    @case
    def generators_differ():
        order = np.random.default_rng(worker).permutation(100).reshape(4, 25)
        make().fit(((x[rows], y[rows]) for rows in order), verbose=0)

    @case
    def arrays_differ():
        make().fit(x[worker::2], y[worker::2], verbose=0)

    @case
    def one_ends_early():
        make().fit(((x, y) for _ in range(4 + worker)), verbose=0)

    @case
    def models_differ():
        make(keras.layers.Dense(2 + worker), keras.layers.Dense(1)).fit(x, y, verbose=0)

    @case
    def wrong_width():
        make().fit(x[:, :2], y, verbose=0)

    @case
    def unbatched():
        make().fit(Dataset.from_tensor_slices((x, y)), verbose=0)

    @case
    def endless():
        make().fit(Dataset.from_tensors((x, y)).repeat(), verbose=0)

    @case
    def no_rows():
        make().fit(x[:0], y[:0], verbose=0)

    mesh = instep.dtensor.create_mesh({"x": 2})
    spread = instep.dtensor.relayout(np.arange(8.0), instep.dtensor.Layout(["x"], mesh))

    @case
    def a_late_worker_sums():
        model = make()
        if worker:
            time.sleep(1.5)
            model.predict(x, verbose=0)  # It is late with work of its own.
        return [float(jax.numpy.sum(spread)) for _ in range(3)]

    def lone(total):
        try:
            return float(total(spread)) if worker else None  # lone line
        except instep.ClusterError as error:
            return str(error)
        finally:
            make().fit(x, y, verbose=0)

    @case
    def lone_sums():
        compiled = jax.jit(jax.numpy.max).lower(spread).compile()
        together = [float(compiled(spread)) for _ in range(2)]
        return together, [lone(total) for total in (jax.numpy.sum, jax.numpy.min, compiled)]

    @case
    def meetings_for_jax():
        from instep.cluster.job import workers
        stock, places, model = workers().all_came, [], make()
        workers().all_came = lambda place, **more: (places.append(place), stock(place, **more))[1]
        model.fit(x, y, verbose=0)
        total = instep.function(lambda rows: strategy.reduce("sum", rows, axis=0))
        sums = [float(total(rows)[0]) for rows in strategy.distribute_dataset([y] * 3)]
        spread.sum()
        del workers().all_came
        return sums, [place.partition(" at ")[0] for place in places if place.startswith("jit(")]

    @case
    def lone_work_on_own_shards():
        return worker and np.asarray((2 * spread).addressable_data(0)).tolist()

    make().fit(x, y, epochs=2)
    pathlib.Path(f"{worker}.json").write_text(json.dumps(results, default=float))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder, the output and each case's pair of results, from one job of two workers."""
    folder = tmp_path_factory.mktemp("job")
    done = launch(2, script(PREAMBLE, CASES, name=folder / "job.py"), cwd=folder)
    first, second = (json.loads((folder / f"{worker}.json").read_text()) for worker in (0, 1))
    return {"folder": folder, "output": done, **{name: (first[name], second[name]) for name in first}}


def test_a_forgotten_scope_is_named(job):
    assert all("each worker would train a separate copy" in message for _, message in job["without_the_scope"])


def test_without_a_seed_the_workers_agree_and_see_each_row_once_an_epoch(job):
    first, second = job["unseeded"]
    assert first == second
    for steps, weights in first:
        assert (steps, weights[:100]) == (12, [3] * 100)


def test_the_chiefs_weights_and_seed_win(job):
    (initial, *first), (other_initial, *second) = job["seeded_differently"]
    assert initial != other_initial
    assert first == second
    assert first[0] == initial


def test_any_worker_can_stop_and_the_chief_sets_the_rate(job):
    first, second = job["one_worker_decides"]
    assert first == second
    assert first[:2] == [2, 0.25]


def test_saving_on_the_chief_or_everywhere_gives_files_that_stock_keras_opens(job, monkeypatch):
    first, second = job["the_chief_works_alone"]
    assert first == second
    early, late, reloaded = first
    program = script("""
        import glob, json, sys, keras
        models = {name: keras.models.load_model(name) for name in glob.glob("*.keras")}
        assert "instep" not in sys.modules
        print(json.dumps({n: [v for w in m.get_weights() for v in w.ravel().tolist()] for n, m in models.items()}))
    """)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    found = json.loads(run([sys.executable, Path(program).resolve()], cwd=job["folder"]).stdout)
    assert found == {"chief.keras": early, "all.keras": late, "own-0.keras": late, "own-1.keras": late}
    assert reloaded == late
    x = np.linspace(-1, 1, 300).reshape(100, 3)
    assert_same(np.load(job["folder"] / "predicted.npy")[:, 0], x @ early[:3] + early[3])


def test_the_chief_does_not_save_over_a_file_that_another_worker_has_yet_to_read(job):
    assert job["a_slow_reader"] == ([1, 2], [1, 2])


def test_a_thread_that_prepares_batches_may_predict(job):
    for student, twin in job["a_thread_predicts"]:
        assert_same(student, twin)


def test_every_worker_sees_what_the_chiefs_logger_adds_to_the_logs(job):
    assert job["a_logger_adds_to_the_logs"] == ([3, 2], [3, 2])


def test_a_worker_reads_only_its_own_rows_of_arrays(job):
    assert job["own_rows_only"] == ([25, 25], [25, 25])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("generators_differ", ["differ at batch 1", "shuffle", "set_random_seed"]),
        ("arrays_differ", ["differ at the arrays", "distribute_datasets_from_function"]),
        ("one_ends_early", ["differ at batch 5", "the end of its data"]),
        ("models_differ", ["different models", "[3, 2]", "[3, 3]"]),
        ("wrong_width", ["expected", "3", "2"]),
        ("unbatched", ["Expected", "(3,)"]),
        ("endless", ["Expected", "received an endless dataset"]),
        ("no_rows", ["Expected at least 1 row"]),
    ],
)
def test_every_worker_gets_a_value_error(job, case, words):
    for is_value_error, message in job[case]:
        assert is_value_error, message
        assert all(word in message for word in words), message


def test_a_jax_operation_across_workers_waits_for_a_late_one(job):
    assert job["a_late_worker_sums"] == ([28] * 3, [28] * 3)


def test_steps_need_no_such_meeting(job):
    for sums, programs in job["meetings_for_jax"]:
        assert_same(sums, [(np.linspace(-1, 1, 300)[::3] ** 2).sum()] * 3)
        assert programs == ["jit(_reduce_sum)"]


def test_a_jax_operation_by_one_worker_alone_names_it_and_its_line_and_the_job_goes_on(job):
    line = next(n for n, text in enumerate((job["folder"] / "job.py").open(), 1) if text.endswith("# lone line\n"))
    (together, nothing), (_, errors) = job["lone_sums"]
    assert (together, nothing, len(errors)) == ([7, 7], [None] * 3, 3)
    for error in errors:
        assert error.startswith("worker 1 runs ") and f" at job.py:{line} on an array that spans" in error
    assert job["lone_work_on_own_shards"] == (0, [8, 10, 12, 14])


LONE = {
    "at the end": """
        spread = instep.dtensor.relayout(x, instep.dtensor.Layout(["x", "unsharded"], instep.dtensor.create_mesh()))
        if strategy.is_chief:
            print(jax.numpy.sum(spread))
    """,
    "in a callback": """
        spread = instep.dtensor.relayout(x, instep.dtensor.Layout(["x", "unsharded"], instep.dtensor.create_mesh()))
        peek = lambda batch, logs: worker or jax.numpy.sum(spread)
        make().fit(x, y, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=peek)])
    """,
}


@pytest.mark.parametrize("where", ["at the end", pytest.param("in a callback", marks=pytest.mark.every_count)])
def test_a_lone_jax_operation_ends_a_job_that_has_no_launcher(where):
    program, cluster = script(PREAMBLE, LONE[where]), {"worker": [f"127.0.0.1:{free_port('127.0.0.1')}" for _ in "ab"]}
    line = next(n for n, text in enumerate(Path(program).read_text().splitlines(), 1) if "numpy.sum" in text)
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in (0, 1)]
    workers = [
        subprocess.Popen([sys.executable, program], env={**os.environ, "TF_CONFIG": own}, stderr=subprocess.PIPE)
        for own in configs
    ]
    try:
        errors = [own.communicate(timeout=120)[1].decode() for own in workers]
    finally:
        for own in workers:
            own.kill()
    assert f"ClusterError: worker 0 runs jit(_reduce_sum) at script.py:{line} " in errors[0]
    assert 0 not in [own.returncode for own in workers]


def test_there_is_one_progress_bar_and_no_noise(job):
    lines = job["output"].stdout.splitlines()
    assert [line[:10] for line in lines] == ["[worker 0]"] * 4
    assert "4/4" in lines[-1]
    assert "Gloo" not in job["output"].stderr


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("on_train_batch_end=lambda batch, logs: worker and batch == 2 and 1 / 0", "ZeroDivisionError: division"),
        ("on_epoch_begin=lambda *_: worker and os.kill(os.getpid(), 9)", "worker 1 was killed by signal 9"),
    ],
)
@pytest.mark.every_count(cases="on_epoch")
def test_a_worker_that_fails_in_training_is_the_one_reported(body, report):
    program = script(PREAMBLE, f"make().fit(x, y, epochs=10**6, callbacks=[keras.callbacks.LambdaCallback({body})])")
    error = launch(2, program, code=1, timeout=120).stderr
    assert error.count(report) == 1
    assert error.count("Traceback") <= 1
    assert "instep: worker 1" in error


def test_training_on_the_chief_alone_is_an_error_and_not_a_hang():
    program = script(PREAMBLE, "model = make()\nif strategy.is_chief:\n    model.fit(x, y)")
    assert "do not put them under `if strategy.is_chief`" in launch(2, program, code=1, timeout=120).stderr
