"""`strategy.run`: contexts, arguments, results, merge_call and errors."""

import threading

import instep
from engine.parts import LOCAL, PAIRS, WORKERS, assert_each, listed, on, replica_id, run, spread
from instep import testing
from instep.testing import strategies as named

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import mirrored


def where():
    context = instep.get_replica_context()
    return instep.has_strategy(), instep.in_cross_replica_context(), context and context.strategy


def merge(fn, *args):
    return instep.get_replica_context().merge_call(fn, args)


@LOCAL
def test_each_place_has_its_context(strategy, mode):
    default, seen = instep.get_strategy(), []
    assert where() == (False, False, default)
    with strategy.scope(), strategy.scope():
        assert where() == (True, True, None)
        thread = threading.Thread(target=lambda: seen.append(where()))
        thread.start()
        thread.join()
    run(strategy, mode, lambda: seen.append((where(), merge(lambda _: where()))))
    assert seen[0] == (False, False, default)
    assert set(seen[1:]) == {((True, False, strategy), (True, True, None))}


def test_the_default_replica_context_works_outside_any_run():
    context = instep.get_replica_context()
    assert (context.replica_id_in_sync_group, context.num_replicas_in_sync) == (0, 1)
    assert context.all_reduce("sum", 3.0) == 3
    assert context.merge_call(lambda _, x: (x, instep.in_cross_replica_context()), args=(2,)) == (2, True)


@on(named.mirrored_3, named.multi_worker_2x1, named.multi_worker_2x2, named.multi_worker_4x1, named.central_storage)
def test_replicas_know_their_ids(strategy, mode):
    ids = run(strategy, mode, replica_id)
    assert_each(strategy, ids, *range(strategy.num_replicas_in_sync))
    assert {part.dtype.name for part in strategy.local_results(ids)} == {"int32"}


@on(named.default, named.one_device, named.mirrored_1)
def test_one_replica_gives_plain_values(strategy, mode):
    result = run(strategy, mode, lambda x: x + replica_id() + 1, spread(strategy, 2))
    assert isinstance(result, jax.Array)
    assert strategy.reduce("sum", result, None) == strategy.local_results(result)[0] == 3


@PAIRS
def test_nested_arguments_and_results_are_per_leaf(strategy, mode):
    shared, token = jnp.ones(2), object()
    step = mode(
        lambda x, s: strategy.run(lambda a, b: ({"own": a[0] * b["k"]}, a[1], token, None), ([x, s],), {"b": {"k": 2}})
    )
    result = step(spread(strategy, 1, 4), shared)
    assert_each(strategy, result[0], {"own": 2}, {"own": 8})
    assert (listed(result[1]), result[2], result[3]) == ([1, 1], token, None)
    assert isinstance(run(strategy, mode, lambda: jnp.ones(())), instep.PerReplica)


@LOCAL
def test_each_piece_is_on_its_device_and_can_meet_the_others(strategy, mode):
    first, second = strategy.local_results(run(strategy, mode, lambda x: x + 1, instep.PerReplica([1.0, 4.0])))
    assert [first.devices(), second.devices()] == [{device} for device in jax.devices()[:2]]
    assert first + second == 7


@PAIRS
def test_python_can_branch_on_the_replica_id(strategy, mode):
    result = run(strategy, mode, lambda: jnp.full(int(replica_id()) + 1, [5, 7][replica_id()]))
    assert_each(strategy, result, [5], [7, 7])


def test_eager_replicas_take_turns_up_to_each_merge():
    order = []

    def replica():
        order.append(f"before {replica_id()}")
        merge(lambda _: order.append("merge"))
        order.append(f"after {replica_id()}")

    mirrored(2).run(replica)
    assert order == ["before 0", "before 1", "merge", "after 0", "after 1"]


@PAIRS
def test_merge_call_groups_its_arguments_and_hands_back_parts(strategy, mode):
    def merge_fn(given, x, constant):
        assert (given, constant, isinstance(x, instep.PerReplica)) == (strategy, "same", True)
        return strategy.reduce("sum", x, None), strategy.run(lambda v: v * 10, (x,))

    total, tens = run(
        strategy, mode, lambda x: jax.tree.map(jnp.add, merge(merge_fn, x, "same"), (x, x)), spread(strategy, 1, 4)
    )
    assert_each(strategy, total, 6, 9)
    assert_each(strategy, tens, 11, 44)


@LOCAL
def test_a_merge_function_can_list_and_rebuild_a_per_replica(strategy, mode):
    def swap(_, x):
        return instep.PerReplica(strategy.local_results(x)[::-1])

    assert_each(strategy, run(strategy, mode, lambda x: merge(swap, x) + 0, spread(strategy, [1], [2, 3])), [2, 3], [1])


@LOCAL
def test_replicas_inherit_the_callers_settings(strategy, mode):
    seen = []

    def replica(_):
        layer = keras.layers.Dense(1)
        seen.append((layer.name, layer.compute_dtype, jax.config.jax_default_matmul_precision))

    keras.backend.clear_session(free_memory=False)
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        with jax.default_matmul_precision("highest"):
            run(strategy, mode, replica, spread(strategy, [1], [1, 2]))
        assert seen == [("dense", "bfloat16", "highest")] * 2
        assert keras.layers.Dense(1).name == "dense_1"
    finally:
        keras.config.set_dtype_policy("float32")


def test_eager_replicas_see_text():
    assert mirrored(2).run(str.upper, (instep.PerReplica(["a", "b"]),)).values == ("A", "B")


def _merge_in_scan(_):
    jax.lax.scan(lambda carry, _: (merge(lambda _: None), None), None, length=1)


MISTAKES = {
    "run in run": (RuntimeError, "inside strategy.run", lambda s: s.run(lambda: None)),
    "scope in run": (RuntimeError, "inside strategy.run", lambda s: s.scope().__enter__()),
    "reduce in run": (RuntimeError, "all_reduce", lambda s: s.reduce("sum", 1.0, None)),
    "gather in run": (RuntimeError, "all_gather", lambda s: s.gather(jnp.ones(1), 0)),
    "set_strategy in run": (RuntimeError, "Leave that", instep.set_strategy),
    "merge in merge": (
        RuntimeError,
        "not in a merge",
        lambda _: (c := instep.get_replica_context()).merge_call(lambda _: c.merge_call(print)),
    ),
    "merge in scan": (RuntimeError, "cannot wait", _merge_in_scan),
    "unequal merges": (
        RuntimeError,
        "out of step|differently",
        lambda _: [merge(lambda _: None) for _ in range(replica_id())],
    ),
    "unequal structures": (ValueError, "structure", lambda _: [jnp.ones(1)] * (int(replica_id()) + 1)),
}


@LOCAL
def test_mistakes_in_a_replica_raise_with_a_repair(strategy, mode):
    for error, text, mistake in MISTAKES.values():
        with pytest.raises(error, match=text):
            run(strategy, mode, mistake, strategy)
    assert_each(strategy, run(strategy, mode, replica_id), 0, 1)


@WORKERS
def test_unequal_merge_counts_raise_on_every_worker(strategy, mode):
    with pytest.raises(RuntimeError, match="out of step"):
        run(strategy, mode, MISTAKES["unequal merges"][2], strategy)
    assert_each(strategy, run(strategy, mode, replica_id), 0, 1)


@LOCAL
def test_bad_arguments_are_named(strategy, mode):
    cases = [
        ([1.0], "has 1 values"),
        ([1.0, 2.0, 3.0], "has 3 values"),
        ([np.ones(2, "float32"), np.ones(2, "int32")], r"float32\(2,\).*int32\(2,\)"),
        ([np.ones((1, 2), "float32"), np.ones((1, 3), "float32")], r"\(1, 2\).*\(1, 3\)"),
        ([{"a": np.ones(1)}, {"b": np.ones(1)}], "'a'.*'b'"),
    ]
    for values, text in cases:
        with pytest.raises(ValueError, match=text):
            run(strategy, mode, lambda x: x, instep.PerReplica(values))
    with pytest.raises(ValueError, match="Give a tuple"):
        strategy.run(print, args=jnp.ones(2))


@LOCAL
def test_a_per_replica_is_no_array(strategy, mode):
    with pytest.raises(TypeError):
        mode(lambda x: x + 1)(spread(strategy, 1, 2))
    for convert in (np.asarray, jnp.asarray, keras.ops.convert_to_tensor):
        with pytest.raises(ValueError, match=r"strategy\.reduce"):
            mode(convert)(spread(strategy, 1, 2))


@LOCAL
def test_another_strategy_is_refused_in_a_scope(strategy, mode):
    other = mirrored(3)
    with other.scope():
        variable = instep.Variable(1.0)
    for mistake in (lambda: other.scope().__enter__(), lambda: other.run(print), lambda: variable.assign(2.0)):
        with strategy.scope(), pytest.raises(RuntimeError, match="Leave that"):
            mode(mistake)()


def test_run_is_refused_under_a_jax_transformation():
    with pytest.raises(RuntimeError, match=r"instep\.function"):
        jax.jit(lambda: mirrored(2).run(replica_id))()


@PAIRS
def test_an_error_leaves_the_variables_as_they_were_and_the_strategy_usable(strategy, mode):
    with strategy.scope():
        variable = instep.Variable(1.0, aggregation="mean")

    def in_one_replica():
        variable.assign_add(1.0)
        merge(lambda _: None)
        if replica_id() == 1:
            raise KeyError("mine")

    def in_the_merge():
        try:
            merge(lambda _: {}["mine"])
        except Exception:
            pytest.fail("a replica caught the merge function's error")

    for mistake in (in_one_replica, in_the_merge):
        with pytest.raises((KeyError, instep.PeerError), match="mine"):
            run(strategy, mode, mistake)
        assert_each(strategy, variable, 1, 1)
    run(strategy, mode, lambda: variable.assign_add(1.0))
    assert_each(strategy, variable, 2, 2)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("replica")]


@WORKERS
def test_an_error_on_one_worker_reaches_the_other(strategy, mode):
    def step(x):
        if not strategy.is_chief:
            raise KeyError("worker 1 alone")
        return instep.get_replica_context().all_reduce("sum", x)

    with pytest.raises(instep.PeerError if strategy.is_chief else KeyError, match="worker 1 alone"):
        run(strategy, mode, step, spread(strategy, 1, 2))
    assert strategy.reduce("sum", spread(strategy, 1, 2), None) == 3


def test_set_strategy_lasts_until_it_is_unset():
    strategy = mirrored(2)
    instep.set_strategy(strategy)
    try:
        assert where() == (True, True, None)
        with strategy.scope(), pytest.raises(RuntimeError, match="inside a scope"):
            instep.set_strategy(None)
    finally:
        instep.set_strategy(None)
    assert not instep.has_strategy()


@pytest.mark.parametrize("use", [float, lambda x: x + 1, lambda x: 2 * x, lambda x: x.shape, "{:.3f}".format])
def test_a_per_replica_value_says_that_it_is_no_array(use):
    with pytest.raises((TypeError, AttributeError), match=r"strategy\.reduce"):
        use(spread(mirrored(2), 1, 2))


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("mode", testing.modes)
def test_values_that_a_device_would_change_are_refused(mode, replicas):
    strategy, ids = mirrored(replicas), np.array([1, 2**31 + 5])
    on_host = instep.InputOptions(fetch_to_device=False)
    for make, words in (
        (lambda: ids, "2147483653"),
        (lambda: strategy.distribute_values_from_function(lambda _: ids), "2147483653"),
        (lambda: strategy.distribute_values_from_function(lambda _: ids.tolist()), "2147483653"),
        (lambda: next(iter(strategy.distribute_dataset([ids], on_host))), "2147483653"),
        (lambda: np.ma.masked_equal([1.0, 2.0], 2.0), "masked"),
    ):
        with pytest.raises(ValueError, match=words):
            run(strategy, mode, jnp.sum, make())
