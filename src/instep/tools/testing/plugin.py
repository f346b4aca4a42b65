"""The pytest plugin. It gives generated tests their logical CPUs, and runs those of one cluster together."""

from collections.abc import Sequence

import instep
from instep.tools.testing.combinations import needs_of
from instep.tools.testing.strategies import NamedStrategy
from instep.tools.testing.workers import stop_workers

import pytest


def _needs(item: pytest.Item) -> list[NamedStrategy]:
    return needs_of(getattr(getattr(item, "callspec", None), "params", {}))


def _cluster(item: pytest.Item) -> tuple[int, int]:
    return max(((s.workers, s.cpus) for s in _needs(item) if s.workers > 1), default=(0, 0))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Tests that share worker processes go last and together, so that those start once."""
    items.sort(key=_cluster)
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if _cluster(item)[0]:
                item.add_marker(pytest.mark.xdist_group("workers_{}x{}".format(*_cluster(item))))


def pytest_collection_finish(session: pytest.Session) -> None:
    """Split the CPU while that is still possible. A test that finds too few runs in a process of its own."""
    _reserve_cpus([strategy.cpus for item in session.items for strategy in _needs(item) if strategy.workers == 1])


def pytest_sessionfinish() -> None:
    stop_workers()


def _reserve_cpus(counts: Sequence[int]) -> None:
    if max(counts, default=1) > 1:
        from instep.base.adapters.jax_runtime import devices_are_in_use

        import jax

        if not devices_are_in_use() and jax.config.values["jax_num_cpu_devices"] < 1:
            instep.set_logical_cpus(max(counts))
