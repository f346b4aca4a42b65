"""Data that cannot be trained on is refused with what was expected and what came, and the model survives."""

from instep.data import Dataset

import grain
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from scenarios.parts import Stage, table

X, Y = table(8)
ROWS = Dataset.from_tensor_slices((X, Y))
MASKED = np.ma.masked_equal(X, X[7, 2])
WIDE = np.arange(24).reshape(8, 3) + (2**31 - 23)
MISTAKES = {
    "unbatched": (lambda m: m.fit(ROWS), r"(?s)Expected shape \(None, 3\).*\(3,\)"),
    "unbatched scalars": (lambda m: m.predict(Dataset.range(4)), r"Expected a batch.*received.*batch\(32\)"),
    "wrong width": (lambda m: m.fit(np.ones((8, 4)), Y), r"(?s)expected.*3.*(received|found).*4"),
    "split of a dataset": (lambda m: m.fit(ROWS.batch(4), validation_split=0.5), "validation_split.*Dataset"),
    "weights beside a dataset": (lambda m: m.fit(ROWS.batch(4), sample_weight=X[:, 0]), "Expected sample_weight=None"),
    "targets beside a dataset": (lambda m: m.fit(ROWS.batch(4), Y), "Expected y=None"),
    "endless": (lambda m: m.fit(ROWS.batch(4).repeat()), "endless.*steps_per_epoch"),
    "endless Grain": (lambda m: m.evaluate(grain.MapDataset.source([(X, Y)]).repeat()), "endless"),
    "no rows": (lambda m: m.fit(X[:0], Y[:0]), "Expected at least 1 row.*received 0"),
    "no rows to predict": (lambda m: m.predict(X[:0]), "Expected at least 1 row"),
    "all filtered out": (lambda m: m.evaluate(ROWS.filter(lambda x, y: False).batch(4)), "Expected at least 1 row"),
    "an empty generator": (lambda m: m.fit(batch for batch in ()), "at least one batch. Received an empty"),
    "unequal counts": (lambda m: m.fit(X, Y[:5]), r"(?s)8.*5"),
    "a masked array": (lambda m: m.fit(MASKED, Y, batch_size=2), r"masked array with 1 masked.*filled"),
    "masked targets": (lambda m: m.evaluate(X, MASKED[:, 1:]), "masked array"),
    "a masked batch": (lambda m: m.train_on_batch(MASKED, Y), "masked array"),
    "masked slices": (lambda m: m.fit(Dataset.from_tensor_slices((MASKED, Y)).batch(2)), "masked array"),
    "masked by a map": (lambda m: m.fit(ROWS.batch(8).map(lambda x, y: (MASKED, y))), "masked array"),
    "masked by a generator": (lambda m: m.fit((MASKED, Y) for _ in range(3)), "masked array"),
    "wide ids": (lambda m: m.fit(WIDE, Y, batch_size=2, shuffle=False), r"holds 2147483648.*int32.*JAX_ENABLE_X64"),
    "wide slices": (lambda m: m.fit(Dataset.from_tensor_slices((WIDE, Y)).batch(2)), "holds 2147483648"),
    "wide ids from a generator": (lambda m: m.predict((-WIDE - 1,) for _ in range(3)), "holds -2147483649"),
    "wide ids in a batch": (lambda m: m.predict_on_batch(WIDE.astype("uint64") * 2), "holds 4294967296.*uint32"),
    "wide ids to validate": (lambda m: m.fit(X, Y, validation_data=(WIDE, Y)), "validation_data.*holds 2147483648"),
    "nothing to validate": (lambda m: m.fit(X, Y, validation_data=(X[:0], Y[:0])), "validation_data.*received 0 rows"),
    "text": (lambda m: m.predict(Dataset.from_tensors(np.full((2, 3), "a"))), "Expected numbers"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_bad_data_is_refused_and_the_model_goes_on(mistake):
    model = Stage(mirrored(2), None).compiled()
    call, message = MISTAKES[mistake]
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        call(model)
    assert_same(model.get_weights(), before, rtol=0, atol=0)
    assert model.train_on_batch(X, Y) > 0


def test_an_error_in_the_data_keeps_the_steps_before_it():
    def failing():
        yield from [(X, Y)] * 4
        raise OSError("disk gone")

    model = Stage(mirrored(2), None).compiled()
    with pytest.raises(OSError, match="disk gone"):
        model.fit(failing(), verbose=0)
    assert int(model.optimizer.iterations.value) == 4
    assert np.isfinite(model.predict(X, verbose=0)).all()


def test_the_widest_ids_that_fit_and_a_mask_that_hides_nothing_are_taken():
    with mirrored(2).scope():
        model = keras.Sequential([keras.Input((3,), dtype="int32"), keras.layers.Identity()])
    np.testing.assert_equal(model.predict(np.ma.array(WIDE - 1, mask=False), verbose=0), WIDE - 1)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("array", "message"), [(MASKED, "masked array"), (WIDE, "holds 2147483648")])
def test_a_distributed_dataset_refuses_values_that_would_change(array, message, replicas):
    strategy = mirrored(replicas)
    for batches in (
        strategy.distribute_dataset([array]),
        strategy.distribute_datasets_from_function(lambda _: [array]),
    ):
        with pytest.raises(ValueError, match=message):
            next(iter(batches))


@pytest.mark.parametrize("data", [ROWS.filter(lambda *_: False).batch(4), (batch for batch in ())])
def test_validation_data_that_turns_out_empty_is_named(data):
    with pytest.raises(ValueError, match=r"validation_data.*received 0 rows"):
        Stage(mirrored(2), None).compiled().fit(X, Y, validation_data=data, verbose=0)


def run_out(*element):
    return element if element and element[0][0] != X[5, 0] else next(iter(()))


@pytest.mark.parametrize(
    "dataset",
    [
        ROWS.map(run_out),
        ROWS.map(run_out, num_parallel_calls=2),
        ROWS.map(run_out).shuffle(3).prefetch(2),
        ROWS.filter(run_out),
        Dataset.zip(ROWS.map(run_out)).repeat(2),
        Dataset.from_generator(run_out),
    ],
    ids=["map", "threads", "prefetch", "filter", "zip", "generator"],
)
def test_a_functions_stop_iteration_does_not_pass_for_the_end_of_the_data(dataset):
    with pytest.raises(ValueError, match="run_out raised StopIteration"):
        Stage(mirrored(2), None).compiled().fit(dataset.batch(2), verbose=0)


def test_validation_data_is_checked_before_any_training():
    model = Stage(mirrored(2), None).compiled()
    with pytest.raises(ValueError, match=r"endless.*validation_steps"):
        model.fit(X, Y, validation_data=ROWS.batch(4).repeat(), verbose=0)
    with pytest.raises(ValueError, match=r"(?s)8.*5"):
        model.fit(X, Y, validation_data=(X, Y[:5]), verbose=0)
    assert int(model.optimizer.iterations.value) == 0
