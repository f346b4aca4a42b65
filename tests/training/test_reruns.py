"""What a second run, or a second call of `fit`, makes of a backup: after NaN, new settings, or Keras's callback."""

import gc
import shutil
import threading
import weakref
from pathlib import Path

import instep
from instep import testing
from instep.cluster import progress
from instep.data import Dataset
from instep.testing import strategies as named
from training.parts import Crash, CrashAt, X, Y, assert_equal, backup, compiled, forget_earlier_fits, outcome

import jax
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import callbacks, optimizers


def line(optimizer, strategy=None):
    """One weight, from 1. With `descend`, each step multiplies it by 1 - 2 * rate."""
    with (strategy or mirrored(1)).scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
        model.compile(optimizer, "mse")
    return model


def descend(model, *own, epochs=4):
    """Two steps an epoch."""
    model.fit(np.ones((2, 1)), np.zeros((2, 1)), batch_size=1, epochs=epochs, verbose=0, callbacks=list(own))
    return model.get_weights()[0].item()


class Poison(callbacks.Callback):
    def __init__(self, epoch, value=np.nan):
        super().__init__()
        self.epoch, self.value = epoch, value

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            self.model.weights[0].assign(np.full(self.model.weights[0].shape, self.value))


@pytest.mark.parametrize(
    ("make", "ending"),
    [
        (backup, []),
        (lambda: backup(2, double_checkpoint=False), [callbacks.TerminateOnNaN()]),
        (lambda: callbacks.BackupAndRestore("backup", delete_checkpoint=False), [callbacks.TerminateOnNaN()]),
    ],
)
def test_the_last_finite_checkpoint_outlives_nan_and_the_next_run_resumes_from_it(make, ending, capsys):
    assert np.isnan(descend(line(optimizers.SGD(0.1)), make(), Poison(1), *ending, epochs=5))
    assert "Step 2 is kept" in capsys.readouterr().err
    forget_earlier_fits()
    assert descend(line(optimizers.SGD(0.1)), make(), CrashAt(8), epochs=5) == pytest.approx(0.8**10)
    assert "resuming from step 2 " in capsys.readouterr().err


def test_the_next_model_of_a_sweep_starts_afresh_and_the_same_one_goes_back():
    assert np.isnan(descend(line(optimizers.SGD(0.1)), backup(), Poison(1)))
    assert np.isnan(descend(model := line(optimizers.SGD(0.25)), backup(), Poison(1)))
    assert descend(model, backup(), CrashAt(7)) == pytest.approx(0.5**8)


def test_a_statistic_that_is_nan_ruins_nothing():
    with instep.Checkpoint("saved", keep=2, weight=jax.numpy.zeros(3), recall=jax.numpy.zeros(3)) as checkpoint:
        for step in range(1, 5):
            checkpoint.save(step)
            checkpoint.recall /= 0
        assert (checkpoint.restore(), checkpoint.steps) == (4, [3, 4])


def told_its_epoch():
    told = {"epoch": None}
    rows = Dataset.from_tensor_slices((X, Y)).batch(8).map(lambda x, y: (x / (told["epoch"] or 7), y))
    return rows, [callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: told.update(epoch=epoch + 1))]


def with_a_new_generator_each_epoch():
    class Noisy(keras.utils.PyDataset):
        epoch = 0

        def __init__(self):
            super().__init__()
            self.generator = np.random.default_rng(0)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return X[index::3] + self.generator.normal(size=X[index::3].shape), Y[index::3]

        def on_epoch_end(self):
            self.epoch += 1
            self.generator = np.random.default_rng(self.epoch)

    return Noisy(), []


@pytest.mark.parametrize("make", [told_its_epoch, with_a_new_generator_each_epoch])
def test_data_that_changes_with_the_epoch_resumes_exactly(make):
    def train(*own):
        keras.utils.set_random_seed(0)
        with mirrored(1).scope():
            model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(Y.shape[1])])
            model.compile("sgd", "mse")
        data, telling = make()
        model.fit(data, epochs=4, shuffle=False, verbose=0, callbacks=[*telling, *own])
        return model.get_weights()

    with pytest.raises(Crash):
        train(backup(1), CrashAt(8))
    assert_equal(train(backup(1)), train())


def test_validation_that_shares_the_training_datas_random_numbers_is_refused():
    def batches():
        while True:
            yield np.random.rand(1, 1), np.zeros((1, 1))

    def train(*own):
        options = {"steps_per_epoch": 2, "validation_data": batches(), "validation_steps": 1, "verbose": 0}
        keras.utils.set_random_seed(0)
        line(optimizers.SGD(0.1)).fit(batches(), epochs=3, callbacks=[backup(), *own], **options)

    with pytest.raises(Crash):
        train(CrashAt(4))
    with pytest.raises(instep.InputError, match="generator object of its own"):
        train()


def test_a_run_with_no_finite_checkpoint_starts_afresh(capsys):
    with pytest.raises(Crash):
        descend(line(optimizers.SGD(0.1)), backup(), Poison(0), CrashAt(5))
    assert descend(line(optimizers.SGD(0.1)), backup()) == pytest.approx(0.8**8)
    assert "None is finite" in capsys.readouterr().err and not Path("backup").exists()


@pytest.mark.parametrize("make", [keras.Variable, jax.numpy.asarray])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_loops_checkpoints_keep_the_last_finite_one_and_allow_infinities_that_were_meant(make, value, capsys):
    def state(number):
        return {"weight": make(np.float32([number, 0])), "mask": make(np.float32([-np.inf, 0])), "loss": number}

    for step, number in enumerate([1, 2, value, value, value], 1):
        with instep.Checkpoint("saved", keep=1, **state(number)) as checkpoint:
            checkpoint.save(step)
    with instep.Checkpoint("saved", keep=1, **state(0)) as checkpoint:
        assert (checkpoint.steps, checkpoint.restore(5), checkpoint.restore(), checkpoint.weight[0]) == (
            [2, 5],
            5,
            2,
            2,
        )
        assert "Going back to step-2, the last that is finite" in capsys.readouterr().err
        checkpoint.save(3)
    assert checkpoint.steps == [3]


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_nan_in_another_workers_shard_counts(strategy):
    with instep.MultiWorkerMirroredStrategy(shard="parameters").scope():
        layer = keras.layers.Dense(2)
        layer.build((2,))
    with instep.Checkpoint("saved", keep=1, layer=layer) as checkpoint:
        for step, last in ((1, 4), (2, np.nan)):
            layer.kernel.assign(np.float32([[1, 2], [3, last]]))
            checkpoint.save(step)
        assert (checkpoint.restore(), layer.get_weights()[0].tolist()) == (1, [[1, 2], [3, 4]])


def halving():
    return callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / (2 if epoch == 1 else 1))


@pytest.mark.parametrize(
    ("later", "rate"),
    [
        (lambda: optimizers.SGD(0.1), 0.05),
        (lambda: optimizers.SGD(0.01), 0.01),
        (lambda: optimizers.SGD(optimizers.schedules.PiecewiseConstantDecay([0], [0.5, 0.2])), 0.2),
    ],
)
def test_a_rate_that_the_script_has_changed_is_used_and_one_that_a_callback_has_is_restored(later, rate, capsys):
    with pytest.raises(Crash):
        descend(line(optimizers.SGD(0.1)), backup(), halving(), CrashAt(5))
    assert descend(line(later()), backup()) == pytest.approx(0.8**2 * 0.9**2 * (1 - 2 * rate) ** 4, rel=1e-5)
    assert ("learning_rate of model.optimizer was 0.1, and is now" in capsys.readouterr().err) == (rate != 0.05)


def test_the_same_model_tried_again_gets_the_checkpoints_rate_and_not_that_of_the_crash():
    model = line(optimizers.SGD(0.1))
    with pytest.raises(Crash):
        descend(model, backup(), halving(), CrashAt(3))
    assert descend(model, backup(), halving()) == pytest.approx(0.8**2 * 0.9**6)


def test_a_loop_takes_a_changed_rate_inside_a_loss_scale_and_reports_other_settings(capsys):
    def resumed(rate, **options):
        optimizer = optimizers.LossScaleOptimizer(inner := optimizers.SGD(rate, **options))
        optimizer.build([weight := keras.Variable(1.0)])
        with instep.Checkpoint("saved", parts={"optimizer": optimizer}, weight=weight) as checkpoint:
            if checkpoint.restore() is None:
                inner.learning_rate = 0.25
                checkpoint.save(1)
        return float(inner.learning_rate)

    assert [resumed(0.5), resumed(0.5), resumed(0.125), resumed(0.5, clipnorm=2)] == [0.25, 0.25, 0.125, 0.25]
    assert "inner_optimizer.clipnorm of parts['optimizer'] was None, and is now 2" in capsys.readouterr().err


def test_each_fit_of_a_script_has_a_kept_backup_of_its_own():
    def script(*crash):
        forget_earlier_fits()
        model, counters = line(optimizers.SGD(0.1)), [CrashAt(100), CrashAt(100)]
        descend(model, backup(delete_checkpoint=False), counters[0], epochs=2)
        weight = descend(model, backup(delete_checkpoint=False), counters[1], *crash, epochs=2)
        return weight, [100 - counter.left for counter in counters]

    with pytest.raises(Crash):
        script(CrashAt(3))
    assert script() == (pytest.approx(0.8**8), [0, 2])
    assert script() == (pytest.approx(0.8**8), [0, 0])


@pytest.mark.every_count
def test_fits_that_have_ended_hold_nothing_while_a_launcher_may_yet_restart(monkeypatch):
    def fit():
        model, x = line(optimizers.SGD(0.1)), np.ones((8, 1), "float32")
        batches = Dataset.from_tensor_slices((x, x)).batch(1).repeat().prefetch(2)
        model.fit(batches, steps_per_epoch=2, verbose=0, callbacks=[backup()])
        return weakref.ref(model), weakref.ref(x)

    monkeypatch.setattr(progress.now, "after_success", [])
    threads, references = set(threading.enumerate()), [*fit(), *fit()]
    jax.clear_caches()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert [own.name for own in set(threading.enumerate()) - threads if "prefetch" in own.name.lower()] == []
    assert len(list(Path("backup").rglob("checkpoint.json"))) == 2
    for action in progress.now.after_success:
        action()
    assert not Path("backup").exists()


class Counting(callbacks.BackupAndRestore):
    epochs = 0

    def on_epoch_end(self, epoch, logs=None):
        super().on_epoch_end(epoch, logs)
        self.epochs += 1


def shuffled(model, *own):
    model.fit(X, Y, batch_size=6, epochs=3, verbose=0, callbacks=list(own))
    return outcome(model)


def test_kerass_own_callback_resumes_within_an_epoch_with_its_dropout_and_history():
    with pytest.raises(Crash):
        shuffled(compiled(mirrored(2)), callbacks.BackupAndRestore("backup", 3), CrashAt(7))
    resumed = shuffled(compiled(mirrored(2), seed=8), own := Counting("backup", 3), CrashAt(6))
    assert_same(resumed, shuffled(compiled()))
    assert (own.epochs, own.delete_checkpoint, Path("backup").exists()) == (2, True, False)


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_the_chief_alone_may_have_kerass_own_callback(strategy):
    own = [callbacks.BackupAndRestore("backup", 3)] * strategy.is_chief
    with pytest.raises(Crash):
        descend(line(optimizers.SGD(0.1), strategy), *own, CrashAt(4))
    assert descend(line(optimizers.SGD(0.1), strategy), *own, CrashAt(5)) == pytest.approx(0.8**8)


def test_a_backup_that_stock_keras_has_left_is_resumed_and_then_deleted():
    stock = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    stock.compile(optimizers.SGD(0.1), "mse")
    with pytest.raises(Crash):
        descend(stock, callbacks.BackupAndRestore("backup", double_checkpoint=True), CrashAt(5))
    assert Path("backup/latest.weights.h5").exists()
    assert descend(line(optimizers.SGD(0.1)), callbacks.BackupAndRestore("backup"), CrashAt(4)) == pytest.approx(0.8**8)
    assert not Path("backup").exists()


def test_a_backup_of_the_first_release_resumes_and_its_data_is_still_checked():
    shutil.copytree(Path(__file__).parents[1] / "survival" / "format-1-backup", "backup")
    with pytest.raises(instep.InputError, match="other values"):
        line(optimizers.SGD(0.1)).fit(np.ones((2, 1)), np.ones((2, 1)), batch_size=1, callbacks=[backup()])
    model = line(optimizers.SGD(0.1))
    assert descend(model, backup(), CrashAt(5)) == pytest.approx(0.8**8)
    assert_same(model.history.history["loss"], [(0.8 ** (4 * n) + 0.8 ** (4 * n + 2)) / 2 for n in range(4)])
    assert_equal(list(Path().iterdir()), [])


def test_an_estimator_takes_a_changed_rate_and_refuses_other_data_for_a_call_that_was_cut_short():
    def train(rate, x=1.0, steps=2, hooks=()):
        config = instep.estimator.RunConfig(save_checkpoints_steps=1, log_step_count_steps=None)
        estimator = instep.estimator.model_to_estimator(line(optimizers.SGD(rate)), model_dir="model", config=config)
        batches = Dataset.from_tensors((np.full((1, 1), x), np.zeros((1, 1)))).repeat()
        estimator.train(lambda: batches, list(hooks), steps)
        return estimator.get_variable_value(estimator.get_variable_names()[0]).item()

    assert [train(0.1), train(0.05)] == pytest.approx([0.8**2, 0.8**2 * 0.9**2])
    with pytest.raises(Crash):
        train(0.05, hooks=[CrashAt(1)])
    with pytest.raises(instep.InputError, match=r"other values.*another model_dir.*other steps"):
        train(0.05, x=-1.0)
    assert train(0.05, x=-1.0, steps=1) == pytest.approx(0.8**2 * 0.9**4)
