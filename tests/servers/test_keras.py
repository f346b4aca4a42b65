"""Keras's loops under parameter servers. With no staleness they give the numbers of one device."""

import copy
import math
import threading
from pathlib import Path

import instep
from instep.servers import drift

import keras
import numpy as np
import pytest
from helpers import assert_same, launch, mirrored
from scenarios.parts import Stage, normal, scenarios_in, table
from test_same_numbers import played  # noqa: F401
from training.parts import X, Y, compiled, eventually

from .parts import await_workers

# Their optimizers leave the state of an embedding's unused rows alone, which test_embeddings.py checks.
LAZY = ("several_inputs_and_outputs_in_dicts_and_tuples", "masked_sequences_through_an_embedding_and_an_lstm")
SCENARIOS = [
    pytest.param(group, name, id=name)
    for group in ("inputs", "models", "callbacks")
    for name in scenarios_in(group)
    if name not in LAZY
]


@pytest.mark.every_count
@pytest.mark.parametrize(("group", "name"), SCENARIOS)
def test_no_staleness_matches_stock_keras(played, in_order, tmp_path, group, name):  # noqa: F811
    assert_same(Stage(in_order, tmp_path).play(scenarios_in(group)[name]), played(group, name, 0)[0])


@pytest.mark.every_count
def test_steps_that_overlap_are_each_applied_and_scoring_is_exact(strategy):
    await_workers(strategy)
    strategy._pool.scheduler.max_staleness = math.inf
    model, seen = compiled(strategy), []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(int(model.optimizer.iterations.value)))
    losses = model.fit(X, Y, batch_size=4, epochs=5, verbose=0, callbacks=[note]).history["loss"]
    assert seen == [6, 12, 18, 24, 30]
    assert float(model.metrics[0].count.value) == len(X)
    assert losses[-1] < losses[0]
    stock = compiled()
    stock.set_weights(model.get_weights())
    assert_same(model.evaluate(X, Y, batch_size=1, verbose=0), stock.evaluate(X, Y, batch_size=1, verbose=0))
    assert_same(model.predict(X, batch_size=1, verbose=0), stock.predict(X, batch_size=1, verbose=0))


def test_by_default_steps_overlap_only_where_they_are_small(strategy):
    def fit(rate, own=None):
        model = compiled(own, optimizer=keras.optimizers.SGD(rate, momentum=0.9))
        model.fit(X, Y, batch_size=6, epochs=5, verbose=0, shuffle=False)
        return model

    def bound(model):
        keys = [key for key, _ in strategy._pool.enrol(model.trainable_variables)]
        return drift.staleness_for(keys, strategy._pool.scheduler.servers.drifts)

    await_workers(strategy)
    assert_same(fit(0.05, strategy).get_weights(), fit(0.05).get_weights(), atol=1e-4)
    gentle = fit(1e-4, strategy)
    eventually(lambda: bound(gentle) >= 1, seconds=20)


@pytest.mark.every_count
def test_the_example_with_large_steps_learns_as_well_as_in_step():
    example = Path(__file__).parents[2] / "examples" / "keras_fit.py"
    accuracies = [float(launch(2, *flags, example).stdout.split()[-1]) for flags in ([], ["--ps", 2])]
    assert accuracies[1] > max(accuracies[0] - 0.02, 0.8)


def test_drift_is_the_change_that_momentum_did_not_foretell():
    gauge, weights = drift.Gauge(momentum=0.5), np.full((100, 50), 3.0)
    for change in (0.25, 0.125, 0.0635):
        gauge.read()
        gauge.note(weights, weights := weights + change)
    assert drift.staleness_for([7], {7: gauge.read()}) == pytest.approx(0.0025 * 3.4385 / 0.001)
    assert (gauge.read(), drift.staleness_for([7], {}), drift.staleness_for([], {})) == (None, 0, math.inf)


@pytest.mark.every_count
def test_a_prediction_that_carries_state_takes_its_batches_in_turn(strategy):
    def build():
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input(batch_shape=(2, 3, 1)), keras.layers.SimpleRNN(2, stateful=True)])

    x = normal(20, 3, 1)
    assert_same(instep.distribute(build(), strategy).predict(x, 2, verbose=0), build().predict(x, 2, verbose=0))


@pytest.mark.every_count
def test_a_step_in_tensorflows_style_builds_its_optimizer_on_the_servers(in_order):
    class Guide(keras.Sequential):
        def train_step(self, data):
            def find_loss():
                return self.compute_loss(y=data[1], y_pred=self(data[0], training=True))

            loss, grads = instep.value_and_grad(find_loss, self.trainable_variables)()
            self.optimizer.apply(grads, self.trainable_variables)
            return {"loss": loss}

    def trained(kind, strategy=None):
        keras.utils.set_random_seed(0)
        model = kind([keras.Input((3,)), keras.layers.Dense(2)])
        model.compile("adam", "mse")
        (instep.distribute(model, strategy) if strategy else model).fit(*table(9), 4, 2, verbose=0, shuffle=False)
        return model.get_weights()

    assert_same(trained(Guide, in_order), trained(keras.Sequential))


@pytest.mark.every_count
def test_pruning_and_a_deep_model(strategy):
    with strategy.scope():
        x = inputs = keras.Input((3,))
        for _ in range(400):
            x = keras.layers.Identity()(x)
        model = keras.Model(inputs, keras.layers.Dense(2)(keras.layers.Dense(8)(x)))
        model.compile("adam", "mse")
    pruning = instep.callbacks.Pruning(final_sparsity=0.5, end_step=4, frequency=2)
    model.fit(X, Y, batch_size=4, epochs=2, verbose=0, callbacks=[pruning])
    assert [np.mean(weight == 0) for weight in model.get_weights()[::2]] == [0.5, 0.5]


def test_variables_are_balanced_and_slots_lie_with_their_weights(strategy):
    with strategy.scope():
        model = keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(4) for _ in range(5))])
        model.add(keras.layers.Dense(9))
        optimizer = keras.optimizers.SGD(momentum=0.9)
        optimizer.build(model.trainable_variables)
    for weight, slot in zip(model.trainable_variables, optimizer.momentums, strict=True):
        assert strategy.shards_of(weight) == strategy.shards_of(slot)
    assert [shard[1:] for shard in strategy.shards_of(model.weights[-1])] == [(0, 3), (3, 6), (6, 9)]
    assert all(len(strategy.shards_of(weight)) == 1 for weight in model.weights[:-1])
    # Each is larger than all that other tests may have left on the servers.
    big = [keras.Variable(np.zeros((2, 2_000_000), "float32")) for _ in range(4)]
    assert sorted(strategy.shards_of(variable)[0].server for variable in big) == [0, 0, 1, 1]
    np.testing.assert_equal(copy.deepcopy(model.weights[0]).numpy(), model.get_weights()[0])


def test_a_checkpoint_moves_to_a_synchronous_strategy_and_back(in_order):
    def train(model):
        model.fit(X, Y, batch_size=len(X), verbose=0, shuffle=False)

    stock = compiled()
    for turn, strategy in enumerate([in_order, mirrored(2), in_order]):
        model = compiled(strategy, seed=7 + turn)
        with instep.Checkpoint("state", model=model) as checkpoint:
            assert checkpoint.restore() == (turn - 1 if turn else None)
            train(model), train(stock)
            checkpoint.save(turn)
    assert_same(model.get_weights(), stock.get_weights())


def test_a_model_that_cannot_be_sent(strategy):
    model = compiled(strategy)
    model.layers[0].lock = threading.Lock()
    with pytest.raises(instep.InputError, match=r"cannot be sent to the workers.*lock"):
        model.predict(X, verbose=0)


@pytest.mark.every_count
def test_a_model_that_has_been_on_the_servers_trains_elsewhere(strategy):
    model, stock = compiled(strategy), compiled()
    model.predict(X, verbose=0)
    for own in (instep.distribute(model, mirrored(2)), stock):
        own.fit(X, Y, 4, 20, verbose=0, shuffle=False)
    assert_same(instep.distribute(model, strategy).predict(X, verbose=0), stock.predict(X, verbose=0), atol=1e-3)


@pytest.mark.every_count
def test_fit_takes_distributed_datasets(in_order):
    def batches(context=None):
        return instep.data.Dataset.from_tensor_slices((X, Y)).batch(5)

    stock = compiled()
    stock.fit(batches(), verbose=0)
    for data in (in_order.distribute_dataset(batches()), in_order.distribute_datasets_from_function(batches)):
        model = compiled(in_order)
        model.fit(data, verbose=0)
        assert_same(model.get_weights(), stock.get_weights())
