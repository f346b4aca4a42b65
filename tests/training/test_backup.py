"""`fit` that is broken off and run again ends as one that never was."""

import datetime
import shutil
from pathlib import Path

import instep
from instep.data import Dataset
from training.parts import Crash, CrashAt, X, Y, assert_equal, backup, compiled, forget_earlier_fits, outcome

import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import callbacks
from scenarios.parts import in_batches


class Turning(keras.utils.PyDataset):
    """It shuffles itself between epochs, and draws noise for each batch."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(20)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[5 * index : 5 * index + 5]
        return X[rows] + np.random.normal(size=(5, 3)).astype("float32"), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class InThreads(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[5 * index : 5 * index + 5], Y[5 * index : 5 * index + 5]


def endless():
    while True:
        rows = np.random.randint(23, size=5)
        yield X[rows], Y[rows]


def rows():
    return Dataset.from_tensor_slices((X[:20], Y[:20]))


INPUTS = {
    "arrays": lambda _: {"x": X, "y": Y, "batch_size": 6},
    "a dataset": lambda _: {
        "x": rows().shuffle(8).batch(5),
        "validation_data": rows().shuffle(9).batch(5),
        "validation_steps": 2,
    },
    "an endless dataset": lambda _: {"x": rows().shuffle(20).repeat().batch(7), "steps_per_epoch": 4},
    "a pass of two epochs": lambda _: {
        "x": Dataset.from_tensor_slices((X[:16], Y[:16])).shuffle(16).batch(2),
        "steps_per_epoch": 4,
    },
    "an unknown length": lambda _: {"x": Dataset.from_generator(lambda: in_batches(5, X[:20], Y[:20])).shuffle(3)},
    "a PyDataset": lambda _: {"x": Turning()},
    "a PyDataset with workers": lambda _: {"x": InThreads(workers=2)},
    "a generator": lambda _: {"x": endless(), "steps_per_epoch": 4},
    "an input function": lambda strategy: {
        "x": strategy.distribute_datasets_from_function(lambda _: rows().take(16).shuffle(5).batch(2))
    },
}


class Runs:
    """One compiled model, put back to its first state for each run, so that it compiles once."""

    def __init__(self, model, is_one_script=False):
        self.model, self.first, self.is_one_script = model, None, is_one_script

    def fit(self, make_arguments, *own, **options):
        model = self.model
        if self.first is None:
            model.test_on_batch(X[:2], Y[:2])
            model.optimizer.build(model.trainable_variables)
            self.first = [(v, np.array(v)) for v in (*model.variables, *model.optimizer.variables)]
        for variable, value in self.first:
            variable.assign(value)
        keras.utils.set_random_seed(3)
        if not self.is_one_script:
            forget_earlier_fits()
        model.fit(**{"epochs": 3, "verbose": 0, **make_arguments(), **options}, callbacks=list(own))
        return outcome(model)


@pytest.mark.parametrize("kind", INPUTS)
def test_each_kind_of_input_resumes_within_an_epoch_at_its_last_step_and_after_it(kind):
    strategy = mirrored(2)
    runs, arguments = Runs(compiled(strategy)), lambda: INPUTS[kind](strategy)
    expected = runs.fit(arguments)
    for save_freq, crash, resumed in [(3, 7, 6), (4, 9, 8), ("epoch", 6, 4)]:
        with pytest.raises(Crash):
            runs.fit(arguments, backup(save_freq), CrashAt(crash))
        counter = CrashAt(100)
        assert_equal(runs.fit(arguments, backup(save_freq), counter), expected)
        assert (100 - counter.left, list(Path().rglob("step-*"))) == (12 - resumed, [])


def test_a_new_model_on_other_replicas_ends_as_stock_keras_does():
    def fit(model, *own):
        model.fit(X, Y, batch_size=4, epochs=2, verbose=0, callbacks=list(own))
        return outcome(model)

    with pytest.raises(Crash):
        fit(compiled(mirrored(4, shard="optimizer"), steps_per_execution=2), backup(3), CrashAt(5))
    assert_same(fit(compiled(seed=9, steps_per_execution=2), backup(3)), fit(compiled(steps_per_execution=2)))


class Scripted(callbacks.Callback):
    """Gives each epoch its validation loss, and counts them."""

    def __init__(self):
        super().__init__()
        self.epochs = 0

    def on_epoch_end(self, epoch, logs):
        logs["val_loss"] = [0.5, 0.3, 0.4, 0.45, 0.35, 0.6, 0.2, 0.1][epoch]
        self.epochs += 1

    def get_state(self):
        return self.epochs

    def set_state(self, state):
        self.epochs = state


@pytest.mark.parametrize("crash", [5, 8])
def test_stock_callbacks_carry_on(crash):
    def fit(model, *more):
        own = [
            Scripted(),
            callbacks.LearningRateScheduler(lambda _, rate: float(rate) * 0.9),
            callbacks.ReduceLROnPlateau(patience=1, cooldown=2, factor=0.5),
            callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
            callbacks.EarlyStopping(patience=4, restore_best_weights=True),
            callbacks.CSVLogger("log.csv"),
        ]
        model.fit(X[:10], Y[:10], batch_size=5, epochs=8, verbose=0, callbacks=[*more, *own])
        found = outcome(model)
        model.load_weights("best.weights.h5")
        return found, model.get_weights(), np.loadtxt("log.csv", str, delimiter=",")[:, 0].tolist(), own[0].epochs

    with pytest.raises(Crash):
        fit(compiled(), backup(5), CrashAt(crash))
    resumed, expected = fit(compiled(), backup(5)), fit(compiled())
    assert_same(resumed, expected)
    assert resumed[2:] == (["epoch", *"012345"], 6)


def test_a_kept_backup_goes_on_to_more_epochs_but_not_past_an_early_stop():
    runs, arguments = Runs(compiled()), lambda: INPUTS["arrays"](None)
    stock, expected = runs.fit(arguments), runs.fit(arguments, backup())
    assert_same(expected, stock)  # A backup brings instep's own step, which rounds differently.
    runs.fit(arguments, backup(delete_checkpoint=False), epochs=2)
    for steps in (4, 0):
        assert_equal(runs.fit(arguments, backup(delete_checkpoint=False), CrashAt(steps)), expected)
    assert sorted(path.name for path in Path("backup").glob("step-*")) == ["step-12", "step-8"]
    shutil.rmtree("backup")
    stopped = runs.fit(arguments, backup(delete_checkpoint=False), Scripted(), callbacks.EarlyStopping(), epochs=8)
    assert_equal(runs.fit(arguments, backup(delete_checkpoint=False), CrashAt(0), epochs=8), stopped)
    assert_equal(runs.fit(arguments), expected)


class Adversaries(keras.Model):
    """Its layers and its two optimizers are built by its first step."""

    def __init__(self):
        super().__init__()
        self.parts = [keras.layers.Dense(2), keras.layers.Dense(2)]
        self.own_optimizers = [keras.optimizers.Adam(0.1), keras.optimizers.RMSprop(0.1)]
        self.mean = keras.metrics.Mean()

    def train_step(self, data):
        for part, optimizer in zip(self.parts, self.own_optimizers, strict=True):
            part(data[0])
            loss_of = lambda: keras.ops.mean((part(data[0]) - data[1]) ** 2)  # noqa: B023, E731
            loss, gradients = instep.value_and_grad(loss_of, part.trainable_variables)()
            optimizer.apply(gradients, part.trainable_variables)
            self.mean.update_state(loss)
        return {"mean": self.mean.result(), "last": loss}


def test_a_tensorflow_style_step_with_optimizers_of_its_own():
    def fit(*own):
        keras.utils.set_random_seed(1)
        with mirrored(2).scope():
            model = Adversaries()
            model.compile()
        model.fit(X[:12], Y[:12], batch_size=4, epochs=3, verbose=0, callbacks=list(own))
        return outcome(model)

    with pytest.raises(Crash):
        fit(backup(3), CrashAt(7))
    assert_equal(fit(backup(3), CrashAt(3)), fit())


def test_other_data_and_other_settings_are_refused():
    runs, arguments = Runs(compiled()), lambda: INPUTS["arrays"](None)
    with pytest.raises(Crash):
        runs.fit(arguments, backup(2), CrashAt(3))
    for change, message in [
        ({"batch_size": 5}, "23 rows, in batches of 6, and this run has 23 rows, in batches of 5"),
        ({"x": X[1:], "y": Y[1:]}, "this run has 22 rows"),
        ({"steps_per_epoch": 2}, "this call of fit has steps_per_epoch=2"),
    ]:
        with pytest.raises(instep.InputError, match=message):
            runs.fit(arguments, backup(2), **change)
    with pytest.raises(instep.InputError, match="two BackupAndRestore"):
        runs.fit(arguments, backup(), callbacks.BackupAndRestore("other"))
    with pytest.raises(instep.InputError, match="save_freq"):
        backup("batch")
    assert [path.name for path in Path("backup").glob("step-*")] == ["step-2"]
    counter = CrashAt(100)
    runs.fit(arguments, backup(2, accept_data_change=True), counter, x=X[1:], y=Y[1:], batch_size=11)
    assert (100 - counter.left, runs.model.optimizer.iterations.numpy()) == (6, 8)  # The first epoch began anew.


class Slices(keras.utils.PyDataset):
    """It draws from a generator of its own, which has no seed."""

    def __init__(self, y):
        super().__init__()
        self.y, self.chance = y, np.random.default_rng()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[5 * index : 5 * index + 5] + self.chance.random(), self.y[5 * index : 5 * index + 5]


def with_function(y):
    return mirrored(1).distribute_datasets_from_function(lambda _: in_batches(5, X[:20], y[:20]))


# Each with the row that is changed.
CHANGED = {
    "arrays": (17, lambda y: {"x": X, "y": y, "batch_size": 6}),
    "validation arrays": (17, lambda y: {"x": X, "y": Y, "batch_size": 6, "validation_data": (X, y)}),
    "a dataset": (17, lambda y: {"x": Dataset.from_tensor_slices((X, y)).shuffle(9).batch(6)}),
    "a generator function": (17, lambda y: {"x": Dataset.from_generator(lambda: in_batches(6, X, y))}),
    "a generator": (17, lambda y: {"x": (b for b in list(in_batches(6, X, y)) * 9), "steps_per_epoch": 4}),
    "a PyDataset": (slice(None), lambda y: {"x": Slices(y)}),
    "an input function": (17, lambda y: {"x": with_function(y)}),
}


@pytest.fixture(scope="module")
def runs():
    return Runs(compiled(mirrored(1)))


@pytest.mark.parametrize("save_freq", ["epoch", 6])
@pytest.mark.parametrize("kind", CHANGED)
def test_other_values_are_refused_before_the_model_changes_unless_they_are_accepted(runs, kind, save_freq):
    (row, make), other = CHANGED[kind], Y.copy()
    other[row] += 1
    with pytest.raises(Crash):
        runs.fit(lambda: make(Y), backup(save_freq), CrashAt(7))
    with pytest.raises(instep.InputError, match=r"other values.*start afresh.*accept_data_change=True"):
        runs.fit(lambda: make(other), backup(save_freq))
    assert_equal([variable.numpy() for variable, _ in runs.first], [value for _, value in runs.first])
    for y, accepts in ((Y, False), (other, True)):
        with pytest.raises(Crash):
            runs.fit(lambda: make(y), backup(save_freq, accept_data_change=accepts), CrashAt(1))  # noqa: B023
        assert runs.model.optimizer.iterations.numpy() == (5 if save_freq == "epoch" else 7)


def test_a_later_fit_on_other_data_does_not_take_the_backup_of_this_one():
    runs, arguments = Runs(compiled(), is_one_script=True), lambda: INPUTS["arrays"](None)
    dates = callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(day=datetime.date.min))
    runs.fit(arguments, backup(), dates)
    with pytest.raises(Crash):
        runs.fit(arguments, backup(), CrashAt(5))
    assert_equal(runs.fit(arguments, backup(), y=-Y), runs.fit(arguments, y=-Y))
