"""`instep.function`: traces, steps, memory, side effects and the programs that it makes."""

import copy
import gc
import re
import sys
import threading

import instep
from engine.parts import LOCAL, listed, replica_id, run, spread
from instep import testing
from instep.base.adapters import jax_runtime
from instep.base.errors import ClusterError
from instep.data import Dataset
from instep.testing import strategies as named

import helpers
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from scenarios.parts import table


def trainer(strategy, *extra):
    """A model, a step that trains it, and the list of that step's traces."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(5), *extra, keras.layers.Dense(2)])
        optimizer, metric = keras.optimizers.SGD(0.1, momentum=0.9), keras.metrics.Mean()
    traces = []

    def replica_step(x, y):
        traces.append("replica")
        loss, grads = instep.value_and_grad(
            lambda: keras.losses.Huber()(y, model(x, training=True)), model.trainable_variables
        )()
        optimizer.apply(grads, model.trainable_variables)
        metric.update_state(loss)
        return loss

    def step(batch):
        traces.append("step")
        return strategy.reduce("sum", strategy.run(replica_step, batch), None)

    return model, step, traces


def batches(strategy, rows, size):
    return strategy.distribute_dataset(Dataset.from_tensor_slices(table(rows)).batch(size))


def test_each_batch_shape_is_traced_and_compiled_once(caplog):
    strategy = mirrored(4)
    _, step, traces = trainer(strategy)
    compiled = instep.function(step)
    with jax.log_compiles():
        for _ in range(3):
            for batch in batches(strategy, 22, 8):
                compiled(batch)
    # The batch of 8 takes one pass for all replicas. That of 6 has pieces of 2 rows and of 1.
    assert traces == ["step", "replica", "step", "replica", "replica"]
    assert compiled.trace_count == caplog.text.count("Compiling jit(step)") == 2


@pytest.mark.parametrize("rows", [8, 7, 2])
def test_gradients_loss_metrics_and_statistics_share_one_collective(rows):
    strategy = mirrored(4, batch_statistics="replica")
    _, step, _ = trainer(strategy, keras.layers.BatchNormalization())
    program = instep.function(step).export("cpu", next(iter(batches(strategy, rows, rows)))).mlir_module()
    assert re.findall(r"stablehlo\.(all_\w+|collective_\w+)", program) == ["all_reduce"]


@testing.generate(
    testing.combine(strategy=[named.default, named.mirrored_2, named.central_storage, named.multi_worker_2x1])
)
@pytest.mark.every_count(cases="multi_worker")
def test_several_steps_in_a_call_equal_single_calls(strategy):
    (single, step, _), (model, same_step, traces) = trainer(strategy), trainer(strategy)
    losses = [step(batch) for batch in batches(strategy, 29, 4)]
    iterator, three = iter(batches(strategy, 29, 4)), instep.function(same_step, steps=3)
    assert_same([three(iterator) for _ in range(3)], [losses[2], losses[5], losses[7]])
    assert_same(model.get_weights(), single.get_weights())
    assert traces.count("step") == 2
    with pytest.raises(StopIteration):
        three(iterator)


def test_steps_repeat_a_function_without_an_iterator():
    count = instep.Variable(0)
    assert instep.function(steps=4)(lambda by: count.assign_add(by))(jnp.int32(2)) == count.numpy() == 8


@pytest.mark.parametrize("strategy", [instep.get_strategy(), mirrored(2)], ids=["default", "mirrored"])
def test_arrays_that_were_read_or_assigned_stay_valid(strategy):
    given = jnp.ones(3)
    with strategy.scope():
        variable = instep.Variable(jnp.zeros(3))
    double = instep.function(lambda: (strategy.run(lambda: None), variable.assign(variable * 2))[1])
    variable.assign(given)
    kept = [given, double(), variable.value, double(), double(), variable.value, double()]
    assert [float(array[0]) for array in kept] == [1, 2, 2, 4, 8, 8, 16]


def test_a_step_reuses_the_memory_of_variables_that_nobody_has_read():
    strategy = mirrored(2)
    model, step, _ = trainer(strategy)
    compiled, batch = instep.function(step), next(iter(batches(strategy, 4, 4)))
    compiled(batch)
    before = vars(model.weights[0])["_value"].array
    compiled(batch)
    assert before.is_deleted()


def test_custom_steps_and_fit_share_a_model():
    results = []
    for strategy, mode in ((mirrored(2), instep.function), (instep.get_strategy(), testing.eager)):
        model, step, _ = trainer(strategy)
        with strategy.scope():
            model.compile("sgd", "mse")
        step, batch = mode(step), next(iter(batches(strategy, 4, 4)))
        results.append([(step(batch), model.train_on_batch(*table(4)), model(table(4)[0])) for _ in range(2)])
    assert_same(*results)


@LOCAL
def test_memory_and_threads_stay_flat(strategy, mode):
    with strategy.scope():
        w = instep.Variable(0.0, aggregation="mean")
    step, counts = mode(lambda x: strategy.run(w.assign_add, (x,))), []
    for _ in range(2):
        for _ in range(100):
            step(spread(strategy, 1, 3))
        gc.collect()
        counts.append((len(jax.live_arrays()), threading.active_count()))
    assert (counts[0], w.numpy()) == (counts[1], 400)


def test_python_values_select_a_trace_and_methods_have_their_own():
    class Scaler:
        def __init__(self, factor):
            self.factor = instep.Variable(factor)

        @instep.function
        def scale(self, x, negate=False):
            return -x * self.factor if negate else x * self.factor

    two, three = Scaler(2.0), Scaler(3.0)
    assert listed([two.scale(np.ones(())), three.scale(np.ones(())), two.scale(np.ones(()), negate=True)]) == [2, 3, -2]
    two.factor.assign(5.0)
    assert (two.scale(np.ones(())), two.scale.trace_count) == (5, 2)
    with pytest.warns(UserWarning, match="compiled 16 times"):
        for x in range(14):
            two.scale(x)


def test_a_compiled_function_can_be_given_to_run():
    assert listed(
        mirrored(2).run(instep.function(lambda: instep.get_replica_context().all_reduce("sum", 1.0))).values
    ) == (2, 2)


@LOCAL
def test_a_keras_cond_may_assign(strategy, mode):
    with strategy.scope():
        count = keras.metrics.Sum()
    run(strategy, mode, lambda: keras.ops.cond(replica_id() == 1, lambda: count.update_state(5.0), lambda: None))
    assert count.result() == 5


@LOCAL
def test_an_assignment_that_jax_would_drop_is_refused(strategy, mode):
    with strategy.scope():
        count = keras.metrics.Sum()
    with pytest.raises(RuntimeError, match="would drop the assignment"):
        run(strategy, mode, lambda: jax.lax.fori_loop(0, 2, lambda *_: count.update_state(1.0), None))


def test_side_effects_that_later_calls_would_drop_are_refused():
    strategy, losses, holder = mirrored(2), [], type("Holder", (), {})()
    dataset = batches(strategy, 4, 2)
    iterator, plain = iter(dataset), Dataset.range(3)
    mistakes = [
        (r"losses\[-1\]", lambda: strategy.run(lambda: losses.append(replica_id() + 1))),
        (r"holder\.last", lambda: setattr(holder, "last", jnp.ones(1) * 2)),
        ("steps=n", lambda: next(iterator)),
        ("steps=n", lambda: list(dataset)),
        ("steps=n", lambda: list(plain)),
        ("outside them", lambda: trainer(strategy)[0].predict(table(2)[0])),
    ]
    for text, mistake in mistakes:
        function = instep.function(mistake)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=text):
                function()
    with pytest.raises(RuntimeError, match="steps=n"):
        instep.function(next)(iterator)
    with pytest.raises(TypeError) as caught:
        instep.function(float)(jnp.ones(()))
    assert "have no values yet" in caught.value.__notes__[-1]


def test_variables_that_each_trace_would_make_anew_are_refused():
    step = instep.function(lambda x: keras.layers.Dense(1)(x))
    step(np.ones((2, 1)))
    with pytest.raises(RuntimeError, match="once, outside"):
        step(np.ones((3, 1)))


def test_debug_print_shows_each_replicas_own_rows_and_a_shared_value_once(capfd):
    strategy = mirrored(2)

    def step(x):
        strategy.run(lambda x: jax.debug.print("rows {}", x), (x,))
        jax.debug.print("total {}", strategy.reduce("sum", x, 0))

    instep.function(step)(spread(strategy, [1, 2], [4], dtype="int32"))
    jax.effects_barrier()
    assert sorted(capfd.readouterr().out.splitlines()) == ["rows [1 2]", "rows [4]", "total 7"]


def test_appending_to_a_list_of_a_model_is_refused():
    class Trainer(keras.Model):
        def step(self, x):
            self.seen.append(x + 1)

    trainer = Trainer()
    trainer.seen = []
    with pytest.raises(RuntimeError, match=r"self\.seen"):
        instep.function(trainer.step)(jnp.ones(()))


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_workers_may_compile_constants_of_their_own(strategy):
    worker = strategy.cluster_resolver.task_id

    @instep.function
    def total(scale):
        own = strategy.run(lambda: (replica_id() + np.arange(2.0) * (worker + 1)) * scale)
        return strategy.reduce("sum", own, axis=None), strategy.local_results(own)[0]

    # Only worker 1 traces again for the second call.
    for scales in ([2, 2], [2, 3], [2, 2]):
        pieces = [np.array([0, 1]) * scales[0], np.array([1, 3]) * scales[1]]
        assert_same(total(scales[worker]), [sum(pieces), pieces[worker]])


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_programs_that_could_never_meet_are_refused(strategy):
    worker = strategy.cluster_resolver.task_id
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input((1,)), keras.layers.Activation(["sigmoid", "tanh"][worker]), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse")
    step = instep.function(lambda: strategy.reduce("sum", strategy.run(lambda: replica_id() ** (worker + 2)), None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax_runtime, "needs_equal_programs", lambda _: True)
        for call in (step, lambda: model.fit(np.ones((4, 1)), np.ones(4), verbose=0)):
            with pytest.raises(ClusterError, match=r"(compiled|traced) .* differently"):
                call()


@testing.generate(testing.combine(strategy=[named.multi_worker_2x1]))
def test_a_models_constants_are_the_chiefs(strategy):
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(strategy.cluster_resolver.task_id + 3.0)])
    assert model.predict(np.ones((4, 1)), verbose=0).tolist() == [[3]] * 4


@pytest.mark.every_count
def test_a_loop_that_never_reads_its_results_does_not_outrun_logical_cpus():
    program = """
        import instep, keras, numpy as np
        instep.set_logical_cpus(2)
        strategy = instep.MirroredStrategy()
        with strategy.scope():
            model = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(256) for _ in range(4))])
            optimizer = keras.optimizers.SGD(0.0)

        def replica_step(x):
            weights = model.trainable_variables
            optimizer.apply(instep.value_and_grad(lambda: model(x).sum(), weights)()[1], weights)

        step = instep.function(lambda x: strategy.run(replica_step, (x,)))
        (x,) = strategy.distribute_dataset([np.ones((256, 64), "float32")])
        for _ in range(500):
            step(x)
        print(int(optimizer.iterations))
    """
    assert helpers.run([sys.executable, helpers.script(program)]).stdout == "500\n"


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_a_copy_of_an_object_has_compiled_methods_of_its_own(make_copy):
    class Scaler:
        factor = 2

        @instep.function
        def scale(self, x):
            return x * self.factor

    original, one = Scaler(), np.float32(1)
    assert original.scale(one) == 2
    other = make_copy(original)
    other.factor = 3
    assert (other.scale(one), original.scale(one), original.scale.trace_count) == (3, 2, 1)
