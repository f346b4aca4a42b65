"""A compiled step without `run` is code for one device, and gives the numbers of stock Keras on whole batches."""

import instep
from engine.parts import collectives, compiled_programs, listed, twins
from instep import testing
from instep.data import Dataset
from instep.testing import strategies as named

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import layers
from scenarios.parts import labels, normal
from scenarios.spreads import spread


def squared(model, x, y):
    return jnp.mean((model(x, training=True) - y) ** 2)


def contrastive(model, x, y):
    logits = model(x, training=True) @ model(x + y[:, :1], training=True).T
    return -jnp.mean(jnp.diag(jax.nn.log_softmax(logits)))


def mixup(model, x, y):
    order = jax.random.permutation(jax.random.key(0), len(x))
    return squared(model, 0.7 * x + 0.3 * x[order], 0.7 * y + 0.3 * jnp.roll(y, 1, 0))


def by_count(model, x, y):
    counts = y > -1
    return jnp.sum(counts * (model(x, training=True) - y) ** 2) / (counts.sum() + 1)


def hardest(model, x, y):
    errors = ((model(x, training=True) - y) ** 2).sum(1)
    nearby = jax.lax.reduce_window(errors, -jnp.inf, jax.lax.max, (2,), (1,), "VALID")
    return jnp.sort(errors)[len(x) // 2 :].mean() + nearby.mean() + jnp.cumsum(errors)[::2].mean()


def recomputed(model, x, y):
    values = [
        [variable.value for variable in own] for own in (model.trainable_variables, model.non_trainable_variables)
    ]
    return jnp.mean((jax.checkpoint(lambda values, x: model.stateless_call(*values, x)[0])(values, x) - y) ** 2)


LOSSES = [squared, contrastive, mixup, by_count, hardest, recomputed]


def make():
    stack = [layers.Dense(12), layers.BatchNormalization(), layers.Dropout(0.2, seed=1), layers.Dense(2, "tanh")]
    model = keras.Sequential([keras.Input((3,)), *stack])
    return model, keras.optimizers.SGD(0.05, momentum=0.9, global_clipnorm=1.0), keras.metrics.Mean()


def stepper(model, optimizer, metric, loss_fn):
    def step(x, y):
        loss, grads = instep.value_and_grad(lambda: loss_fn(model, x, y), model.trainable_variables)()
        optimizer.apply(grads, model.trainable_variables)
        metric.update_state(y)
        return loss, model(x), y

    return step


def stock_step(model, optimizer, metric, loss_fn, x, y):
    """With JAX and Keras alone."""

    def at(values):
        with keras.StatelessScope(zip(model.trainable_variables, values, strict=True)) as scope:
            loss = loss_fn(model, jnp.asarray(x), jnp.asarray(y))
        return loss, [scope.get_current_value(variable) for variable in model.non_trainable_variables]

    (loss, others), grads = jax.value_and_grad(at, has_aux=True)([v.value for v in model.trainable_variables])
    for variable, value in zip(model.non_trainable_variables, others, strict=True):
        variable.assign(variable.value if value is None else value)
    optimizer.apply(grads, model.trainable_variables)
    metric.update_state(y)
    return loss, model(x), y


def check(strategy, loss_fn, sizes):
    *own, stock_model, stock_optimizer, stock_metric = twins(strategy, make)
    batches = [(normal(rows, 3, seed=n), normal(rows, 2, seed=n)) for n, rows in enumerate(sizes)]
    step = instep.function(stepper(*own, loss_fn))
    for distributed, whole in zip(strategy.distribute_dataset(batches), batches, strict=True):
        assert_same(step(*distributed), stock_step(stock_model, stock_optimizer, stock_metric, loss_fn, *whole))
    assert_same([own[0].get_weights(), own[2].result()], [stock_model.get_weights(), stock_metric.result()])
    assert step.trace_count == len(set(sizes))


@pytest.mark.parametrize("loss_fn", LOSSES)
def test_any_code_equals_one_device(loss_fn):
    check(mirrored(4), loss_fn, [9, 9])


@pytest.mark.parametrize(
    ("kind", "devices", "loss_fn"),
    [
        pytest.param(kind, devices, loss_fn, marks=[pytest.mark.every_count] * (position != number))
        for position, (kind, devices) in enumerate([("optimizer", 3), ("parameters", 4), ("mesh", 4), ("mesh", 2)])
        for number, loss_fn in enumerate(LOSSES)
    ],
)
def test_sharded_state_equals_one_device(kind, devices, loss_fn):
    check(spread(kind, devices), loss_fn, [8, 5])


@testing.generate(testing.combine(strategy=[named.default, named.central_storage, named.multi_worker_2x1]))
def test_each_kind_of_strategy_equals_one_device(strategy):
    check(strategy, contrastive, [6, 3])


@pytest.mark.parametrize("rows", [1, 2, 4, 5, 9, 10, 11])
def test_the_rows_come_whole_and_in_order(rows):
    strategy = mirrored(4)
    (batch,) = strategy.distribute_dataset([{"x": np.arange(2 * rows).reshape(rows, 2), "few": np.arange(3)}])
    found = instep.function(lambda batch: (batch["x"] + batch["few"].sum(), len(batch["x"])))(batch)
    assert listed(found) == ((np.arange(2 * rows).reshape(rows, 2) + 3).tolist(), rows)


@pytest.mark.parametrize("counts", [(3, 0, 1, 2), (0, 0, 0, 9), (1, 5, 5, 5)])
def test_pieces_of_an_input_function_are_joined_in_replica_order(counts):
    strategy = mirrored(4)
    pieces = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    (batch,) = strategy.distribute_datasets_from_function(lambda _: pieces)
    assert instep.function(jnp.cumsum)(batch).tolist() == np.cumsum(np.arange(sum(counts))).tolist()


def test_it_has_the_one_collective_of_fit(monkeypatch):
    programs, strategy = compiled_programs(monkeypatch), mirrored(4)
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(2)])
        optimizer = keras.optimizers.Adam()

    @instep.function
    def step(x, y):
        loss, grads = instep.value_and_grad(lambda: squared(model, x, y), model.trainable_variables)()
        optimizer.apply(grads, model.trainable_variables)
        return loss

    for rows in (20, 19, 17):
        step(*next(iter(strategy.distribute_dataset([(normal(rows, 3), normal(rows, 2))]))))
    # 17 rows lie as 5, 4, 4, 4, and XLA wants 5, 5, 5, 2.
    assert list(map(collectives, programs)) == [["all-reduce"]] * 2 + [["collective-permute"] * 2 + ["all-reduce"]]
    assert "f32[20,4]" not in programs[0].as_text()


def test_fit_and_a_loop_give_each_replica_the_same_rows():
    read = []

    strategy = mirrored(4)
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    stock = strategy._group.mesh.stack
    strategy._group.mesh.stack = lambda pieces, shapes: read.append(list(map(len, pieces))) or stock(pieces, shapes)
    model.predict(normal(9, 1), verbose=0)
    (batch,) = strategy.distribute_dataset([normal(9, 1)])
    assert read == [list(map(len, strategy.local_results(batch)))] == [[3, 2, 2, 2]]


def test_each_replica_may_take_its_own_batch_statistics():
    strategy, x = mirrored(2, batch_statistics="replica"), 3 * normal(5, 2)
    with strategy.scope():
        norm = layers.BatchNormalization(epsilon=0.1)
    found = instep.function(lambda x: norm(x, training=True))(next(iter(strategy.distribute_dataset([x]))))
    assert_same(found, np.concatenate([(own - own.mean(0)) / np.sqrt(own.var(0) + 0.1) for own in (x[:3], x[3:])]))


def test_helpers_and_variables_of_replicas_work_on_the_whole_batch_in_a_scope():
    strategy = mirrored(3)
    with strategy.scope():
        total = instep.Variable(0.0, synchronization="on_read", aggregation="sum")

        @instep.function(steps=2)
        def step(x):
            total.assign_add(x.sum())
            return instep.compute_average_loss(x) + instep.scale_regularization_loss([10.0])

        assert step(iter(strategy.distribute_dataset([np.arange(4.0)] * 2))) == 11.5
    assert total.value == 12


def test_a_step_cannot_take_the_batch_both_whole_and_in_pieces():
    strategy = mirrored(2)
    (x,) = strategy.distribute_dataset(Dataset.range(4).batch(4))
    for step in (lambda x: strategy.run(jnp.sum, (2 * x,)), lambda x: strategy.run(lambda _: x.sum(), (x,))):
        with pytest.raises(ValueError, match=r"as one array, and also calls strategy\.run"):
            instep.function(step)(x)
    assert instep.function(lambda x: strategy.reduce("sum", x, 0) / len(x))(x) == 1.5


def test_a_step_may_still_treat_the_batch_as_a_per_replica():
    strategy = mirrored(2)
    (x,) = strategy.distribute_dataset([labels(9, 4)])
    pieces = listed(strategy.local_results(x))
    returned = instep.function(lambda x: x)(x)
    assert (listed(returned), listed(strategy.local_results(returned))) == (labels(9, 4).tolist(), pieces)
    assert listed(instep.function(lambda x: x.values)(x)) == pieces
    assert listed(instep.function(strategy.local_results)(x)) == pieces


def test_a_gradient_on_no_rows_and_one_without_a_type():
    (x,) = mirrored(2).distribute_dataset([np.zeros((0, 3), "float32")])
    step = instep.function(jax.grad(lambda w, count, x: (x @ w).sum() * count, (0, 1), allow_int=True))
    for _ in range(6):
        assert step(np.ones((3, 2), "float32"), np.int32(2), x)[0].tolist() == [[0, 0]] * 3


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_workers_must_bring_one_program_and_one_value_of_each_argument(strategy):
    worker, (x,) = strategy.cluster_resolver.task_id, strategy.distribute_dataset([np.arange(4.0)])
    for other in (bool(worker), worker + 0.5, np.float32(worker)):
        with pytest.raises(ValueError, match="differs between the workers"):
            instep.function(lambda x, other: x.sum() * other)(x, other)
    with pytest.raises(instep.ClusterError, match="differently"):
        instep.function(lambda x: (jnp.sin if worker else jnp.cos)(x).sum())(x)
