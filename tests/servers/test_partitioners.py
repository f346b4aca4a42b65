import instep
from instep.partitioners import FixedShardsPartitioner, MaxSizePartitioner, MinSizePartitioner
from instep.servers.partitions import partition_for

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("partitioner", "shards"),
    [  # What TensorFlow's give.
        (FixedShardsPartitioner(2), 2),
        (FixedShardsPartitioner(20), 10),
        (MinSizePartitioner(50, 8), 3),
        (MinSizePartitioner(4, 2), 2),
        (MinSizePartitioner(4, 99), 10),
        (MaxSizePartitioner(50), 3),
        (MaxSizePartitioner(30), 5),
        (MaxSizePartitioner(4), 10),
        (MaxSizePartitioner(4, 2), 2),
    ],
)
def test_the_shards_of_ten_rows_of_three(partitioner, shards):
    assert partitioner((10, 3), "float32") == [shards, 1]
    assert partitioner([3, 10], np.float32, axis=1) == [1, shards]


@pytest.mark.parametrize("kind", [FixedShardsPartitioner, MinSizePartitioner, MaxSizePartitioner])
@pytest.mark.parametrize("value", [0, -1, 2.5, True])
def test_a_limit_is_a_positive_whole_number(kind, value):
    with pytest.raises(ValueError, match="1 or more"):
        kind(value)


def test_shards_are_as_even_as_can_be_and_go_to_the_emptiest_servers():
    layout = partition_for("w", (10, 3), np.dtype("float32"), FixedShardsPartitioner(3), [50, 0, 90, 10])
    assert layout.shards == ((1, 0, 4), (3, 4, 7), (0, 7, 10))


@pytest.mark.parametrize("answer", [[1, 2], 2, [2], [0, 1]])
def test_only_the_first_dimension_is_split(answer):
    with pytest.raises(instep.InputError, match="only the first can be split"):
        partition_for("w", (10, 3), np.dtype("float32"), lambda shape, dtype: answer, [0, 0])
