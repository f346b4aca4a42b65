"""Every scenario gives what stock Keras gives, on local replicas and on worker processes."""

import functools
import pickle
import sys
from pathlib import Path

import pytest
from helpers import assert_same, launch, mirrored, run
from scenarios.parts import Stage, scenarios_in

TESTS = Path(__file__).parent
# A group's processes start once, so its tests stay on one pytest worker.
CASES = [
    pytest.param(group, name, id=name, marks=pytest.mark.xdist_group(group))
    for group in ("inputs", "models", "callbacks")
    for name in scenarios_in(group)
]


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    """A scenario's result on each worker. No workers means stock Keras."""

    @functools.cache
    def play_group(group, workers):
        folder = tmp_path_factory.mktemp(group)
        if workers:
            main = folder / "main.py"
            main.write_text(f"import sys\nsys.path.insert(0, {str(TESTS)!r})\nimport scenarios.__main__\n")
            launch(workers, main, "workers", group, folder)
        else:
            run([sys.executable, "-m", "scenarios", "stock", group, folder], cwd=TESTS)
        return [pickle.loads((folder / f"{worker}.pickle").read_bytes()) for worker in range(workers or 1)]

    def results(group, name, workers):
        found = [results[name] for results in play_group(group, workers)]
        for result in found:
            if isinstance(result, Exception):
                raise result
        return found

    return results


@pytest.mark.parametrize("replicas", [1, 2, 3, 4])
@pytest.mark.parametrize(("group", "name"), CASES)
def test_replicas_match_stock_keras(played, tmp_path, group, name, replicas):
    result = Stage(mirrored(replicas), tmp_path).play(scenarios_in(group)[name])
    assert_same(result, played(group, name, 0)[0])


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize(("group", "name"), CASES)
def test_workers_match_stock_keras(played, group, name, workers):
    results = played(group, name, workers)
    for result in results:
        assert_same(result, played(group, name, 0)[0])
        assert_same(result, results[0], rtol=0, atol=0)
