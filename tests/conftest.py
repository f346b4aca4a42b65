import os

import instep

import pytest

# Tests run on the CPU. Their models are tiny, so compiling quickly matters more than running quickly.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.pop("TF_CONFIG", None)
instep.set_logical_cpus(4)


def pytest_addoption(parser):
    parser.addoption("--every-count", action="store_true", help="Play each scenario on every replica and worker count.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-count"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("every_count")])
        items[:] = [item for item in items if not item.get_closest_marker("every_count")]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
