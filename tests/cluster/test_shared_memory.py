"""Workers on one machine sum through shared memory."""

import sys
from unittest import mock

import instep
from instep import testing
from instep.cluster import job
from instep.cluster.nameless import nameless_file
from instep.cluster.shared_memory import SharedMemory
from instep.engine.kernels import sums
from instep.testing import strategies as named

import keras
import numpy as np
import pytest
from helpers import assert_same
from scenarios.parts import normal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
CLUSTERS = [named.multi_worker_2x1, named.multi_worker_2x2, named.multi_worker_4x1]


def uses():
    memory = job.shared_memory()
    return sum(int(memory._block(memory._rank, *place)[0][0]) for place in memory._own)


@testing.generate(testing.combine(strategy=CLUSTERS))
@pytest.mark.every_count(cases="multi_worker_2x2")
def test_large_sums_take_it_and_exports_do_not(strategy):
    count, before = strategy.num_replicas_in_sync, uses()
    x = normal(count, 9000)
    x[0, :3], x[1, :3] = [np.inf, np.nan, 3e38], [-np.inf, 1, 3e38]
    batch = next(iter(strategy.distribute_dataset([x])))

    def replica(x):
        return instep.get_replica_context().all_reduce("sum", [x[0], x[0, :0], x[0, 5], x.reshape(90, 100).T])

    step = instep.function(lambda batch: strategy.local_results(strategy.run(replica, (batch,)))[0])
    with np.errstate(all="ignore"):
        total = sum(x)
    for _ in range(5):
        for actual, expected in zip(step(batch), [total, total[:0], total[5], total.reshape(90, 100).T], strict=True):
            np.testing.assert_array_equal(actual, expected)
    assert uses() - before == 5 * count // strategy.num_workers
    assert sums.LEAVE not in step.export("cuda", batch).mlir_module()


@testing.generate(testing.combine(strategy=CLUSTERS[:1]))
def test_fit_gives_the_numbers_of_one_device(strategy):
    def trained(strategy):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(100)])
        model.compile("adam", "mse")
        (instep.distribute(model, strategy) if strategy else model).fit(x, x, 4, shuffle=False, verbose=0)
        return model.get_weights()

    x, before = normal(15, 100), uses()
    assert_same(trained(strategy), trained(None))
    assert uses() - before == 4


@testing.generate(testing.combine(strategy=CLUSTERS[::2]))
@mock.patch.object(sums, "_MOST_VALUES", 4000)
def test_a_large_sum_goes_in_rounds(strategy):
    x, before = normal(strategy.num_replicas_in_sync, 9000), uses()

    def replica(x):
        return instep.get_replica_context().all_reduce("sum", [x[0, :10], x[0], x[0, :5000]]), x

    step = instep.function(lambda batch: strategy.run(replica, (batch,)))
    totals, kept = step(next(iter(strategy.distribute_dataset([x]))))
    assert_same([strategy.local_results(own)[0] for own in totals], [x.sum(0)[:size] for size in (10, 9000, 5000)])
    np.testing.assert_array_equal(strategy.gather(kept, 0), x)
    assert uses() - before == 4


def test_a_block_is_reused_only_when_all_have_read_it():
    files = [nameless_file("test") for _ in range(2)]
    writer, reader = SharedMemory(files, 0), SharedMemory(files, 1)
    first, room = writer.take(5000, readers=2)
    room[:] = 7
    with writer.reading([first], 0):
        second, room = writer.take(5000, readers=2)
    room[:] = 8
    assert writer.take(5000, readers=2)[0].start not in (first.start, second.start)
    with reader.reading([first, second], 1) as blocks:
        assert [set(block[:5000].tolist()) for block in blocks] == [{7}, {8}]
    assert writer.take(10, readers=2)[0].start == first.start
    with pytest.raises(instep.ClusterError, match="still being read"), reader.reading([first], 1):
        pass
