"""Every scenario gives what stock Keras gives, on local replicas and on worker processes."""

import functools
import itertools
import pickle
import sys
from pathlib import Path

import instep
from instep.cluster.resources import usable_gpus

import pytest
from helpers import assert_same, launch, mirrored, run
from scenarios.parts import Stage, scenarios_in
from scenarios.spreads import spread

TESTS = Path(__file__).parent
USUAL_WORKERS = {"inputs": 2, "models": 2, "callbacks": 3}


SHARDINGS = [*itertools.product(["optimizer", "parameters", "mesh"], [3, 4]), ("tensor", 4)]


def cases(counts, usual):
    """Each scenario with each count. Without --every-count, only `usual(group, position)` of them runs."""
    for group in USUAL_WORKERS:
        for (position, name), count in itertools.product(enumerate(scenarios_in(group)), counts):
            # A group's processes start once, so its tests stay on one pytest worker.
            marks = [pytest.mark.xdist_group(group)] + [pytest.mark.every_count] * (count != usual(group, position))
            yield pytest.param(group, name, count, id=f"{name}-{''.join(filter(str.isalnum, str(count)))}", marks=marks)


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    """A scenario's result on each worker. No workers means stock Keras."""

    @functools.cache
    def play_group(group, workers, kind):
        folder = tmp_path_factory.mktemp(group)
        if workers:
            main = folder / "main.py"
            main.write_text(f"import sys\nsys.path.insert(0, {str(TESTS)!r})\nimport scenarios.__main__\n")
            launch(workers, main, kind, group, folder)
        else:
            run([sys.executable, "-m", "scenarios", "stock", group, folder], cwd=TESTS)
        return [pickle.loads((folder / f"{worker}.pickle").read_bytes()) for worker in range(workers or 1)]

    def results(group, name, workers, kind="none"):
        found = [results[name] for results in play_group(group, workers, kind)]
        for result in found:
            if isinstance(result, Exception):
                raise result
        return found

    return results


@pytest.mark.parametrize(("group", "name", "replicas"), list(cases([1, 2, 3, 4], lambda _, n: (3, 4, 3, 4, 1)[n % 5])))
def test_replicas_match_stock_keras(played, tmp_path, group, name, replicas):
    result = Stage(mirrored(replicas), tmp_path).play(scenarios_in(group)[name])
    assert_same(result, played(group, name, 0)[0])


@pytest.mark.skipif(not usable_gpus(), reason="JAX has no GPU")
@pytest.mark.parametrize(("group", "name", "_"), list(cases(["all"], lambda *_: "all")))
def test_gpus_match_stock_keras(played, tmp_path, group, name, _):
    result = Stage(instep.MirroredStrategy(), tmp_path).play(scenarios_in(group)[name])
    assert_same(result, played(group, name, 0)[0])


@pytest.mark.parametrize(("group", "name", "workers"), list(cases([2, 3], lambda group, _: USUAL_WORKERS[group])))
def test_workers_match_stock_keras(played, group, name, workers):
    results = played(group, name, workers)
    for result in results:
        assert_same(result, played(group, name, 0)[0])
        assert_same(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("group", "name", "sharding"), list(cases(SHARDINGS, lambda group, n: group == "models" and SHARDINGS[n % 7]))
)
def test_sharded_state_matches_stock_keras(played, tmp_path, group, name, sharding):
    result = Stage(spread(*sharding), tmp_path).play(scenarios_in(group)[name])
    assert_same(result, played(group, name, 0)[0])


@pytest.mark.parametrize(
    ("group", "name", "kind"),
    list(cases(["optimizer", "parameters", "mesh", "tensor"], lambda group, _: group == "callbacks" and "parameters")),
)
def test_state_sharded_over_two_workers_matches_stock_keras(played, group, name, kind):
    results = played(group, name, 2, kind)
    assert_same(results[0], played(group, name, 0)[0])
    assert_same(results[1], results[0], rtol=0, atol=0)
