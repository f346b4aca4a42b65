"""The examples and the tutorials run, print the same however they are spread, and pass `instep verify`."""

import difflib
import importlib.util
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import INSTEP, launch, run

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
TUTORIALS = sorted(path.stem.removesuffix("_tensorflow") for path in EXAMPLES.glob("tutorials/*_tensorflow.py"))


@pytest.mark.every_count
@pytest.mark.parametrize("name", ["keras_fit.py", "custom_loop.py", "resumable.py"])
def test_an_example_prints_the_same_on_one_device_and_three_workers(name):
    alone, together = run([sys.executable, EXAMPLES / name]), launch(3, EXAMPLES / name)
    loss, accuracy = figures(alone.stdout)
    assert accuracy > 0.8
    assert figures(together.stdout) == pytest.approx([loss, accuracy], abs=0.002)


@pytest.mark.every_count
@pytest.mark.parametrize(("name", "folder"), [("optax_loop.py", "optax-run"), ("flax_nnx.py", "nnx-run")])
def test_a_plain_jax_example_prints_the_same_alone_and_resumed_on_three_workers(name, folder):
    pytest.importorskip("flax")
    alone = float(run([sys.executable, EXAMPLES / name]).stdout.split()[-1])
    for step in (9, 10):
        shutil.rmtree(f"{folder}/step-{step}")
    assert float(launch(3, EXAMPLES / name).stdout.split()[-1]) == pytest.approx(alone, abs=0.002)
    assert alone < 0.2


def figures(text):
    return [float(number) for number in re.search(r"loss ([\d.]+), accuracy ([\d.]+)", text).groups()]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.every_count] * (n != "custom_loop")) for n in TUTORIALS]
)
def test_a_tutorial_learns(name, monkeypatch):
    path = EXAMPLES / "tutorials" / f"{name}.py"
    if name.startswith("multi_worker"):
        done = launch(2, path)
    elif name == "parameter_servers":
        done = launch(2, "--ps", 2, path)
    else:
        monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
        done = run([sys.executable, path])
    assert float(re.findall(r"accuracy ([\d.]+)", done.stdout)[-1]) > 0.9 and not done.stderr


@pytest.mark.parametrize("name", TUTORIALS)
def test_the_migration_page_counts_the_changed_lines(name):
    before, after = (
        list(filter(None, (EXAMPLES / "tutorials" / f"{name}{end}.py").read_text().splitlines()))
        for end in ("_tensorflow", "")
    )
    changes = difflib.SequenceMatcher(None, *(sorted(own, key="import bars".__eq__) for own in (before, after)))
    count = sum(max(b - a, d - c) for kind, a, b, c, d in changes.get_opcodes() if kind != "equal")
    assert re.search(rf"/{name}\.py\).*\| {count} of {len(before)} \|", (ROOT / "docs/migration.md").read_text()), count


@pytest.mark.every_count
@pytest.mark.parametrize(
    "path",
    [
        *sorted(EXAMPLES.glob("*.py")),
        *(EXAMPLES / "tutorials" / f"{n}.py" for n in TUTORIALS if n != "parameter_servers"),
    ],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_an_example_passes_verify(path):
    if "keras_hub" in path.read_text() and importlib.util.find_spec("keras_hub") is None:
        pytest.skip("keras-hub is not installed")
    flag = "--workers" if path.name.startswith(("multi_worker", "resumable")) else "--replicas"
    assert run([*INSTEP, "verify", flag, 2, path]).stdout.startswith("SAME")
