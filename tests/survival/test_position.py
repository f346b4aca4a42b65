"""A pass that is resumed gives what an unbroken one gives."""

import itertools
import json
import random

import instep
from instep.data import Dataset, randomness

import grain
import keras
import numpy as np
import pytest
from helpers import mirrored
from hypothesis import given, settings
from hypothesis import strategies as st

STAGES = {
    "batch": lambda d: d.batch(3).map(np.sum),
    "whole batches": lambda d: d.batch(2, drop_remainder=True).map(np.max),
    "cache": lambda d: d.cache(),
    "filter": lambda d: d.filter(lambda x: x % 3),
    "noise": lambda d: d.map(lambda x: x + 100 * np.random.randint(50) + 10_000 * random.randrange(50)),
    "prefetch": lambda d: d.prefetch(2),
    "repeat": lambda d: d.repeat(3),
    "shard": lambda d: d.shard(2, 1),
    "shuffle": lambda d: d.shuffle(3),
    "shuffle all": lambda d: d.shuffle(1000),
    "skip": lambda d: d.skip(2),
    "take": lambda d: d.take(31),
    "zip": lambda d: Dataset.zip(d, Dataset.range(900).shuffle(2)).map(lambda a, b: a * 7 + b),
}
SOURCES = [
    lambda: Dataset.range(60),
    lambda: Dataset.from_tensor_slices(np.arange(59)),
    lambda: Dataset.from_generator(lambda: iter(np.random.permutation(40))),
]


def draws_the_same_each_run(source, stages):
    """Threads race for a generator, and a cache keeps draws that no checkpoint holds."""
    draws = [-1] * (source is SOURCES[2]) + [place for place, name in enumerate(stages) if name == "noise"]
    later = stages[draws[0] + 1 :] if draws else []
    return "cache" not in later and not (
        "prefetch" in later and set(later[later.index("prefetch") :]) & {"noise", "take", "zip"}
    )


def through_json(state):
    return json.loads(json.dumps(state))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(SOURCES), st.lists(st.sampled_from(sorted(STAGES)), max_size=4), st.floats(0, 1))
def test_any_pipeline_resumes_in_its_second_pass_and_goes_on_to_a_third(source, stages, part):
    def make(seed):
        keras.utils.set_random_seed(seed)
        dataset = source()
        for name in stages:
            dataset = STAGES[name](dataset)
        return dataset

    if not draws_the_same_each_run(source, stages):
        return
    unbroken = make(1)
    _, second, third = (list(unbroken) for _ in range(3))
    broken, count = make(1), round(part * len(second))
    list(broken)
    elements = iter(broken)
    assert list(itertools.islice(elements, count)) == second[:count]
    position, generators = through_json([broken.get_state(), randomness.get_state()])
    list(elements)
    resumed = make(2)
    resumed.set_state(position)
    randomness.set_state(generators)
    assert [list(resumed), list(resumed)] == [second[count:], third]


def test_a_jump_far_into_an_endless_shuffle_reads_only_about_a_buffer():
    def make(reads):
        rows = Dataset.range(1000).map(lambda x: reads.append(x) or x)
        return iter(rows.repeat().shuffle(20, seed=1).batch(10))

    unbroken, reads = make([]), []
    next(itertools.islice(unbroken, 999, None))
    resumed = make(reads)
    resumed.set_state(through_json(unbroken.get_state()))
    np.testing.assert_equal([next(resumed), next(resumed)], [next(unbroken), next(unbroken)])
    assert len(reads) < 300


ROWS = np.arange(40)
DATA = {
    "a dataset": lambda: Dataset.from_tensor_slices(ROWS).shuffle(40, seed=3).batch(6),
    "a list": lambda: list(ROWS.reshape(8, 5)),
    "a generator": lambda: (rows for rows in ROWS.reshape(8, 5)),
    "grain": lambda: grain.MapDataset.source(ROWS).shuffle(1).batch(6),
}


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("holder", ["iterator", "dataset"])
def test_a_distributed_pass_resumes_on_another_number_of_replicas(kind, holder):
    few, many = mirrored(2), mirrored(3)
    dataset = few.distribute_dataset(DATA[kind]())
    batches = iter(dataset)
    next(batches), next(batches), next(batches)
    with instep.Checkpoint("saved", data=batches if holder == "iterator" else dataset) as checkpoint:
        checkpoint.save(3)
    resumed = many.distribute_dataset(DATA[kind]())
    resumed = iter(resumed) if holder == "iterator" else resumed
    assert instep.Checkpoint("saved", data=resumed).restore() == 3
    np.testing.assert_equal([np.asarray(many.gather(batch, 0)) for batch in resumed], list(DATA[kind]())[3:])


def test_an_input_functions_pass_resumes_and_warns_of_other_replicas():
    def own(strategy):
        batches = strategy.distribute_datasets_from_function(
            lambda c: Dataset.range(24).batch(c.get_per_replica_batch_size(6))
        )
        return iter(batches)

    first = own(mirrored(2))
    next(first)
    strategy = mirrored(3)
    with pytest.warns(UserWarning, match="may give it other rows"):
        (resumed := own(strategy)).set_state(through_json(first.get_state()))
    assert [strategy.gather(batch, 0).tolist() for batch in resumed] == np.arange(6, 24).reshape(3, 6).tolist()


def test_other_data_is_noticed():
    def resume(saved, other):
        elements = iter(saved)
        next(elements), next(elements)
        other.set_state(elements.get_state())
        return list(other)

    def generated(values, size):
        return Dataset.from_generator(lambda: values).batch(size)

    with pytest.raises(instep.InputError, match=r"on 10 numbers.* this run has 11 numbers"):
        resume(Dataset.range(10).batch(4), Dataset.range(11).batch(4))
    with pytest.raises(instep.InputError, match=r"in batches of 4.* in batches of 5"):
        resume(Dataset.range(10).batch(4), Dataset.range(10).batch(5))
    with pytest.raises(instep.InputError, match="after 2 batches, and the data has fewer"):
        resume(generated(range(9), 2), generated(range(2), 2))
    with pytest.warns(UserWarning, match="Batch 2 is not the one"):
        resume(generated(range(9), 2), generated(range(1, 10), 2))
