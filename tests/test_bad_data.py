"""Data that cannot be trained on is refused with what was expected and what came, and the model survives."""

from instep.data import Dataset

import grain
import numpy as np
import pytest
from helpers import assert_same, mirrored
from scenarios.parts import Stage, table

X, Y = table(8)
ROWS = Dataset.from_tensor_slices((X, Y))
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


def test_validation_data_is_checked_before_any_training():
    model = Stage(mirrored(2), None).compiled()
    with pytest.raises(ValueError, match=r"endless.*validation_steps"):
        model.fit(X, Y, validation_data=ROWS.batch(4).repeat(), verbose=0)
    with pytest.raises(ValueError, match=r"(?s)8.*5"):
        model.fit(X, Y, validation_data=(X, Y[:5]), verbose=0)
    assert int(model.optimizer.iterations.value) == 0
