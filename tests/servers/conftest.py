"""One private Ray, with two workers and two servers, serves all tests of this folder that need no other."""

import contextlib
from pathlib import Path

import instep

import pytest

from .parts import cluster_of


def pytest_itemcollected(item):
    if "started" in item.fixturenames and item.path.parent == Path(__file__).parent:
        item.add_marker(pytest.mark.xdist_group("servers"))


@pytest.fixture(scope="package")
def started():
    import ray

    def split_long(shape, dtype):
        return instep.partitioners.FixedShardsPartitioner(3 if shape[0] > 4 else 1)(shape, dtype)

    strategy = instep.ParameterServerStrategy(cluster_of(2, 2), split_long)
    yield strategy
    strategy.shutdown()
    ray.shutdown()


@pytest.fixture
def strategy(started):
    yield started
    started._pool.scheduler.max_staleness, started._pool.scheduler._timeout = None, 30
    with contextlib.suppress(Exception):
        instep.coordinator.ClusterCoordinator(started).join()


@pytest.fixture
def in_order(strategy):
    """As with max_staleness=0."""
    strategy._pool.scheduler.max_staleness = 0
    return strategy


@pytest.fixture
def coordinator(strategy):
    return instep.coordinator.ClusterCoordinator(strategy)
