"""Row count, batch size and replica count never change the result."""

import instep

import keras
import numpy as np
from helpers import assert_same, mirrored
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scenarios.parts import Stage, exercised, table


@settings(derandomize=True, max_examples=6, deadline=None, database=None)
@given(rows=st.integers(1, 40), batch=st.integers(1, 17), replicas=st.integers(2, 4))
@example(rows=9, batch=8, replicas=4)
@example(rows=3, batch=16, replicas=4)
def test_fit_evaluate_and_predict_match_stock_keras(rows, batch, replicas):
    def result(strategy):
        keras.utils.set_random_seed(rows)
        layers = keras.layers
        stack = [layers.Dense(4, use_bias=False), layers.BatchNormalization(epsilon=0.1), layers.Dropout(0.25)]
        model = Stage(strategy, None).compiled(keras.Input((3,)), *stack, layers.Dense(2), optimizer="sgd")
        return exercised(model, *table(rows), batch, sample_weight=np.linspace(0.5, 1.5, rows), epochs=1)

    assert_same(result(mirrored(replicas)), result(None))


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(rows=st.integers(1, 60), batch=st.integers(1, 20), buffer=st.integers(1, 80))
def test_a_shuffled_dataset_gives_each_row_once(rows, batch, buffer):
    batches = list(instep.data.Dataset.from_tensor_slices(np.arange(rows)).shuffle(buffer, seed=rows).batch(batch))
    assert sorted(np.concatenate(batches)) == list(range(rows))
    assert [len(piece) for piece in batches[:-1]] == [batch] * ((rows - 1) // batch)
