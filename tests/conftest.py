import collections
import contextlib
import gc
import importlib.metadata
import os
import re
import secrets
import tempfile

import instep
from instep import testing
from instep.testing import strategies as named

import object_stores
import pytest

if "cuda" in os.environ.setdefault("JAX_PLATFORMS", "cpu"):
    # Several processes share a card, and its default of TF32 would round far more than the tests allow.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_DEFAULT_MATMUL_PRECISION="highest")
elif os.environ.get("QUICK_COMPILER"):
    # The models are tiny, so this nearly halves a test's time. `make test` checks the same numbers without it.
    os.environ.update(JAX_DISABLE_MOST_OPTIMIZATIONS="1", XLA_FLAGS="--xla_cpu_parallel_codegen_split_count=1")
    if importlib.metadata.version("jax").startswith("0.10."):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ.pop("TF_CONFIG", None)
_nowhere = object_stores.seal(os.environ)
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["INSTEP_KEY"] = secrets.token_hex(32)  # The user's own is neither read nor made.
    os.environ["INSTEP_CACHE_DIR"] = (_programs := tempfile.TemporaryDirectory(prefix="instep-programs-")).name
instep.set_logical_cpus(4)
gc.set_threshold(50_000)  # Tracing makes many objects, and each full collection walks all of JAX and Keras.


def pytest_addoption(parser):
    parser.addoption(
        "--every-count", action="store_true", help="Run each test on all of its replica and worker counts."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A case that waits for --every-count shows as skipped. Only its own mark may leave out a whole test."""
    if config.getoption("--every-count"):
        return
    kept = collections.defaultdict(list)
    for item in items:
        kept[item.path, item.originalname].append(is_marked(item) or not is_a_further_count(item))
        if is_marked(item) or is_a_further_count(item):
            item.add_marker(pytest.mark.skip(reason="`make test-all` runs it"))
    is_whole_run = not any("::" in argument for argument in config.args)
    if is_whole_run and (dropped := [name for (_, name), own in kept.items() if not any(own)]):
        raise pytest.UsageError(f"No case of {dropped} would run. Keep one, or mark the whole test every_count.")


def is_marked(item):
    return any(mark.name == "every_count" and not mark.kwargs for mark in getattr(item.function, "pytestmark", ()))


def is_a_further_count(item):
    """Four replicas on workers cost minutes on two cores, most of all eagerly."""
    if (call := getattr(item, "callspec", None)) is None:
        return False
    strategy, is_eager = call.params.get("strategy"), call.params.get("mode") is testing.eager
    is_large = strategy is named.multi_worker_4x1 or (strategy is named.multi_worker_2x2 and is_eager)
    patterns = [mark.kwargs["cases"] for mark in item.iter_markers("every_count") if mark.kwargs]
    is_further = is_large or any(re.match(pattern, call.id) for pattern in patterns)
    return is_further or any(mark.name == "every_count" for mark in call.marks)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def s3_server():
    if not object_stores.program("weed"):
        pytest.skip("It needs SeaweedFS, which .ci/run installs.")
    pytest.importorskip("s3fs", reason="It needs the extra s3.")
    with contextlib.closing(object_stores.SeaweedFS()) as server:
        yield server


@pytest.fixture(scope="session")
def gs_server():
    pytest.importorskip("gcp_storage_emulator", reason="It needs gcp-storage-emulator, from the extra dev.")
    with contextlib.closing(object_stores.GoogleEmulator()) as server:
        yield server


def place_in(server, monkeypatch):
    place = object_stores.Place(server)
    for name, value in place.environment.items():
        monkeypatch.setenv(name, value)
    with contextlib.closing(place.proxy):
        yield place


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty folder, `s3.url`, which this process and its children can use."""
    yield from place_in(s3_server, monkeypatch)


@pytest.fixture
def gs(gs_server, monkeypatch):
    yield from place_in(gs_server, monkeypatch)


@pytest.fixture(params=["s3", "gs"])
def bucket(request):
    """Each of the two in turn."""
    return request.getfixturevalue(request.param)
