"""`sync_every`, against DiLoCo written out in NumPy."""

import json
from pathlib import Path

import instep

import keras
import numpy as np
import pytest
from helpers import assert_same, launch, script
from training.parts import X, Y, compiled

JOB = """
    import json, os, pathlib, signal, sys
    import instep, keras, numpy as np
    instep.set_logical_cpus(int(sys.argv[1]))
    strategy = instep.create_strategy(sync_every=3)
    x, y = np.load("x.npy"), np.load("y.npy")

    class Kill(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            fault = [*sys.argv[2:], "", ""][int(os.environ["INSTEP_RESTARTS"])]
            if strategy.is_chief and fault == str(int(self.model.optimizer.iterations)):
                os.kill(os.getpid(), signal.SIGKILL)

    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
    backup = instep.callbacks.BackupAndRestore("backup", 2)
    history = model.fit(x, y, 6, epochs=2, shuffle=False, verbose=0, validation_data=(x, y), callbacks=[Kill(), backup])
    result = json.dumps([model.get_weights()[0].tolist(), history.history["val_loss"], history.history["loss"]])
    pathlib.Path(f"result-{strategy.cluster_resolver.task_id}").write_text(result)
"""


def diloco(x, y, split, every=3, rate=1.0, momentum=None, is_validated=True):
    """Two epochs in batches of 6. `split` gives each worker's rows."""
    shared, outer, scores, steps = np.ones((3, 2)), 0, [], 0
    own, velocities = [shared] * len(split(range(6))), [0] * len(split(range(6)))
    for _ in range(2):
        for first in range(0, len(x), 6):
            for n, rows in enumerate(split(np.arange(len(x))[first : first + 6])):
                if len(rows):
                    velocities[n] = 0.5 * velocities[n] - 0.05 * x[rows].T @ (x[rows] @ own[n] - y[rows]) / len(rows)
                    own[n] = own[n] + velocities[n]
            if not (steps := steps + 1) % every:
                change = shared - np.mean(own, 0)
                beta = momentum or [0, 0.1, 0.2, 0.3, 0.4, 0.5, *[0.6] * steps][steps // every - 1]
                outer = beta * outer + change
                shared = shared - rate * (change + beta * outer)
                own = [shared] * len(own)
        own = [np.mean(own, 0)] * len(own) if is_validated else own
        scores.append(np.mean((x @ own[0] - y) ** 2))
    return [np.mean(own, 0), scores]


def results():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("result-*"))]


@pytest.mark.every_count(cases="2")
@pytest.mark.parametrize("devices", [1, 2])
def test_two_workers_take_local_steps_and_resume_bit_for_bit(devices):
    x, y = X[:19], Y[:19]  # The last batch has no row for the second worker.
    np.save("x.npy", x)
    np.save("y.npy", y)
    launch(2, script(JOB), devices)
    first, second = results()
    assert first == second
    halves = lambda rows: [np.concatenate(np.array_split(rows, 2 * devices)[n:][:devices]) for n in (0, devices)]  # noqa: E731
    assert_same(list(map(np.array, first[:2])), [np.array(own) for own in diloco(x, y, halves)])
    for flags, place in ((["--snapshot-every", 0], "in /"), ([], "in memory"))[devices - 1 :][:1]:
        done = launch(2, "--max-restarts", 2, *flags, "script.py", devices, 4, 7)
        assert (results(), place in done.stderr) == ([first, first], True)


@pytest.mark.parametrize(("every", "momentum"), [(2, 0.9), (1, None)])
def test_one_worker_takes_the_outer_steps_too(every, momentum):
    with instep.create_strategy(sync_every=every, outer_learning_rate=0.5, outer_momentum=momentum).scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
    model.fit(X, Y, 6, epochs=2, shuffle=False, verbose=0)
    expected = diloco(X, Y, lambda rows: [rows], every, 0.5, momentum, is_validated=False)[0]
    assert_same(model.get_weights()[0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sync_every": 0}, "Give a whole number"),
        ({"sync_every": 2, "shard": "optimizer"}, "Leave shard and tensor out"),
        ({"sync_every": 2, "outer_momentum": 1}, "from 0 to below 1"),
        ({"outer_learning_rate": 0.5}, "is for the steps of sync_every"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(instep.InputError, match=message):
        instep.create_strategy(**options)


def test_training_outside_fit_is_refused_since_it_would_be_synchronous():
    model = compiled(strategy := instep.create_strategy(sync_every=2))

    @instep.function
    def step(batch):
        _, gradients = instep.value_and_grad(lambda: model(batch).sum(), model.trainable_variables)()
        model.optimizer.apply(gradients, model.trainable_variables)

    batch = next(iter(strategy.distribute_dataset([X])))
    for call in (lambda: model.train_on_batch(X, Y), lambda: strategy.run(print), lambda: step(batch)):
        with pytest.raises(instep.InputError, match=r"sync_every works in model\.fit"):
            call()
