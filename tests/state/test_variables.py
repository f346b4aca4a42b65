"""Distributed variables: assignment, reading, creation, names and averages."""

import copy
import pickle

import instep
from instep.testing import strategies as named

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from engine.parts import LOCAL, PAIRS, WORKERS, assert_each, listed, on, replica_id, run, spread
from helpers import mirrored

METHODS = ("assign", "assign_add", "assign_sub")
OWN, CONSTANT = [(1, 4), (11, 14), (9, 6)], [4, 14, 6]
# From 10, the result of each method: in a replica with {1,4}, in a replica with 4, and outside with 4.
TABLE = {
    ("on_write", "none"): ([ValueError] * 3, [ValueError] * 3, CONSTANT),
    ("on_write", "sum"): ([5, 15, 5], [ValueError] * 3, CONSTANT),
    ("on_write", "mean"): ([2.5, 12.5, 7.5], CONSTANT, CONSTANT),
    ("on_write", "only_first_replica"): ([1, 11, 9], CONSTANT, CONSTANT),
    ("on_read", "none"): (OWN, CONSTANT, [4, ValueError, ValueError]),
    ("on_read", "sum"): (OWN, CONSTANT, [2, ValueError, ValueError]),
    ("on_read", "mean"): (OWN, CONSTANT, CONSTANT),
    ("on_read", "only_first_replica"): (OWN, CONSTANT, CONSTANT),
}
READS = {"sum": sum, "mean": np.mean, "only_first_replica": lambda parts: parts[0]}


def make(strategy, value, *settings, **options):
    with strategy.scope():
        return instep.Variable(
            value, **dict(zip(("synchronization", "aggregation"), settings, strict=False)), **options
        )


@pytest.mark.parametrize("kind", TABLE, ids="-".join)
@PAIRS
def test_every_assignment_in_every_context(strategy, mode, kind):
    for dtype in ("float32", "int32")[: 1 if kind[1] == "mean" or strategy.num_workers > 1 else 2]:
        operand = spread(strategy, 1, 4, dtype=dtype)
        places = [
            lambda change, x: strategy.run(change, (x,)),
            lambda change, _: strategy.run(lambda: change(4)),
            lambda change, _: change(4),
        ]
        for place, results in zip(places, TABLE[kind], strict=True):
            variables = [make(strategy, 10, *kind, dtype=dtype) for _ in METHODS]
            changes = [getattr(variable, method) for variable, method in zip(variables, METHODS, strict=True)]
            allowed = [change for change, result in zip(changes, results, strict=True) if result is not ValueError]
            mode(lambda x, place=place, allowed=allowed: [place(change, x) for change in allowed])(operand)
            for variable, change, result in zip(variables, changes, results, strict=True):
                if result is ValueError:
                    with pytest.raises(ValueError, match="aggregation"):
                        mode(place)(change, operand)
                parts = result if isinstance(result, tuple) else [10 if result is ValueError else result] * 2
                assert_each(strategy, variable, *parts)
                if kind == ("on_read", "none"):
                    with pytest.raises(ValueError, match="cannot be read"):
                        mode(lambda v: v.value)(variable)
                else:
                    assert variable.numpy() == (READS[kind[1]](parts) if kind[0] == "on_read" else parts[0])


@LOCAL
def test_a_sum_takes_arrays_that_each_replica_made(strategy, mode):
    variable, shared = make(strategy, 10.0, "on_write", "sum"), jnp.float32(4)
    run(strategy, mode, lambda: variable.assign_add(jnp.full((), 4.0)))
    assert variable == 18
    for mistake in (lambda: variable.assign(shared), lambda: variable.assign(variable)):
        with pytest.raises(ValueError, match="not per-replica"):
            run(strategy, mode, mistake)
    with pytest.raises(ValueError, match="not per-replica"):
        run(strategy, mode, variable.assign, shared)


@PAIRS
def test_without_aggregation_only_a_value_that_is_the_same_everywhere(strategy, mode):
    variable = make(strategy, 10.0)
    run(
        strategy,
        mode,
        lambda x: variable.assign_sub(instep.get_replica_context().all_reduce("sum", x.sum())),
        spread(strategy, [1], [2, 2]),
    )
    assert_each(strategy, variable, 5, 5)
    with pytest.raises(ValueError, match="copies would differ"):
        run(strategy, mode, lambda x: variable.assign(jnp.float32(len(x))), spread(strategy, [1], [2, 2]))
    with pytest.raises(ValueError, match="PerReplica"):
        mode(variable.assign)(spread(strategy, 1, 2))
    assert_each(strategy, variable, 5, 5)


@PAIRS
def test_a_replica_reads_what_it_has_just_assigned(strategy, mode):
    mean, total = make(strategy, 5.0, "on_write", "mean"), make(strategy, 1.0, "on_read", "sum")

    def replica():
        mean.assign_sub(replica_id())
        total.assign_add(2 + replica_id())
        return mean.value, total.value

    assert_each(strategy, run(strategy, mode, replica), (4.5, 3), (4.5, 4))
    assert_each(strategy, run(strategy, mode, lambda: total.value), 3, 4)
    if strategy.is_chief:  # A read waits for no other worker.
        assert (mean.numpy(), total.numpy()) == (4.5, 7)


def test_sync_on_read_values_read_back_what_was_assigned():
    for replicas, value in ((2, 6.0), (2, 5), (3, 7.0), (3, -5)):
        variable = make(mirrored(replicas), type(value)(1), "on_read", "sum")
        assert variable == replicas
        variable.assign(value)
        assert variable == value
    assert listed(make(mirrored(2), 1.0, "on_read", "mean").assign(6.0)) == 6


def test_a_save_holds_one_plain_value_and_restores_on_other_replicas():
    class Counting(keras.Model):
        def __init__(self):
            super().__init__()
            self.total = instep.Variable(0.0, synchronization="on_read", aggregation="sum")
            self.mean = instep.Variable(0.0, synchronization="on_read", aggregation="mean")
            self.built = True

    two, three = mirrored(2), mirrored(3)
    with two.scope():
        model = Counting()
    two.run(lambda: (model.total.assign(3.0 + replica_id()), model.mean.assign(6.0 * replica_id())))
    assert [part.value.devices() for part in model.total.values] == [{device} for device in jax.devices()[:2]]
    model.save_weights("model.weights.h5")
    with three.scope():
        restored = Counting()
    restored.load_weights("model.weights.h5")
    np.testing.assert_allclose(listed(restored.total.values + restored.mean.values), [7 / 3] * 3 + [3] * 3, rtol=1e-6)
    for clone in (copy.deepcopy(model.total), pickle.loads(pickle.dumps(model.total))):
        assert (type(clone), clone.numpy()) == (instep.Variable, 7)


@PAIRS
def test_scatter_updates(strategy, mode):
    def scatter(variable, method):
        slices = lambda: instep.IndexedSlices([2.0 + replica_id()], [replica_id()])  # noqa: E731
        run(strategy, mode, lambda: getattr(variable, method)(slices()))
        return listed(variable)

    assert scatter(make(strategy, [1.0, 1.0], "on_write", "sum"), "scatter_add") == [3, 4]
    assert scatter(make(strategy, [1.0, 1.0], "on_write", "mean"), "scatter_sub") == [0, -0.5]
    for method, first in {
        "scatter_update": 2,
        "scatter_max": 4,
        "scatter_min": 2,
        "scatter_mul": 8,
        "scatter_div": 2,
    }.items():
        assert scatter(make(strategy, [4.0, 1.0], "on_write", "only_first_replica"), method) == [first, 1]
    for kind, method in ((("on_write", "sum"), "scatter_max"), (("on_read", "sum"), "scatter_add")):
        with pytest.raises(NotImplementedError):
            scatter(make(strategy, [1.0, 1.0], *kind), method)
    with pytest.raises(ValueError, match="has 2 rows"):
        make(strategy, [1.0, 1.0]).scatter_add(instep.IndexedSlices([1.0], [2]))


def test_kinds_defaults_and_names():
    strategy = mirrored(2)
    with strategy.scope(), keras.name_scope("outer"):
        unnamed = instep.Variable(1)
    foo, on_read = make(strategy, 1.0, name="foo"), make(strategy, 1.0, instep.VariableSynchronization.ON_READ)
    assert (type(foo), foo.synchronization, foo.aggregation, foo.trainable) == (
        instep.MirroredVariable,
        "on_write",
        "none",
        True,
    )
    assert isinstance(foo, keras.Variable) and isinstance(on_read, instep.SyncOnReadVariable) and not on_read.trainable
    assert [part.name for part in strategy.local_results(foo)] == ["foo", "foo/replica_1"]
    assert (unnamed.name, unnamed.dtype) == ("outer/Variable", "int32")
    assert (
        type(make(instep.OneDeviceStrategy("CPU:1"), 1.0)) is type(make(instep.get_strategy(), 1.0)) is instep.Variable
    )
    for settings, text in ((["none"], "drift"), (["on_write", "mean"], "cannot hold a mean"), (["always"], "on_read")):
        with pytest.raises(ValueError, match=text):
            make(strategy, 1, *settings)
    with pytest.raises(ValueError, match="copies differ"):
        foo.values[1].assign(2.0)


@LOCAL
def test_a_variable_from_outside_the_scope_follows_the_same_rules(strategy, mode):
    plain, counter = instep.Variable(0), instep.Variable(0, aggregation="sum")
    with pytest.raises(ValueError, match="no aggregation"):
        run(strategy, mode, lambda: plain.assign_add(1))
    run(strategy, mode, lambda: counter.assign_add(jnp.ones((), "int32")))
    assert counter == 2


@on(named.mirrored_2, named.multi_worker_2x2, named.central_storage)
def test_a_variable_made_in_run_is_shared_and_starts_from_replica_0(strategy, mode):
    def replica():
        return instep.Variable(5.0 + replica_id(), name="foo"), instep.Variable(
            jnp.ones(2), synchronization="on_read", aggregation="sum"
        )

    foo, total = run(strategy, mode, replica)
    assert strategy.extended.variable_created_in_scope(foo)
    assert listed([foo, total]) == [5, [strategy.num_replicas_in_sync] * 2]


@LOCAL
def test_replicas_must_make_the_same_variables(strategy, mode):
    with pytest.raises(RuntimeError, match="v1, and the first replica did not"):
        run(strategy, mode, lambda: instep.Variable(1.0, name=f"v{int(replica_id())}"))


@WORKERS
def test_the_chiefs_values_win(strategy, mode):
    task = strategy.cluster_resolver.task_id
    variable = make(strategy, 3.0 + task)
    assert variable == 3
    variable.assign(7.0 + task)
    optimizer = keras.optimizers.SGD(1.0)
    run(
        strategy,
        mode,
        lambda: optimizer.apply(instep.value_and_grad(lambda: variable * 0.5, [variable])()[1], [variable]),
    )
    assert variable == 6
    with pytest.raises(ValueError, match="differ"):
        run(strategy, mode, variable.assign, jnp.float32(task))


@LOCAL
def test_layers_built_in_run_are_made_once(strategy, mode):
    def replica(x):
        layers = [keras.layers.Dense(1), keras.layers.Dense(1)]
        x = layers[1](layers[0](x))
        instep.get_replica_context().merge_call(lambda _: None)
        layers.append(keras.layers.Dense(1))
        layers[2](x)
        return [layer.kernel for layer in layers]

    keras.backend.clear_session(free_memory=False)
    with keras.name_scope("main"):
        kernels = run(strategy, mode, replica, spread(strategy, [[1]], [[2], [3]]))
    assert [kernel.path for kernel in kernels] == [f"main/{name}/kernel" for name in ("dense", "dense_1", "dense_2")]
    assert all(isinstance(kernel, instep.MirroredVariable) for kernel in kernels)


@LOCAL
def test_variable_scopes_name_variables_and_name_scopes_do_not(strategy, mode):
    def replica():
        first = instep.get_variable("a", [1])
        with instep.variable_scope("common"), keras.name_scope("ignored"):
            second = instep.get_variable("b", [1])
            merged = instep.get_replica_context().merge_call(lambda _: instep.get_variable("m", [1]))
            return first, second, merged, instep.get_variable("c", initializer=2.0)

    with instep.variable_scope("main"):
        variables = run(strategy, mode, replica)
    assert [v.name for v in variables] == ["main/a", "main/common/b", "main/common/m", "main/common/c"]
    with strategy.scope(), instep.variable_scope("main/common", reuse=True):
        assert instep.get_variable("c") is variables[3]
        with pytest.raises(ValueError, match="does not exist"):
            instep.get_variable("d")
    with instep.variable_scope("other", reuse=instep.AUTO_REUSE):
        assert instep.get_variable("d", [2]) is instep.get_variable("d", [2])


def test_each_replica_sees_the_outer_creator_and_its_own():
    def replica():
        with instep.variable_creator_scope(lambda make, **settings: f"{make(**settings)}:{replica_id()}"):
            instep.get_replica_context().merge_call(lambda _: None)
            return instep.Variable(1.0)

    with instep.variable_creator_scope(lambda make, **settings: "outer"):
        assert mirrored(2).run(replica).values == ("outer:0", "outer:1")


def test_creators_change_kerass_weights_too():
    def frozen_sevens(make, initial_value, **settings):
        return make(initial_value=initial_value() * 0 + 7, **{**settings, "trainable": False})

    with instep.variable_creator_scope(frozen_sevens):
        layer = keras.layers.Dense(1)
        layer.build((None, 2))
    assert (listed(layer.get_weights()), layer.trainable_weights) == ([[[7], [7]], [7]], [])


@pytest.mark.parametrize("inside", [True, False])
@PAIRS
def test_moving_average(strategy, mode, inside):
    w, average = make(strategy, 1.0, name="w"), instep.ExponentialMovingAverage(0.8)
    apply = mode(lambda: strategy.run(average.apply, ([w],)) if inside else average.apply([w]))
    apply()
    w.assign(0.5)
    apply()
    assert average.average(w).numpy() == pytest.approx(0.9)
    assert (average.average(w).name, type(average.average(w))) == (
        "w/ExponentialMovingAverage",
        instep.MirroredVariable,
    )


def test_a_moving_average_starts_faster_with_a_step_count():
    w, average = instep.Variable(1.0), instep.ExponentialMovingAverage(0.999, num_updates=instep.Variable(0))
    average.apply([w])
    w.assign(0.0)
    average.apply([w])
    assert average.average(w).numpy() == pytest.approx(0.1)
