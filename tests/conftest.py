import os

import instep

import pytest

# Tests run on the CPU. Their models are tiny, so compiling quickly matters more than running quickly.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ.pop("TF_CONFIG", None)
instep.set_logical_cpus(4)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
