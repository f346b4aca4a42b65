"""The planner on the pipeline, context and expert axes, and `parallel="auto"`."""

import math

import instep

import keras
import pytest
from engine import models
from engine.parts import loop, twins
from engine.transformer import fitted
from helpers import assert_same, launch, mirrored, script
from scenarios.parts import normal
from state.parts import mlp


def deep():
    return mlp(*[4096] * 9)


def small():
    (model := mlp(6, 8, 8, 2)).compile(keras.optimizers.Adam(0.01, epsilon=1e-4), "mse")
    return [model]


def test_a_slow_network_gets_the_pipeline_and_the_drawing_shows_it():
    fast, slow = (instep.plan(deep, 2**13, 16, accelerator="a100", link=link) for link in ("3200gbit", "1gbit"))
    assert "pipeline" not in fast.recommended.settings
    best = slow.recommended
    assert best.settings["pipeline"] == 2
    assert best.idle_seconds < best.step_seconds / (best.micro_batches + 1) * 1.01
    assert best.traffic["pipeline"] == 2**13 // best.mesh["batch"] * 4096 * 4
    lines = [line.split() for line in str(slow).splitlines()]
    assert [line[-1] for line in lines if line[:1] in (["pipeline"], ["replica"]) and line[1].isdigit()] == [
        "network",
        "host",
    ]
    assert [line[2][:4] for line in lines if line[:1] == ["stage"]] == ["[0]", "[8]", "012.", ".0aa"]


def test_a_stage_holds_its_share_of_the_state():
    plan = instep.plan(deep, 64, 4, accelerator="a100", pipeline=4, remat=False, micro_batch=4)
    (option,) = plan.options
    assert (option.weight_bytes, option.micro_batches) == (2 * 4097 * 4096 * 4, 16)
    assert option.optimizer_bytes == pytest.approx(2 * option.weight_bytes, rel=1e-6)


def test_one_long_row_gets_the_context_axis():
    def build():
        x = start = keras.Input((2**16, 64))
        x = keras.layers.MultiHeadAttention(1, 64)(x, x)
        return keras.Model(start, keras.layers.Dense(8)(x))

    plan = instep.plan(build, 1, 4, "4GiB")
    assert plan.recommended.settings["context"] > 1
    assert not any(option.fits for option in plan.options if "context" not in option.settings)


def test_the_expert_axis_divides_the_experts_alone():
    pytest.importorskip("keras_hub", reason="KerasHub is not installed")
    plan = instep.plan(lambda: models.language_model("mixtral"), 8, 4, "1GiB", batch=models.text(1), remat=False)
    whole, cut = (
        next(
            own
            for own in plan.options
            if own.settings.get("expert", 1) == n
            and own.mesh["model"] == 1
            and "shard" not in own.settings
            and "pipeline" not in own.settings
        )
        for n in (1, 4)
    )
    assert whole.weight_bytes - cut.weight_bytes == 2 * 3 * 4 * 24 * 40 * 4 * 3 // 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expert": 2}, "the model has no experts"),
        ({"pipeline": 4}, "has 3 layer"),
        ({"pipeline": 2, "tensor": 4}, "cannot have pipeline=2, tensor=4. pipeline x tensor must divide"),
    ],
)
def test_settings_that_cannot_be_are_refused(settings, message):
    with pytest.raises(instep.InputError, match=message):
        instep.plan(lambda: small()[0], 8, 4, "1GiB", **settings)


def test_auto_moves_the_weights_and_the_batches_that_came_before_its_choice(capsys):
    strategy = mirrored(4, parallel="auto", tensor=2)
    model, stock = twins(strategy, small)
    x, y = normal(21, 6), normal(21, 2)
    assert_same(*(own.evaluate(x, y, verbose=0) for own in (model, stock)))
    assert strategy.num_replicas_in_sync == 4
    assert_same(*(fitted(own, x, y, None, batch_size=7) for own in (model, stock)))
    assert_same(*(own.evaluate(x, y, verbose=0) for own in (model, stock)))
    assert strategy.num_replicas_in_sync == 2
    assert capsys.readouterr().out.count('parallel="auto" chose create_strategy(tensor=2)') == 1


def test_auto_divides_what_does_not_fit(monkeypatch):
    monkeypatch.setattr("instep.tools.planning.automatic.memory_for_a_step", lambda devices: 2**20)
    strategy, mse = mirrored(4, parallel="auto"), keras.losses.MeanSquaredError()
    model, optimizer, stock, other = twins(strategy, lambda: (mlp(*[128] * 7), keras.optimizers.Adam(epsilon=1e-4)))

    @instep.function
    def step(x, y):
        loss, grads = instep.value_and_grad(lambda: mse(y, model(x)), model.trainable_variables)()
        optimizer.apply(grads, model.trainable_variables)
        return loss

    batches = [(normal(6, 128), normal(6, 128))] * 2
    losses = [step(*batch) for batch in list(strategy.distribute_dataset(batches))]
    stock.compile(other, mse)
    assert_same([losses, model.get_weights()], [[stock.train_on_batch(*own) for own in batches], stock.get_weights()])
    state = [own.value for own in (*model.weights, *optimizer.variables)]
    assert sum(math.prod(own.sharding.shard_shape(own.shape)) * 4 for own in state) < 2**20


def test_a_program_that_calls_run_keeps_its_replicas():
    strategy = mirrored(4, parallel="auto")
    model, stock = twins(strategy, small)
    x, y, mse = normal(8, 6), normal(8, 2), keras.losses.MeanSquaredError()
    losses = loop(strategy, instep.function, model, model.optimizer, lambda x, y: mse(y, model(x)), [(x, y)] * 2)
    assert_same(losses, [stock.train_on_batch(x, y) for _ in range(2)])
    assert (strategy.num_replicas_in_sync, "auto" in repr(strategy)) == (4, False)
    with pytest.raises(instep.InputError, match="tensor takes effect at the first training step"):
        mirrored(4, parallel="auto", tensor=2).run(lambda: 0)


@pytest.mark.every_count
def test_workers_go_on_with_a_dataset_that_they_had_divided():
    body = """
        import instep
        strategy = instep.create_strategy(parallel="auto", pipeline=2)
        import keras, numpy as np

        x = np.random.default_rng(0).normal(size=(40, 8)).astype("float32")
        found = []
        for own in (strategy, instep.OneDeviceStrategy("CPU:0")):
            keras.utils.set_random_seed(0)
            with own.scope():
                model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(8)])
                model.compile("sgd", "mse")
            model.fit(instep.data.Dataset.from_tensor_slices(x).map(lambda row: (row, -row)).batch(6), epochs=2)
            found.append(model.get_weights())
        for pair in zip(*found):
            np.testing.assert_allclose(*pair, atol=1e-6)
    """
    assert launch(2, script(body)).stdout.count("chose create_strategy(pipeline=2)") == 1


def test_another_word_is_refused():
    with pytest.raises(instep.InputError, match=r"parallel is 'best'\. Use \"auto\""):
        instep.create_strategy(parallel="best")
