"""A function's random numbers follow from the seed, the pass and the element."""

import copy
import os
import pickle
import random
import threading
import time
from random import random as imported_by_name

import instep
from data.parts import through_json
from instep.data import Dataset

import keras
import numpy as np
import pytest
import scipy.stats
from numpy.random import normal


def of_object(generator, method):
    return lambda: getattr(generator, method)()


def of_layer(layer):
    return lambda: float(layer(np.zeros(1, "float32"), training=True)[0])


DRAWERS = {
    "numpy": lambda: np.random.rand,
    "a name from numpy": lambda: normal,
    "scipy": lambda: scipy.stats.norm.rvs,
    "python": lambda: lambda: random.gauss(0, 1) + random.randrange(9),
    "a name from python": lambda: lambda: imported_by_name(),
    "a generator": lambda: of_object(np.random.default_rng(random.randrange(999)), "random"),
    "an old generator": lambda: of_object(np.random.RandomState(random.randrange(999)), "standard_normal"),
    "a generator of python": lambda: of_object(random.Random(random.randrange(999)), "random"),
    "a new generator": lambda: lambda: np.random.default_rng().random(),
    "a layer": lambda: of_layer(keras.layers.GaussianNoise(1.0)),
    "keras": lambda: lambda: float(keras.random.normal(())),
}


def drawn(name, seed=0, arrange=lambda rows, draw: rows.map(draw)):
    """Two passes, each with three draws for each row."""
    keras.utils.set_random_seed(seed)
    once = DRAWERS[name]()

    def draw(row):
        return row, np.array([time.sleep(0.0002) or once() for _ in range(3)])

    dataset = arrange(Dataset.range(12), draw)
    return [{int(row): values.tolist() for row, values in dataset} for _ in range(2)]


@pytest.mark.parametrize("name", DRAWERS)
def test_threads_order_and_neighbours_change_nothing(name):
    first, second = expected = drawn(name)
    assert len({*np.ravel([*first.values(), *second.values(), *drawn(name, seed=1)[0].values()])}) == 108
    assert drawn(name, 0, lambda rows, draw: rows.shuffle(12, 1).map(draw, 4).prefetch(3)) == expected
    assert drawn(name, 0, lambda rows, draw: rows.map(draw, 3).batch(5).unbatch()) == expected
    assert drawn(name, 0, lambda rows, draw: rows.map(draw).skip(11)) == [{11: first[11]}, {11: second[11]}]


def test_the_programs_own_streams_go_on_while_threads_draw():
    def streams():
        keras.utils.set_random_seed(3)
        own = np.random.default_rng(4)
        return lambda: [np.random.normal(), random.gauss(0, 1), imported_by_name(), own.integers(99, dtype="uint32")]

    draw = streams()
    expected = [draw()[:3] for _ in range(200)]
    draw = streams()
    assert [draw()[:3] for _ in Dataset.range(200).map(lambda _: np.array(draw()), 4).prefetch(8)] == expected


def test_a_generator_that_was_found_is_still_copied_and_pickled():
    own = [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)]
    list(Dataset.range(2).map(lambda _: sum(generator.random() for generator in own)))
    for generator in own:
        copies = [pickle.loads(pickle.dumps(generator)), copy.deepcopy(generator)]
        assert [twin.random() for twin in copies] == [generator.random()] * 2


def test_each_use_of_a_row_draws_anew():
    rows = Dataset.range(1)
    noisy = rows.map(lambda _: np.random.rand())
    uses = [
        noisy.repeat(2),
        rows.repeat(2).map(lambda _: np.random.rand()),
        rows.cache().repeat(2).map(lambda _: np.random.rand()),
        noisy.concatenate(noisy),
        Dataset.zip(noisy, noisy).map(lambda *both: np.array(both)).unbatch(),
        Dataset.range(2).flat_map(lambda _: rows.map(lambda _: np.random.rand())),
    ]
    values = [float(value) for dataset in uses for value in dataset]
    assert len(set(values)) == len(values) == 12
    assert len({float(value) for _ in range(2) for value in noisy.cache().repeat(2)}) == 1


def test_layers_with_one_seed_change_an_image_and_its_mask_alike():
    images = np.random.default_rng(0).random((16, 2, 2, 1), "float32")
    first, second = (keras.layers.RandomFlip("horizontal", seed=42) for _ in range(2))
    pairs = list(Dataset.from_tensor_slices((images, images)).map(lambda x, y: (first(x), second(y)), 2))
    np.testing.assert_array_equal(*zip(*pairs, strict=True))
    assert 0 < sum(np.array_equal(pair[0], image) for pair, image in zip(pairs, images, strict=True)) < 16


@pytest.mark.parametrize("name", ["numpy", "a generator", "a layer"])
def test_a_resumed_pass_has_its_draws_without_a_seed(name):
    def make():
        once = DRAWERS[name]()
        return Dataset.range(9).map(lambda _: once(), 3).cache().map(lambda x: x + once(), 2).shuffle(4).prefetch(2)

    saved, other = make(), make()
    next(elements := iter(saved))
    other.set_state(through_json(saved.get_state()))
    np.testing.assert_equal([list(other), list(other)], [list(elements), list(saved)])


def test_a_look_before_a_resume_leaves_nothing_in_a_cache_and_inner_shuffles_resume():
    def make():
        parts = [Dataset.range(20).shuffle(20), Dataset.range(20, 40).shuffle(20)]
        cached = Dataset.range(40).shuffle(40).map(lambda x: x + np.random.rand()).cache().shuffle(40)
        return Dataset.zip(cached, Dataset.range(2).interleave(parts.__getitem__))

    saved, other = make(), make()
    first, _ = list(saved), list(other.take(30))
    other.set_state(through_json(saved.get_state()))
    assert (second := list(other)) == list(saved)
    assert [own[1] for own in first] != [own[1] for own in second]


@pytest.mark.every_count
def test_a_process_that_dies_is_an_error_even_where_errors_are_ignored():
    dataset = Dataset.range(3).map(lambda row: os._exit(3) if row else row, 1, use_multiprocessing=True)
    with pytest.raises(instep.InputError, match="has ended"):
        list(dataset.ignore_errors())


def test_a_function_without_parallel_calls_runs_alone():
    inside, most = [], []

    def careful(row):
        inside.append(threading.current_thread())
        time.sleep(0.002)
        most.append(len(inside))
        inside.pop()
        return row

    assert list(Dataset.range(12).map(careful).map(abs, 4)) == list(range(12))
    assert max(most) == 1


def test_processes_give_the_draws_of_threads_and_pass_errors_on():
    def make(**options):
        keras.utils.set_random_seed(0)
        own, layer = np.random.default_rng(5), keras.layers.GaussianNoise(1.0)

        def draw(row):
            values = (
                np.random.rand(200, 100) + random.random() + own.random() + float(layer(np.zeros(1), training=True)[0])
            )
            return values, os.getpid(), 6 // (9 - int(row))

        return Dataset.range(10).map(draw, 2, **options).batch(3)

    in_processes = iter(make(use_multiprocessing=True))
    found = [next(in_processes) for _ in range(3)]
    np.testing.assert_equal([own[0] for own in found], [own[0] for own in make().take(3)])
    assert os.getpid() not in np.ravel([own[1] for own in found])
    with pytest.raises(ZeroDivisionError):
        next(in_processes)
    lock = threading.Lock()
    with pytest.raises(instep.InputError, match="cannot be sent to another process"):
        list(Dataset.range(2).map(lambda _: lock.locked(), 1, use_multiprocessing=True))
