"""reduce, gather, all_reduce, all_gather, their gradients, and `extended`."""

import instep
from engine.parts import LOCAL, PAIRS, assert_each, listed, on, own, replica_id, run, spread
from instep.testing import strategies as named

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mirrored


def context():
    return instep.get_replica_context()


def both(strategy, mode, value, axis):
    return listed(mode(lambda v: [strategy.reduce(op, v, axis) for op in ("SUM", "mean")])(value))


@PAIRS
def test_reduce_over_replicas_and_rows(strategy, mode):
    table = [
        ((1, 4), None, [5, 2.5]),
        (([1, 2], [3, 4]), None, [[4, 6], [2, 3]]),
        (([], []), None, [[], []]),
        (([1, 2], [3, 4]), 0, [10, 2.5]),
        (([1, 2, 3], [4]), -1, [10, 2.5]),
        (([1, 2], []), 0, [3, 1.5]),
        (([[1, 2]], [[3, 4], [5, 6]]), (0, 1), [21, 3.5]),
    ]
    for pieces, axis, expected in table:
        assert both(strategy, mode, spread(strategy, *pieces), axis) == expected
    np.testing.assert_equal(both(strategy, mode, spread(strategy, [], []), 0), [0, np.nan])
    nested = {"a": spread(strategy, [1], [4], dtype="int32")}
    assert both(strategy, mode, nested, None) == [{"a": [5]}, {"a": [2.5]}]
    assert both(strategy, mode, nested, 0) == [{"a": 5}, {"a": 2.5}]


@PAIRS
def test_bad_reductions_raise_and_poison_nothing(strategy, mode):
    mistakes = [
        (lambda v: strategy.reduce("sum", v, None), ([1, 2, 3], [4]), r"\(3,\).*\(1,\)"),
        (lambda v: strategy.reduce("sum", v, 0), (1, 4), "axis=None"),
        (lambda v: strategy.reduce("max", v, None), (1, 4), '"sum" or "mean"'),
        (lambda v: strategy.gather(v, 0), (1, 4), "a dimension"),
        (lambda v: strategy.gather(v, -1), ([1], [4]), "from 0 to 0"),
        (lambda v: strategy.gather(v, 1), ([[1]], [[2], [3]]), r"\(1, 1\).*\(2, 1\)"),
        (lambda v: strategy.run(lambda x: context().all_reduce("sum", x), (v,)), ([1, 2], [4]), r"\(2,\).*\(1,\)"),
    ]
    for mistake, pieces, text in mistakes:
        with pytest.raises(ValueError, match=text):
            mode(mistake)(spread(strategy, *pieces))
    assert both(strategy, mode, spread(strategy, 1, 4), None) == [5, 2.5]


@LOCAL
def test_ordinary_values_and_variables(strategy, mode):
    with strategy.scope():
        variable = instep.Variable(3.0)
        on_read = instep.Variable(2.0, synchronization="on_read", aggregation="mean")
    for value in (jnp.float32(3), variable):
        assert mode(lambda v: strategy.reduce("mean", v, None))(value) == 3
        with pytest.raises(ValueError, match="not one for each replica"):
            mode(lambda v: strategy.reduce("sum", v, None))(value)
    assert both(strategy, mode, jnp.array([1.0, 2.0]), 0) == [6, 1.5]
    assert both(strategy, mode, on_read, None) == [4, 2]
    assert listed(mode(lambda v: strategy.gather(v, 0))(jnp.array([1, 2]))) == [1, 2]


@on(named.mirrored_3, named.multi_worker_2x2)
def test_gathers_join_uneven_and_empty_pieces_in_order(strategy, mode):
    pieces = [[1, 2], [], [3], [4, 5, 6]][: strategy.num_replicas_in_sync]
    whole, value = [number for piece in pieces for number in piece], spread(strategy, *pieces)
    assert listed(mode(lambda v: strategy.gather(v, 0))(value)) == whole
    gathered = run(strategy, mode, lambda x: context().all_gather({"x": x[None]}, 1)["x"] + 0, value)
    assert_each(strategy, gathered, *[[whole]] * 4)


@PAIRS
def test_all_reduce_gives_every_replica_the_result(strategy, mode):
    def replica(x):
        return context().all_reduce("sum", {"x": x, "three": 3.0, "id": replica_id()}), context().all_reduce("mean", x)

    expected = ({"x": 5, "three": 6, "id": 1}, 2.5)
    assert_each(strategy, run(strategy, mode, replica, spread(strategy, 1, 4)), expected, expected)


@PAIRS
def test_collectives_have_gradients(strategy, mode):
    def replica(x, upstream, rows):
        reduced = [jax.grad(lambda v, op=op: context().all_reduce(op, v) * upstream)(x) for op in ("sum", "mean")]
        weights = jnp.array([1.0, 10.0, 100.0]) * upstream
        second = jax.grad(jax.grad(lambda v: context().all_reduce("sum", v**3)))(x)
        return reduced, jax.grad(lambda v: context().all_gather(v, 0) @ weights)(rows), second

    result = run(strategy, mode, replica, spread(strategy, 1, 4), spread(strategy, 1, 2), spread(strategy, [5, 6], [7]))
    assert_each(strategy, result, ([3, 1.5], [3, 30], 12), ([3, 1.5], [300], 48))


@LOCAL
def test_no_gradient_is_lost_in_a_merge_call(strategy, mode):
    with pytest.raises(RuntimeError, match="all_reduce"):
        run(strategy, mode, jax.grad(lambda x: context().merge_call(lambda _, v: v, (x,))), spread(strategy, 1, 2))


@PAIRS
def test_indexed_slices_stay_sparse_alone(strategy, mode):
    pieces = [instep.IndexedSlices([[1.0], [2.0]], [0, 2], (3, 1)), instep.IndexedSlices([[4.0]], [2], (3, 1))]
    rows, indices = spread(strategy, [[1], [2]], [[4]]), spread(strategy, [0, 2], [2], dtype="int32")

    def step(rows, indices):
        slices = strategy.run(lambda r, i: instep.IndexedSlices(r, i, (3, 1)), (rows, indices))
        inside = strategy.run(lambda s: context().all_reduce("sum", s).to_dense(), (slices,))
        return strategy.reduce("mean", slices, None), strategy.gather(slices, 0), inside

    mean, gathered, inside = mode(step)(rows, indices)
    assert listed((mean.values, mean.indices)) == ([[0.5], [1], [2]], [0, 2, 2])
    assert listed(gathered) == [[1], [0], [2], [0], [0], [4]]
    assert_each(strategy, inside, *[[[1], [0], [6]]] * 2)
    if strategy.num_workers == 1 or mode.name == "eager":
        mixed = instep.PerReplica(own(strategy, [pieces[0], np.ones((3, 1), "float32")]))
        assert listed(mode(lambda v: strategy.reduce("sum", v, None))(mixed)) == [[2], [1], [3]]


def test_half_precision_is_added_in_float32():
    strategy = mirrored(4)
    value = spread(strategy, 256, 1, 1, 0, dtype=jnp.bfloat16)
    assert strategy.reduce("sum", value, None) == instep.function(strategy.reduce)("sum", value, None) == 258


def test_strategies_of_different_sizes_coexist():
    for size in (2, 4, 2):
        strategy = mirrored(size)
        assert (
            instep.function(lambda s=strategy: s.reduce("sum", s.run(lambda: replica_id() + 1), None))()
            == size * (size + 1) / 2
        )


@on(named.mirrored_2, named.multi_worker_2x1, named.central_storage)
def test_a_merge_function_updates_variables_through_extended(strategy, mode):
    with strategy.scope():
        first, second = instep.Variable(10.0), instep.Variable([0.0, 0.0])

    def apply(strategy, pairs):
        for variable, total in zip((first, second), strategy.extended.batch_reduce_to("sum", pairs), strict=True):
            strategy.extended.update(variable, lambda v, delta: v.assign_sub(delta), args=(total,))
        return strategy.extended.reduce_to("mean", pairs[0][0], destinations=first)

    def replica(x):
        mean = context().merge_call(apply, args=([(x, first), (jnp.stack([x, 2 * x]), second)],))
        return mean + first

    assert_each(strategy, run(strategy, mode, replica, spread(strategy, 1, 4)), 7.5, 7.5)
    assert listed(second) == [-5, -10]
    with pytest.raises(ValueError, match="copies would differ"):
        mode(lambda x: strategy.extended.update(first, lambda v, x: v.assign(x), (x,)))(spread(strategy, 1, 4))
    assert first == 5


def test_extended_names_devices_and_variables():
    strategy, name = mirrored(2), "/job:localhost/replica:0/task:0/device:CPU:{}"
    extended, outsider = strategy.extended, instep.Variable(0.0)
    assert extended.worker_devices == extended.parameter_devices == (name.format(0), name.format(1))
    assert strategy.run(lambda: context().devices[0]).values == extended.worker_devices
    assert extended.reduce_to("sum", spread(strategy, 1, 4), "CPU:3").devices() == {jax.devices()[3]}
    with strategy.scope():
        variable = instep.Variable(1.0)
        with extended.colocate_vars_with(variable):
            assert [part.device for part in instep.Variable(2.0).values] == list(extended.parameter_devices)
        with pytest.raises(ValueError, match="no variable of"), extended.colocate_vars_with(outsider):
            pass
    assert [extended.variable_created_in_scope(v) for v in (variable, outsider)] == [True, False]
    assert extended.value_container(variable.values[1]) is variable
    assert listed(extended.update(variable, lambda v: v.assign_add(1.0), group=False)) == [2, 2]
    with pytest.raises(RuntimeError, match=r"strategy\.scope"), extended.colocate_vars_with(variable):
        pass


@PAIRS
def test_replicas_that_ask_for_different_reductions_are_out_of_step(strategy, mode):
    with pytest.raises(RuntimeError, match="out of step"):
        run(strategy, mode, lambda: context().all_reduce("sum" if replica_id() else "mean", jnp.ones(())))


@PAIRS
def test_python_numbers_that_the_replicas_return_can_be_summed(strategy, mode):
    count = mode(lambda batch: strategy.reduce("sum", strategy.run(lambda x: (len(x), len(x) / 2), (batch,)), None))
    assert listed([count(batch) for batch in strategy.distribute_dataset([np.ones(4), np.ones(3)])]) == [
        (4, 2),
        (3, 1.5),
    ]


@PAIRS
def test_the_mean_of_small_integers_does_not_overflow(strategy, mode):
    assert mode(lambda x: strategy.reduce("mean", x, None))(spread(strategy, 200, 250, dtype="uint8")) == 225


@PAIRS
def test_a_replica_can_slice_by_its_id(strategy, mode):
    assert_each(strategy, run(strategy, mode, lambda: jnp.arange(4)[2 * replica_id() :][:2]), [0, 1], [2, 3])
