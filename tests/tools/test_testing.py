"""`instep.testing`, as a user's own suite meets it."""

import os
import sys
import time

import instep
from instep import testing

import psutil
import pytest
from helpers import run, script


def test_combinations():
    assert testing.combine(a=[1, 2], b=(3, 4)) == [{"a": 1, "b": (3, 4)}, {"a": 2, "b": (3, 4)}]
    assert testing.times(testing.combine(a=[1, 2]), testing.combine(b=3)) == [{"a": 1, "b": 3}, {"a": 2, "b": 3}]
    with pytest.raises(ValueError, match="twice"):
        testing.times(testing.combine(a=1), testing.combine(a=2))
    with pytest.raises(ValueError, match="no parameter a"):
        testing.generate(testing.combine(a=1))(lambda b: None)


@pytest.mark.xdist_group("workers_2x1")
def test_run_workers_reuses_processes_and_reports_each_ones_outcome(capsys):
    def identify(greeting):
        print(greeting)
        return os.getpid(), instep.create_strategy().cluster_resolver.task_id

    first = testing.run_workers(identify, 2, args=["hello"])
    assert first == testing.run_workers(identify, 2, kwargs={"greeting": "again"})
    assert [task for _, task in first] == [0, 1]
    assert "[worker 1] hello\n" in capsys.readouterr().out

    def fail_and_hang():
        if instep.create_strategy().is_chief:
            raise KeyError("mine")
        time.sleep(600)

    failed, late = testing.run_workers(fail_and_hang, 2, timeout=2)
    assert (failed.error_type, late.error_type) == ("KeyError", "TimeoutError")
    assert "in fail_and_hang" in failed.traceback
    assert not any(psutil.pid_exists(pid) for pid, _ in first)


def test_a_users_suite_runs_under_the_plugin():
    program = """
        from instep import testing
        from instep.testing import strategies

        three = [strategies.mirrored_3, strategies.multi_worker_2x1, strategies.tpu]

        @testing.generate(testing.combine(strategy=three))
        def test_three(strategy, tmp_path):
            assert tmp_path.is_dir() and strategy.num_replicas_in_sync == 3
    """
    command = [sys.executable, "-m", "pytest", "-rA", "--import-mode=importlib", script(program, name="test_mine.py")]
    output = run(command, code=1).stdout
    assert "PASSED test_mine.py::test_three[mirrored_3]" in output
    assert "FAILED test_mine.py::test_three[multi_worker_2x1]" in output and "2 == 3" in output
    assert "tpu needs a TPU" in output


def test_the_plugin_loads_without_jax():
    run(
        [
            sys.executable,
            "-c",
            "import sys, instep.tools.testing.plugin; assert not {'jax', 'keras'} & set(sys.modules)",
        ]
    )
