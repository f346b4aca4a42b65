"""`pipeline`: one device's numbers, what each stage holds, and the steps that cannot run in micro-batches."""

import math
import re

import instep
from engine import models
from engine.parts import loop, twins
from engine.transformer import fitted, tokens, transformer
from instep.base.adapters import keras_state
from instep.engine.pipeline import executable, messages, totals

import jax
import keras
import numpy as np
import pytest
from helpers import assert_same, launch, mirrored, on_hosts, script
from scenarios.parts import normal
from state.parts import mlp

ON_WORKERS = """
    import instep, sys
    strategy = instep.create_strategy(pipeline=2)
    import jax, keras, numpy as np

    def trained(scope):
        keras.utils.set_random_seed(0)
        with scope:
            model = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(64, "tanh") for _ in range(4))])
            model.compile(keras.optimizers.Adam(0.01, epsilon=1e-4, global_clipnorm=0.1), "mse")
        x = np.random.default_rng(0).normal(size=(20, 64))
        model.fit(x, x[::-1], batch_size=16, epochs=2, shuffle=False, verbose=0)
        return model, x

    model, x = trained(strategy.scope())
    held = sum(array.nbytes for array in jax.live_arrays() if array.size >= 64 * 64)
    assert held == 3 * 2 * 64 * 64 * 4, held
    stock, _ = trained(instep.OneDeviceStrategy("CPU:0").scope())
    for ours, theirs in zip(*([own.predict(x, verbose=0), *own.get_weights()] for own in (model, stock))):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
"""


def compiled_mlp(*widths):
    model = mlp(*widths)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-4), "mse")
    return [model]


def holders(variable):
    """The ids of the devices that hold it between two steps."""
    return sorted(device.id for device in keras_state.held(variable).block.sharding.device_set)


@pytest.mark.every_count(cases="options[12]")
@pytest.mark.parametrize("options", [{"shard": "parameters", "remat": True}, {"tensor": 2}, {"context": 2}])
def test_tied_embeddings_dropout_clipping_and_a_short_last_batch(options):
    model, stock = twins(mirrored(4, pipeline=2, **options), lambda: [transformer()])
    x, y, counted = tokens(9)
    assert_same(*(fitted(own, x, y, counted, batch_size=8) for own in (model, stock)))


@pytest.mark.every_count
def test_skip_connections_pass_over_stages():
    model, stock = twins(mirrored(4, pipeline=4), lambda: [models.unet()])
    x, y, _ = models.pictures(7)
    assert_same(*(fitted(own, x, y, None, batch_size=5) for own in (model, stock)))
    assert_same(*([own.evaluate(x, y, verbose=0), own.predict(x, verbose=0)] for own in (model, stock)))


@pytest.mark.parametrize(("points", "stages"), [(None, [0, 0, 1, 1]), (["d4"], [0, 0, 0, 1]), ("d2", [0, 1, 1, 1])])
def test_a_stage_holds_only_its_own_weights_and_their_state(points, stages):
    model, stock = twins(mirrored(2, pipeline=2, split_points=points), lambda: compiled_mlp(*[8] * 5))
    for own in (model, stock):
        own.train_on_batch(normal(8, 8), normal(8, 8))
    assert [holders(kernel) for kernel in model.weights[::2]] == [[stage] for stage in stages]
    assert [holders(momentum) for momentum in model.optimizer.variables[2::4]] == [[stage] for stage in stages]
    assert_same(model.get_weights(), stock.get_weights())


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_tied_embedding_lies_with_the_logits_and_travels_once_each_way(monkeypatch, policy):
    def make():
        words, start = keras.layers.ReversibleEmbedding(128, 64, dtype=policy), keras.Input((8,), dtype="int32")
        x = words(start)
        for _ in range(4):
            x = keras.layers.Dense(64, "tanh", dtype=policy)(x)
        model = keras.Model(start, words(keras.layers.LayerNormalization(dtype=policy)(x), reverse=True))
        model.compile(
            keras.optimizers.Adam(epsilon=1e-3, global_clipnorm=1.0),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )
        return [model]

    def start(message, values):
        sent.extend(own.shape for own in values if own.size == 128 * 64)
        return stock_start(message, values)

    sent, stock_start = [], messages.Message.start
    monkeypatch.setattr(messages.Message, "start", start)
    model, stock = twins(mirrored(2, pipeline=2), make)
    ids = np.arange(64).reshape(8, 8)
    assert_same(
        *(own.train_on_batch(ids, ids + 1) for own in (model, stock)), rtol=2e-4 if policy == "float32" else 1e-2
    )
    assert [holders(own) for own in model.weights if len(own.shape) == 2] == [[1], [0], [0], [0], [1]]
    assert len(sent) == 2
    assert_same(model.get_weights(), stock.get_weights(), atol=2e-5 if policy == "float32" else 1e-3)


def test_large_gradients_are_added_up_within_their_products(monkeypatch):
    def make():
        x = start = keras.Input((64, 256))
        x = keras.layers.EinsumDense("btd,dhk->bthk", (64, 4, 64))(keras.layers.Dense(256, "tanh")(x))
        (model := keras.Model(start, keras.layers.EinsumDense("bthk,dhk->btd", (64, 256))(x))).compile(
            keras.optimizers.SGD(1.0), "mse"
        )
        return [model]

    added, stock_add = [], totals.add_product
    monkeypatch.setattr(totals, "add_product", lambda *own, **how: added.append(own[0].shape) or stock_add(*own, **how))
    model, stock = twins(mirrored(2, pipeline=2, micro_batch=2), make)
    assert_same(*(fitted(own, normal(4, 64, 256), normal(4, 64, 256), None) for own in (model, stock)), atol=1e-6)
    assert sorted(added) == [(256, 4, 64), (256, 4, 64), (256, 256)]


def test_the_activations_do_not_grow_with_the_micro_batches(monkeypatch):
    def note(program, arrays, token):
        results = stock(program, arrays, token)
        alive.append(sum(array.shape == (2, 33) for array in jax.live_arrays()))
        return results

    stock, most = executable.Program.__call__, []
    monkeypatch.setattr(executable.Program, "__call__", note)
    with mirrored(2, pipeline=2, micro_batch=2).scope():
        (model,) = compiled_mlp(4, 33, 33, 33, 33, 4)
    for rows in (8, 40):
        alive = []
        model.train_on_batch(normal(rows, 4), normal(rows, 4))
        most.append(max(alive))
    assert 0 < most[0] == most[1]


def test_a_compiled_function_runs_in_stages_and_one_with_run_says_that_it_does_not():
    strategy, mse = mirrored(4, pipeline=2), keras.losses.MeanSquaredError()
    model, stock = twins(strategy, lambda: compiled_mlp(5, 8, 8, 3))
    x, y = normal(7, 5), normal(7, 3)

    @instep.function
    def step(x, y):
        loss, grads = instep.value_and_grad(lambda: mse(y, model(x)), model.trainable_variables)()
        model.optimizer.apply(grads, model.trainable_variables)
        return loss

    losses = [step(*batch) for batch in strategy.distribute_dataset([(x, y)] * 2)]
    assert holders(model.weights[0]) == [0, 1]
    with pytest.warns(UserWarning, match="calls strategy.run, so it runs on all devices at once"):
        losses += loop(strategy, instep.function, model, model.optimizer, lambda x, y: mse(y, model(x)), [(x, y)])
    assert_same([losses, model.get_weights()], [[stock.train_on_batch(x, y) for _ in range(3)], stock.get_weights()])


def test_rows_that_interact_make_one_micro_batch_and_one_warning():
    def make():
        layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(name="norm"), keras.layers.Dense(4)]
        (model := keras.Sequential([keras.Input((4,)), *layers])).compile("sgd", "mse")
        return [model]

    model, stock = twins(mirrored(2, pipeline=2), make)
    with pytest.warns(UserWarning, match="one micro-batch.*interact in .*norm") as caught:
        assert_same(*(fitted(own, normal(14, 4), normal(14, 4), None, batch_size=8) for own in (model, stock)))
    assert len(caught) == 1
    model, _ = twins(mirrored(2, pipeline=2, micro_batch=2), make)
    with pytest.raises(instep.InputError, match=r"interact in .*norm.*Leave micro_batch out"):
        model.train_on_batch(normal(8, 4), normal(8, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline": 4}, r"pipeline is 4, and the model has 3 layer.*pipeline=3 or less"),
        ({"pipeline": 2, "split_points": ["nowhere"]}, r"'nowhere', and the step runs no such layer.*d2, d3"),
        ({"pipeline": 2, "split_points": ["d1"]}, "leaves a stage without weights"),
        ({"pipeline": 2, "split_points": ["d2", "d3"]}, "names 2 layer.*Use pipeline=3"),
        ({"pipeline": 3}, r"4 device\(s\) are 1 x 3 \+ 1"),
    ],
)
def test_stages_that_cannot_be_are_refused(options, message):
    with pytest.raises(instep.InputError, match=message), mirrored(4, **options).scope():
        compiled_mlp(4, 4, 4, 4)[0].train_on_batch(normal(4, 4), normal(4, 4))


def test_a_further_model_takes_the_stages_that_it_can():
    strategy = mirrored(2, pipeline=2, split_points=["d2"])
    for widths in ((4, 4, 4), (4, 4)):
        model, stock = twins(strategy, lambda widths=widths: compiled_mlp(*widths))
        assert_same(*(fitted(own, normal(8, 4), normal(8, 4), None) for own in (model, stock)))


def test_a_checkpoint_goes_from_any_setting_to_any_other():
    x, y = normal(8, 8), normal(8, 8)
    settings = [
        {"pipeline": 2, "shard": "optimizer"},
        {"tensor": 2},
        {"pipeline": 4},
        {"parallel": "auto", "pipeline": 2},
    ]
    _, stock = twins(mirrored(1), lambda: compiled_mlp(*[8] * 5))
    for step, options in enumerate(settings):
        model, _ = twins(mirrored(4, **options), lambda: compiled_mlp(*[8] * 5))
        checkpoint = instep.Checkpoint("saved", model=model)
        assert (checkpoint.restore() or 0) == step
        assert_same(model.train_on_batch(x, y), stock.train_on_batch(x, y))
        checkpoint.save(step + 1)
        checkpoint.wait()
    assert_same(model.get_weights(), stock.get_weights())


def test_two_workers_each_hold_a_stage():
    launch(2, script(ON_WORKERS))


@pytest.mark.every_count
def test_so_do_two_hosts():
    assert [(own.returncode, own.stderr[-2000:] * own.returncode) for own in on_hosts(2, script(ON_WORKERS))] == [
        (0, "")
    ] * 2


@pytest.mark.every_count
def test_a_killed_stage_is_replaced_and_the_job_goes_on_from_memory():
    body = """
        import instep, os
        strategy = instep.create_strategy(pipeline=2)
        import keras, numpy as np

        def die(step, logs):
            if step == 3 and not strategy.is_chief and os.environ["INSTEP_RESTARTS"] == "0":
                os.kill(os.getpid(), 9)

        keras.utils.set_random_seed(0)
        x = np.random.normal(size=(48, 8))
        with strategy.scope():
            model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.1), keras.layers.Dense(8)])
            model.compile("adam", "mse")
        killer = keras.callbacks.LambdaCallback(on_train_batch_end=die)
        model.fit(x, x, batch_size=8, epochs=2, verbose=0, callbacks=[killer])
        print("weights", [own.tolist() for own in model.get_weights()])
    """
    broken = launch(2, "--max-restarts", 1, script(body))
    unbroken = launch(2, script(body.replace("step == 3", "False")))
    assert "memory" in broken.stdout + broken.stderr
    assert sorted(re.findall(".*weights.*", broken.stdout)) == sorted(re.findall(".*weights.*", unbroken.stdout)) != []


def test_the_stages_are_balanced_by_their_work():
    """The first layer has as much as the three after it."""
    with mirrored(2, pipeline=2).scope():
        (model,) = compiled_mlp(3 * 64, 64, 64, 64, 64)
    model.train_on_batch(normal(64, 3 * 64), normal(64, 64))
    sizes = [sum(math.prod(own.shape) for own in model.weights if holders(own) == [stage]) for stage in (0, 1)]
    assert np.allclose(sizes, 3 * 64 * 64, rtol=0.02)
