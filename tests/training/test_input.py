"""Distributed datasets and their iterators."""

import itertools

import instep
from instep import testing
from instep.data import Dataset
from instep.testing import strategies as named

import keras
import numpy as np
import pytest
from engine.parts import TWO, listed, on, own
from helpers import assert_same, mirrored
from scenarios.parts import Stage, in_batches, table


def pieces(strategy, dataset):
    return [listed(list(strategy.local_results(element))) for element in dataset]


@testing.generate(testing.combine(strategy=[*TWO, named.mirrored_3, named.mirrored_4, named.multi_worker_2x2]))
def test_each_batch_is_split_as_evenly_as_it_can_be(strategy):
    for rows, size in ((10, 4), (9, 4), (1, 4), (10, 5)):
        dataset = strategy.distribute_dataset(Dataset.from_tensor_slices(np.arange(rows)).batch(size))
        expected = [
            np.array_split(batch, strategy.num_replicas_in_sync) for (batch,) in in_batches(size, np.arange(rows))
        ]
        assert (
            pieces(strategy, dataset) == pieces(strategy, dataset) == [listed(own(strategy, step)) for step in expected]
        )


def test_iterators_end_in_three_ways_and_describe_their_elements():
    strategy = mirrored(2)
    dataset = strategy.distribute_dataset({"x": np.ones((rows, 3), "float16")} for rows in (2, 1))
    assert (dataset.element_spec["x"].shape, dataset.element_spec["x"].dtype) == ((None, 3), "float16")
    iterator = iter(dataset)
    assert iterator.element_spec["x"].shape == (None, 3)
    assert iterator.get_next()["x"].values[1].shape == (1, 3)
    empty = iterator.get_next_as_optional().get_value()["x"].values[1]
    assert (empty.shape, empty.dtype) == ((0, 3), "float16")
    assert not iterator.get_next_as_optional().has_value()
    with pytest.raises(StopIteration):
        next(iterator)
    with pytest.raises(instep.OutOfRangeError):
        iterator.get_next()
    with pytest.raises(TypeError):
        len(dataset)


def test_a_dataset_folds_and_can_stay_on_the_host():
    strategy = mirrored(2)
    dataset = strategy.distribute_dataset(Dataset.range(5).batch(2), instep.InputOptions(fetch_to_device=False))
    assert dataset.reduce(0, lambda total, x: total + strategy.reduce("sum", x, 0)) == 10
    assert type(next(iter(dataset)).values[0]) is np.ndarray


def test_bad_sources():
    strategy = mirrored(2)
    with pytest.raises(ValueError, match=r"dataset\.batch"):
        next(iter(strategy.distribute_dataset(Dataset.range(4))))
    for arrays in (np.ones((4, 2)), table(4)):
        with pytest.raises(ValueError, match="from_tensor_slices"):
            strategy.distribute_dataset(arrays)
    unlike = {
        r"\(1, 2\).*\(1, 3\)": np.ones((1, 3), "f"),
        "float32.*int32": np.ones((1, 2), "i"),
        "structure": (np.ones(1),),
    }
    for text, other in unlike.items():
        with pytest.raises(ValueError, match=text):
            next(iter(strategy.distribute_datasets_from_function(lambda _, other=other: [np.ones((1, 2), "f"), other])))
    assert pieces(strategy, strategy.distribute_dataset([np.arange(2)])) == [[[0], [1]]]  # A vector is rows.


@testing.generate(testing.combine(strategy=[named.one_device, *TWO], as_callable=[False, True]))
def test_an_input_function_feeds_the_replicas_in_turn(strategy, as_callable):
    contexts = []

    def dataset_fn(context):
        contexts.append(context)
        dataset = Dataset.range(11).shard(context.num_input_pipelines, context.input_pipeline_id)
        return iter(dataset).__next__ if as_callable else dataset

    replicas = strategy.num_replicas_in_sync
    expected = [own(strategy, step) for step in np.arange(11 // replicas * replicas).reshape(-1, replicas).tolist()]
    assert pieces(strategy, strategy.distribute_datasets_from_function(dataset_fn)) == expected
    assert contexts == [instep.InputContext(strategy.num_workers, own(strategy, [0, 1])[0], replicas)]


def test_input_contexts():
    strategy, options = mirrored(2), instep.InputOptions(replication_mode=instep.InputReplicationMode.PER_REPLICA)
    dataset = strategy.distribute_datasets_from_function(
        lambda c: [[c.num_input_pipelines, c.input_pipeline_id]], options
    )
    assert pieces(strategy, dataset) == [[[2, 0], [2, 1]]]
    assert instep.InputContext(num_replicas_in_sync=2).get_per_replica_batch_size(4) == 2
    with pytest.raises(ValueError, match="Use 6"):
        instep.InputContext(num_replicas_in_sync=2).get_per_replica_batch_size(5)


@on(named.multi_worker_2x1, named.multi_worker_2x2, counts=[(5, 6), (0, 6)])
def test_workers_whose_data_ends_at_different_times(strategy, mode, counts):
    def dataset_fn(context):
        worker = context.input_pipeline_id
        return [{"x": np.full((2, 1), 10.0**worker, "float32")}] * counts[worker]

    with strategy.scope():
        total, steps = keras.metrics.Sum(), keras.metrics.Sum()
    step = mode(lambda batch: strategy.run(lambda b: (total.update_state(b["x"]), steps.update_state(1)), (batch,)))
    for batch in strategy.distribute_datasets_from_function(dataset_fn):
        step(batch)
    assert (total.result(), steps.result()) == (2 * counts[0] + 20 * counts[1], sum(counts))


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_workers_share_a_shuffle_and_notice_other_differences(strategy):
    task = strategy.cluster_resolver.task_id
    dataset = strategy.distribute_dataset(Dataset.range(9).shuffle(9, seed=task).batch(4))
    assert sorted(np.concatenate([strategy.gather(batch, 0) for batch in dataset])) == list(range(9))
    with pytest.raises(ValueError, match="data differ at batch 1"):
        list(strategy.distribute_dataset([np.arange(2) + task]))
    assert len(list(itertools.islice(dataset, 1))) == 1


@testing.generate(testing.combine(strategy=[named.mirrored_3, named.multi_worker_2x1], run_eagerly=[False, True]))
@pytest.mark.every_count(cases=".*run_eagerly=True")
def test_fit_takes_each_workers_own_rows(strategy, run_eagerly):
    (x, y), replicas = table(16), strategy.num_replicas_in_sync
    cuts = np.split(np.arange(16), [3, 4, 7, 9, 12, 13])  # seven batches, so the last step has an empty replica
    steps = [np.concatenate(cuts[start : start + replicas]) for start in range(0, 7, replicas)]

    def dataset_fn(context):
        return [(x[rows], y[rows]) for rows in cuts[context.input_pipeline_id :: context.num_input_pipelines]]

    results = []
    whole = Dataset.from_generator(lambda: ((x[rows], y[rows]) for rows in steps))
    for stage, data in (
        (Stage(strategy, None), strategy.distribute_datasets_from_function(dataset_fn)),
        (Stage(None, None), whole),
    ):
        keras.utils.set_random_seed(0)
        model = stage.compiled(run_eagerly=run_eagerly)
        history = model.fit(data, epochs=2, validation_data=data, verbose=0, shuffle=False).history
        results.append((history, model.get_weights(), model.predict(data, verbose=0)))
    assert_same(*results)


def test_fit_takes_a_distributed_dataset():
    strategy, dataset = mirrored(3), Dataset.from_tensor_slices(table(7)).batch(4)
    model = Stage(strategy, None).compiled()
    expected = np.mean((model(table(7)[0]) - table(7)[1]) ** 2)
    for source in (dataset, list(dataset)):
        assert_same(model.evaluate(strategy.distribute_dataset(source), verbose=0), expected)
    with pytest.raises(ValueError, match="other replicas"):
        model.fit(mirrored(2).distribute_datasets_from_function(lambda _: dataset))
