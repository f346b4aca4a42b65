"""`instep.data.Dataset` has tf.data's meanings."""

import collections
import threading

from instep.data import AUTOTUNE, INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Dataset

import keras
import numpy as np
import pytest

SOURCES = {
    "range": lambda: Dataset.range(7),
    "slices": lambda: Dataset.from_tensor_slices(np.arange(7)),
    "generator": lambda: Dataset.from_generator(range, args=(7,)),
}
PIPELINES = {
    "map": (lambda d: d.map(lambda n: n * n, num_parallel_calls=AUTOTUNE), [0, 1, 4, 9, 16, 25, 36]),
    "filter": (lambda d: d.filter(lambda n: n % 3 == 0), [0, 3, 6]),
    "batch": (lambda d: d.batch(3), [[0, 1, 2], [3, 4, 5], [6]]),
    "whole batches": (lambda d: d.batch(3, drop_remainder=True), [[0, 1, 2], [3, 4, 5]]),
    "batch twice": (lambda d: d.take(4).batch(2).batch(2), [[[0, 1], [2, 3]]]),
    "batch across rounds": (lambda d: d.take(3).repeat(2).batch(4), [[0, 1, 2, 0], [1, 2]]),
    "endless": (lambda d: d.skip(5).repeat().take(5), [5, 6, 5, 6, 5]),
    "nothing for ever": (lambda d: d.skip(9).repeat(), []),
    "shard": (lambda d: d.shard(3, 1), [1, 4]),
    "all and none": (lambda d: d.take(-1).skip(-1), []),
    "a buffer of one": (lambda d: d.shuffle(1).cache().prefetch(2), list(range(7))),
    "zip": (lambda d: Dataset.zip((d, d.skip(5))).map(lambda a, b: 10 * a + b), [5, 16]),
    "padded": (lambda d: d.take(3).map(np.arange).padded_batch(2, padding_values=-1), [[[-1], [0]], [[0, 1]]]),
    "padded to a size": (lambda d: d.take(2).map(np.ones).padded_batch(2, [3]), [[[0, 0, 0], [1, 0, 0]]]),
}


def listed(dataset):
    return [element.tolist() for element in dataset]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_each_pass_gives_the_expected_elements(source, pipeline):
    build, expected = PIPELINES[pipeline]
    dataset = build(SOURCES[source]())
    assert listed(dataset) == listed(dataset) == expected
    if source != "generator" and pipeline != "filter":
        assert len(dataset) == len(expected)


def test_cardinality():
    assert Dataset.range(3).repeat().batch(2).cardinality() == INFINITE_CARDINALITY
    assert Dataset.range(3).filter(bool).cardinality() == UNKNOWN_CARDINALITY
    with pytest.raises(TypeError, match="infinite"):
        len(Dataset.from_tensors(1).repeat())


def test_nesting_and_types_are_kept():
    pair = collections.namedtuple("pair", "left right")
    source = ({"a": [[1, 2], [3, 4]], "b": [0.5, 1.5]}, pair(np.uint8([1, 2]), ["x", "y"]))
    features, (left, right) = batch = next(iter(Dataset.from_tensor_slices(source).batch(2)))
    assert (features["a"].dtype, features["b"].dtype, left.dtype) == (np.int32, np.float32, np.uint8)
    assert (features["a"].tolist(), right.tolist(), type(batch[1])) == ([[1, 2], [3, 4]], ["x", "y"], pair)


def test_shuffle_takes_a_buffer_size_and_changes_each_pass():
    dataset = Dataset.range(100).shuffle(10, seed=1)
    first, second = listed(dataset), listed(dataset)
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second
    assert all(value < place + 10 for place, value in enumerate(first))
    assert listed(Dataset.range(100).shuffle(10, seed=1)) == first
    rounds = listed(Dataset.range(50).shuffle(50).repeat(2))
    assert rounds[:50] != rounds[50:]
    fixed = Dataset.range(50).shuffle(50, reshuffle_each_iteration=False)
    assert listed(fixed) == listed(fixed) != list(range(50))


def test_shuffle_obeys_the_keras_seed():
    orders = []
    for seed in (1, 1, 2):
        keras.utils.set_random_seed(seed)
        orders.append(listed(Dataset.range(30).shuffle(30)))
    assert orders[0] == orders[1] != orders[2]


def test_cache_makes_each_element_once():
    calls = []
    dataset = Dataset.range(4).map(lambda n: calls.append(n) or n).cache()
    assert listed(dataset.take(1)) == [0]
    assert listed(dataset) == listed(dataset) == [0, 1, 2, 3]
    assert calls == [0, 1, 2, 3]


def test_prefetch_works_in_another_thread_and_passes_errors_on():
    threads = set()

    def note(n):
        threads.add(threading.current_thread())
        return 6 // (2 - int(n))

    elements = iter(Dataset.range(5).map(note).prefetch(AUTOTUNE))
    assert [next(elements), next(elements)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(elements)
    assert threading.current_thread() not in threads


def test_element_spec_and_reduce():
    dataset = Dataset.from_tensor_slices({"x": np.ones((5, 3), "uint8"), "name": list("abcde")}).shuffle(5, 1).batch(2)
    assert [(own.shape, own.dtype.kind) for own in dataset.element_spec.values()] == [((None, 3), "u"), ((None,), "U")]
    assert dataset.reduce(0, lambda total, batch: total + int(batch["x"].sum())) == 15
    assert dataset.unbatch().element_spec["x"].shape == (3,)


def test_ignore_errors_leaves_out_what_a_function_fails_on():
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert listed(Dataset.range(4).map(lambda n: 6 // (int(n) - 1), 2).ignore_errors(True)) == [-6, 6, 3]


def test_ignore_errors_reaches_through_the_stages_before_it():
    risky = Dataset.range(4).map(lambda n: 6 // (int(n) - 1))
    assert listed(risky.filter(lambda n: n > 0).ignore_errors()) == [6, 3]
    assert listed(risky.flat_map(lambda n: Dataset.from_tensors(n)).ignore_errors()) == [-6, 6, 3]


def test_arrays_that_are_changed_in_place_spoil_nothing():
    def refilled():
        row = np.zeros(1)
        for row[0] in range(3):
            yield row

    assert listed(Dataset.from_generator(refilled).map(np.sum).batch(3)) == [[0, 1, 2]]
    for source in (Dataset.from_source, Dataset.from_tensor_slices):
        halved = source(np.full((1, 1), 8.0)).map(lambda row: np.divide(row, 2, out=row))
        assert listed(halved.repeat(2)) == [[4], [4]]


def test_a_source_is_read_by_its_index():
    source = collections.UserList({"x": [n, n], "name": str(n)} for n in range(5))
    batches = list(Dataset.from_source(source, 2).skip(1).batch(3))
    assert [(own["x"][:, 0].tolist(), own["name"].tolist()) for own in batches] == [
        ([1, 2, 3], list("123")),
        ([4], ["4"]),
    ]


def test_samples_follow_the_weights_until_a_dataset_ends():
    zeros, ones = Dataset.range(1).repeat(), Dataset.range(1, 2).repeat(900)
    mixed = Dataset.sample_from_datasets([zeros, ones], [0.7, 0.3], seed=1)
    assert mixed.cardinality() == INFINITE_CARDINALITY
    assert np.mean(first := listed(mixed.take(2000))) == pytest.approx(0.3, abs=0.03)
    assert listed(mixed.take(2000)) == first and sum(listed(mixed.take(5000))) == 900
    ending = listed(Dataset.sample_from_datasets([zeros, ones], [0.7, 0.3], 1, stop_on_empty_dataset=True))
    assert (sum(ending), len(ending)) == (900, pytest.approx(3000, rel=0.1))


def test_a_method_that_is_missing_names_what_to_use():
    with pytest.raises(AttributeError, match=r"has no ragged_batch\. Use padded_batch"):
        Dataset.range(3).ragged_batch(2)


def test_an_output_signature_sets_types_and_checks_shapes():
    dataset = Dataset.from_generator(lambda: [[1, 2], [3]], output_signature=keras.KerasTensor((2,), "float16"))
    elements = iter(dataset)
    assert next(elements).dtype == np.float16
    with pytest.raises(ValueError, match=r"gave shape \(1,\).*says \(2,\)"):
        next(elements)


def test_a_model_outside_any_scope_takes_a_dataset():
    model = keras.Sequential([keras.layers.Rescaling(2.0)])
    np.testing.assert_array_equal(model.predict(Dataset.range(5).batch(2), verbose=0), [0, 2, 4, 6, 8])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Dataset.from_tensor_slices((np.ones(2), np.ones(3))), "same number of rows"),
        (lambda: list(Dataset.from_tensor_slices([[1], [2, 3]]).batch(2)), "padded_batch"),
        (lambda: Dataset.from_generator(iter([1])), "the function itself"),
        (lambda: list(Dataset.from_source([{"a": None}, {"a": 1}]).batch(2)), "None in some rows"),
        (lambda: list(Dataset.from_source([{"a": 1}, {"a": None}]).batch(2)), "None in some rows"),
        (lambda: Dataset.range(3).batch(0), "batch_size is 0"),
        (lambda: Dataset.range(3).shard(2, 2), "from 0"),
        (lambda: list(Dataset.range(3).map(np.ones).batch(2)), "padded_batch"),
        (lambda: list(Dataset.range(3).map(np.ones).padded_batch(3, [1])), "Correct padded_shapes"),
    ],
)
def test_a_mistake_names_its_repair(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
