"""Estimators, against stock Keras."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import instep
from instep.cluster.launch.environment import reserved_address
from instep.data import Dataset
from instep.estimator import EvalSpec, RunConfig, TrainSpec, model_to_estimator, train_and_evaluate

import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored, script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training.parts import Crash, CrashAt, X, Y

CLUSTER = {"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"], "evaluator": ["e:1"]}


class Doubling(keras.layers.Layer):
    def call(self, x):
        return 2 * x


def make_model():
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((3,)), Doubling(), keras.layers.Dense(2, name="scores")], name="model")
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    return model


def once():
    return Dataset.from_tensor_slices((X, Y)).batch(6)


def for_ever():
    return once().repeat()


def stock_scores(*steps):
    """After calls of `fit` that each begin the data anew."""
    model = make_model()
    for count in steps:
        model.fit(for_ever(), steps_per_epoch=count, verbose=0)
    return model, {**model.evaluate(once(), verbose=0, return_dict=True), "global_step": sum(steps)}


def summaries(folder):
    return [event.step for event in EventAccumulator(folder).Reload().Scalars("loss")]


def test_evaluate_train_and_carry_on_in_a_new_estimator():
    config = RunConfig(
        "saved", save_summary_steps=3, train_distribute=mirrored(2, shard="parameters"), eval_distribute=mirrored(3)
    )
    model = make_model()
    estimator = model_to_estimator(model, config=config)
    assert_same(first := estimator.evaluate(once), stock_scores()[1])
    assert estimator.train(for_ever, steps=7).evaluate(once)["loss"] < first["loss"]
    assert_same(model.get_weights(), make_model().get_weights())

    second = (
        model_to_estimator(make_model(), model_dir="saved").train(for_ever, max_steps=10).train(for_ever, max_steps=9)
    )
    stock, scores = stock_scores(7, 3, 4)
    assert_same(second.train(once).evaluate(once), scores)
    assert_same([row["scores"] for row in second.predict(once)], stock.predict(X, verbose=0))
    assert_same(second.get_variable_value("model/scores/kernel"), stock.get_weights()[0])
    assert second.evaluate(once, checkpoint_path="saved/step-7", name="early")["global_step"] == 7
    assert (summaries("saved"), summaries("saved/eval"), summaries("saved/eval_early")) == ([3, 6], [0, 7, 14], [7])


def test_a_call_that_was_cut_short_goes_on_at_its_place_in_the_data_and_is_evaluated_on_the_way():
    def run(*hooks):
        estimator = model_to_estimator(make_model(), config=RunConfig("saved", save_checkpoints_steps=3))
        return train_and_evaluate(
            estimator, TrainSpec(for_ever, 10, hooks), EvalSpec(once, start_delay_secs=0, throttle_secs=0)
        )

    with pytest.raises(Crash):
        run(CrashAt(7))
    assert_same(run(), (stock_scores(10)[1], []))
    assert summaries("saved/eval") == [3, 6, 9, 10]


def test_what_a_config_would_lose_is_kept():
    def make():
        def scaled(factor):
            return lambda truth, found: factor * keras.ops.square(truth - found)

        keras.utils.set_random_seed(2)
        model = keras.Sequential([keras.layers.Normalization(), keras.layers.Dense(4), keras.layers.Dense(2)])
        model.layers[0].adapt(X * 3 + 1)
        model.build((None, 3))
        model.layers[1].kernel.trainable = False
        model.compile(keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5), scaled(7))
        return model

    stock = make()
    stock.fit(once(), verbose=0)
    estimator = model_to_estimator(make(), model_dir="saved")
    with pytest.raises(Crash):
        estimator.train(once, [CrashAt(2)])
    assert_same(estimator.train(lambda: iter(once())).evaluate(once)["loss"], stock.evaluate(once(), verbose=0))


TASK = """
    import json, instep
    from compat.test_estimator import *
    config = RunConfig("saved", save_checkpoints_steps=2, train_distribute=instep.create_strategy())
    specs = TrainSpec(for_ever, 5), EvalSpec(once, start_delay_secs=0, throttle_secs=0)
    print(json.dumps(train_and_evaluate(model_to_estimator(make_model(), config=config), *specs)[0]))
"""


@pytest.mark.every_count
def test_a_chief_and_a_worker_train_while_an_evaluator_follows():
    with ExitStack() as stack:
        cluster = {job: [stack.enter_context(reserved_address())] for job in ("chief", "worker", "evaluator")}
        tasks, program = [], script(TASK)
        for job in cluster:
            own = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}})}
            own["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
            tasks.append(
                stack.enter_context(
                    subprocess.Popen([sys.executable, program], env=os.environ | own, stdout=subprocess.PIPE)
                )
            )
            stack.callback(tasks[-1].kill)
        results = [json.loads(task.communicate(timeout=300)[0]) for task in tasks]
    assert_same(results, [None, None, stock_scores(5)[1]])


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({"type": "chief", "index": 0}, ("chief", 0, True, 0, 3, 1, "grpc://a:1")),
        ({"type": "worker", "index": 1}, ("worker", 1, False, 2, 3, 1, "grpc://c:1")),
        ({"type": "ps", "index": 0}, ("ps", 0, False, 3, 3, 1, "grpc://d:1")),
        ({"type": "evaluator", "index": 0}, ("evaluator", 0, False, None, 3, 1, "")),
        ({}, ("worker", 0, True, 0, 1, 0, "")),
    ],
)
def test_a_run_config_knows_its_task(monkeypatch, task, expected):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": CLUSTER, "task": task}))
    names = "task_type task_id is_chief global_id_in_cluster num_worker_replicas num_ps_replicas master"
    assert tuple(getattr(RunConfig(), name) for name in names.split()) == expected
    if not task:
        assert (
            model_to_estimator(make_model(), model_dir="saved")
            .train(lambda: (X, Y), steps=2)
            .latest_checkpoint()
            .endswith("step-2")
        )


def test_an_evaluator_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": CLUSTER, "task": {"type": "evaluator", "index": 0}}))
    with pytest.raises(instep.ClusterError, match="no new checkpoint"):
        train_and_evaluate(
            model_to_estimator(make_model(), model_dir="saved"), TrainSpec(once), EvalSpec(once, timeout_secs=0.1)
        )


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: RunConfig(save_checkpoints_steps=1, save_checkpoints_secs=1), "Give one"),
        (lambda: RunConfig(train_distribute="mirrored"), "train_distribute is 'mirrored'"),
        (lambda: model_to_estimator(keras.Sequential(), model_dir="saved"), "is compiled"),
        (lambda: model_to_estimator(make_model(), model_dir="a", config=RunConfig("b")), "Give one of them"),
        (lambda: model_to_estimator(make_model(), model_dir="saved").train(once()), "Give a function"),
        (lambda: model_to_estimator(make_model(), model_dir="saved").train(once, 5), "steps by name"),
        (
            lambda: next(model_to_estimator(make_model(), model_dir="saved").predict(lambda: np.ones((1, 3)), "x")),
            "no output 'x'",
        ),
    ],
)
def test_bad_arguments(act, message):
    with pytest.raises(instep.InputError, match=message):
        act()
