"""A pass that is resumed gives what an unbroken one gives."""

import functools
import itertools
import json
import random
import types
from pathlib import Path

import instep
from instep.base.closures import inventory
from instep.data import Dataset, randomness
from instep.data.generators import Surroundings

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
    """A thread may run a generator that draws any way ahead, and a cache keeps draws that no checkpoint holds."""
    return source is not SOURCES[2] or not ("cache" in stages or ("prefetch" in stages and {"take", "zip"} & {*stages}))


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


def test_an_input_functions_pass_goes_on_with_other_replicas_only_on_request():
    def own(strategy):
        batches = strategy.distribute_datasets_from_function(
            lambda c: Dataset.range(24).batch(c.get_per_replica_batch_size(6))
        )
        return iter(batches)

    first = own(mirrored(2))
    next(first)
    with instep.Checkpoint("saved", batches=first) as checkpoint:
        checkpoint.save(1)
    strategy = mirrored(3)
    checkpoint = instep.Checkpoint("saved", batches=(resumed := own(strategy)))
    with pytest.raises(instep.InputError, match=r"gives other workers other rows.*start afresh.*accept_data_change"):
        checkpoint.restore()
    assert checkpoint.restore(accept_data_change=True) == 1
    assert [strategy.gather(batch, 0).tolist() for batch in resumed] == np.arange(6, 24).reshape(3, 6).tolist()


def generated(values, size=2):
    return Dataset.from_generator(lambda: values).batch(size)


def with_one_changed(place, shape=(3000, 100)):
    array = np.zeros(shape, "float32")
    array.flat[place] = 1
    return array


ROWS_OF = Dataset.from_tensor_slices
CHANGES = {
    "length": (lambda new: Dataset.range(10 + new).batch(4), r"on 10 numbers.* this run has 11 numbers"),
    "batch size": (lambda new: Dataset.range(10).batch(4 + new), r"in batches of 4.* in batches of 5"),
    "one value": (lambda new: ROWS_OF(with_one_changed(123_457 + new)).batch(4), "other values"),
    "one value before a map": (lambda new: ROWS_OF(with_one_changed(123_457 + new)).map(abs), "other values"),
    "a row of unequal ones": (lambda new: ROWS_OF([[1], [2, 3], [0] * 1500 + [new] + [0] * 1500]), "other values"),
    "text": (lambda new: ROWS_OF(np.array(["a", "b", "cd"[new]], object)), "other values"),
    "a constant": (lambda new: Dataset.from_tensors([1, new]).repeat(3), "other values"),
    "a range": (lambda new: Dataset.range(new, 9 + new), "other values"),
    "a fold": (lambda new: ROWS_OF(ROWS).skip(20 * new).take(20), "other rows"),
    "a shard": (lambda new: ROWS_OF(ROWS).shard(2, new), "other rows"),
    "a shuffle": (lambda new: ROWS_OF(ROWS).shuffle(5) if new else ROWS_OF(ROWS), "other shuffles"),
    "a function": (lambda new: Dataset.range(9).map(lambda x: x + new), "Batch 1 holds other values"),
    "a shorter generator": (lambda new: generated(range(2 if new else 9)), "Batch 2 was int32.* and is nothing"),
    "a generator": (lambda new: generated([0, 1, 2, 3 + new, 4, 5]), "Batch 2 holds other values"),
}


@pytest.mark.parametrize("is_over", [False, True], ids=["within a pass", "between passes"])
@pytest.mark.parametrize("change", CHANGES)
def test_other_data_is_refused_before_anything_else_is_restored(change, is_over):
    make, message = CHANGES[change]
    saved = make(0)
    elements = iter(saved)
    list(elements if is_over else itertools.islice(elements, 2))
    with instep.Checkpoint("saved", weight=keras.Variable(1.0), count=[1], data=saved) as checkpoint:
        checkpoint.save(2)
    checkpoint = instep.Checkpoint("saved", weight=keras.Variable(5.0), count=[5], data=make(1))
    with pytest.raises(instep.InputError, match=f"{message}.*start afresh.*accept_data_change=True"):
        checkpoint.restore()
    assert (checkpoint.weight.numpy(), checkpoint.count) == (5, [5])
    assert (checkpoint.restore(accept_data_change=True), checkpoint.count) == (2, [1])
    keeps_its_place = not is_over and change not in ("length", "batch size", "a shuffle")
    assert len(list(checkpoint.data)) == max(len(list(make(1))) - 2 * keeps_its_place, 0)
    assert instep.Checkpoint("saved", data=make(0)).restore() == 2


def test_a_change_far_into_a_generator_is_refused():
    elements = iter(generated(range(100)))
    list(itertools.islice(elements, 45))
    other = generated([*range(80), *range(81, 101)])
    with pytest.raises(instep.InputError, match="Batch 45 holds other values"):
        other.set_state(through_json(elements.get_state()))


def test_draws_that_a_cache_has_kept_are_not_replaced_in_silence():
    saved, other = (Dataset.from_generator(lambda: np.random.rand(9)).cache() for _ in range(2))
    list(saved)
    other.set_state(through_json(saved.get_state()))
    with pytest.raises(instep.InputError, match="draw them in a map"):
        list(other)


class Jitter:
    def __init__(self):
        self.parts = {"chance": random.Random()}

    def __call__(self, row):
        return row + self.parts["chance"].random()


def drawing_from(generator):
    return lambda row: row + generator.random()


DRAWERS = {
    "a closure": lambda: drawing_from(np.random.default_rng()),
    "an old generator": lambda: drawing_from(np.random.RandomState()),
    "an attribute": Jitter,
    "a Keras layer": lambda: functools.partial(keras.layers.GaussianNoise(1.0), training=True),
}


@pytest.mark.parametrize("later", ["repeat", "shuffle"])
@pytest.mark.parametrize("drawer", DRAWERS)
def test_a_functions_own_generator_resumes_without_a_seed(drawer, later):
    def make():
        return STAGES[later](ROWS_OF(np.zeros((7, 2), "float32")).map(DRAWERS[drawer]()))

    saved, other = make(), make()
    list(saved)
    next(elements := iter(saved)), next(elements)
    other.set_state(through_json(saved.get_state()))
    np.testing.assert_equal([list(other), list(other)], [list(elements), list(saved)])


def buried(value, depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), value)


def dug_up(value):
    return dug_up(value[-1]) if isinstance(value, list) else getattr(value, "chance", value)


HIDING_PLACES = {
    "deep": lambda chance: buried(chance, 40),
    "in a long list": lambda chance: [*range(1000), chance],
    "in a row of a table": lambda chance: [types.SimpleNamespace(chance=own) for own in [*[None] * 100, chance]],
    "behind many objects": lambda chance: [*([[[] for _ in range(60)] for _ in range(60)]), buried(chance, 3)],
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_generator_resumes_wherever_it_is_kept(place):
    def make(seed):
        holder = HIDING_PLACES[place](random.Random(seed))
        return Dataset.range(4).map(lambda _: dug_up(holder).randrange(1000))

    saved, other = make(1), make(2)
    assert list(saved) == list(make(1)) != list(make(2))
    other.set_state(through_json(saved.get_state()))
    assert list(other) == list(saved)


CHANCE, HELPERS = random.Random(), types.ModuleType("helpers_of_a_program")


@pytest.mark.parametrize("path", ["0/2/self/parts/chance", "0/0/CHANCE", "0/0/HELPERS.jitter/parts/chance"])
def test_a_generator_is_restored_by_any_path_that_format_1_gives_it(path):
    HELPERS.jitter = jitter = Jitter()
    jitter.parts["chance"] = CHANCE
    draw = functools.partial(lambda *_: HELPERS.jitter.CHANCE, None, jitter.__call__)
    state = {f"{path} Random": json.dumps(random.Random(7).getstate())}
    CHANCE.seed(0)
    randomness.set_states(Surroundings([draw]).generators(), state)
    assert CHANCE.random() == random.Random(7).random()


def test_a_table_of_data_is_searched_once_and_a_new_generator_is_still_found(monkeypatch):
    class Rows(list):
        __iter__ = None  # It might load data, so no search may call it.

    searches, search = [], inventory._Table._search
    monkeypatch.setattr(inventory._Table, "_search", lambda table: searches.append(1) or search(table))
    rows, jitter = Rows((n, str(n)) for n in range(1000)), Jitter()
    surroundings = Surroundings([lambda: (rows, jitter)])
    assert list(surroundings.generators()) == ["0/jitter/parts/chance"]
    jitter.later = random.Random()
    assert (set(surroundings.generators()), len(searches)) == ({"0/jitter/parts/chance", "0/jitter/later"}, 1)
    rows.append(random.Random())
    assert len(surroundings.generators()) == 3


OF_THE_RELEASE = {
    "mapped": lambda: ROWS_OF(ROWS).map(lambda x: 2 * x).shuffle(9).batch(4).prefetch(2),
    "filtered": lambda: ROWS_OF(ROWS).shuffle(40).filter(lambda x: x % 3).repeat(2).batch(4),
    "noisy": lambda: ROWS_OF(ROWS).map(lambda x: x + np.random.rand()).shuffle(9).batch(4),
    "generated": lambda: Dataset.from_generator(lambda: range(40)).map(abs).shuffle(9).batch(4),
}


@pytest.mark.parametrize("name", OF_THE_RELEASE)
def test_a_position_of_format_1_goes_on_with_the_rows_that_the_release_gave(name):
    saved = json.loads((Path(__file__).parents[1] / "survival" / "format-1-positions.json").read_text())[name]
    (dataset := OF_THE_RELEASE[name]()).set_state(saved["position"])
    assert [[np.floor(batch).tolist() for batch in dataset] for _ in range(2)] == saved["passes"]
