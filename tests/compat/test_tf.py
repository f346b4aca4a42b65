"""`instep.tf`."""

import instep
from instep import tf

import jax
import keras
import numpy as np
import pytest


def test_tensorflows_places_hold_insteps_names():
    assert tf.distribute.MirroredStrategy is instep.MirroredStrategy
    assert tf.nn.compute_average_loss is instep.compute_average_loss
    assert tf.data.Dataset is instep.data.Dataset and tf.data.experimental.AUTOTUNE == -1
    assert [device.device_type for device in tf.config.list_physical_devices("CPU")] == ["CPU"]
    assert instep.__version__ in tf.__version__


@pytest.mark.parametrize(
    ("path", "repair"),
    [
        ("GradientTape", "value_and_grad"),
        ("train.latest_checkpoint", "instep.Checkpoint"),
        ("nn.relu", "keras.ops"),
        ("config.experimental.set_memory_growth", "PREALLOCATE"),
    ],
)
def test_a_missing_name_says_what_to_use(path, repair):
    with pytest.raises(AttributeError, match=repair):
        eval(f"tf.{path}")


def test_cast_serves_a_dataset_and_a_step():
    (scaled,) = tf.data.Dataset.from_tensors(np.uint8([51, 255])).map(lambda x: tf.cast(x, tf.float32) / 255)
    assert (type(scaled), scaled.dtype, scaled.tolist()) == (np.ndarray, "float32", pytest.approx([0.2, 1]))
    assert jax.jit(lambda x: tf.cast(x, tf.int32))(np.float32([1.7, -1.7])).tolist() == [1, -1]


def test_the_seed_and_the_reductions_are_those_of_keras():
    tf.random.set_seed(5)
    assert np.random.random() == np.random.RandomState(5).random()
    per_row = keras.losses.MeanAbsoluteError(reduction=tf.keras.losses.Reduction.NONE)
    assert per_row(np.zeros((2, 1)), np.float32([[1], [3]])).tolist() == [1, 3]


def test_options_that_a_dataset_does_not_meet_raise():
    options, policies, numbers = tf.data.Options(), tf.data.experimental.AutoShardPolicy, tf.data.Dataset.range(3)
    options.experimental_distribute.auto_shard_policy = policies.DATA
    assert list(numbers.with_options(options)) == [0, 1, 2]
    options.experimental_distribute.auto_shard_policy = policies.OFF
    with pytest.raises(ValueError, match="distribute_datasets_from_function"):
        numbers.with_options(options)
    with pytest.raises(AttributeError, match="threading"):
        options.threading = None
