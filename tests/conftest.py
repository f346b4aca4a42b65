import os

import instep
from instep import testing
from instep.testing import strategies as named

import pytest

# Tests run on the CPU. Their models are tiny, so compiling quickly matters more than running quickly.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.pop("TF_CONFIG", None)
instep.set_logical_cpus(4)


def pytest_addoption(parser):
    parser.addoption(
        "--every-count", action="store_true", help="Run each test on all of its replica and worker counts."
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-count"):
        config.hook.pytest_deselected(items=list(filter(is_a_further_count, items)))
        items[:] = [item for item in items if not is_a_further_count(item)]


def is_a_further_count(item):
    """Four replicas on workers cost minutes on two cores, most of all eagerly."""
    params = getattr(getattr(item, "callspec", None), "params", {})
    strategy, is_eager = params.get("strategy"), params.get("mode") is testing.eager
    is_large = strategy is named.multi_worker_4x1 or (strategy is named.multi_worker_2x2 and is_eager)
    return is_large or item.get_closest_marker("every_count") is not None


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
