"""Workers and servers that die or stick."""

import os
import signal
import time
from pathlib import Path

import instep

import numpy as np
import psutil
import pytest
from helpers import assert_same
from training.parts import X, Y, backup, compiled, outcome

from .parts import KillAt, await_workers, is_first_time, pids


@pytest.mark.parametrize(
    "fault", ["dies", *(pytest.param(own, marks=pytest.mark.every_count) for own in ("freezes", "sleeps"))]
)
def test_a_call_that_is_retried_counts_once(strategy, coordinator, fault):
    await_workers(strategy)
    strategy._pool.scheduler._timeout = 30 if fault == "dies" else 3
    count, mark, before = instep.Variable(np.zeros(6, "int32")), Path("mark").resolve(), pids(strategy, "worker")
    add = instep.function(lambda: count.assign_add(1))

    def call():
        add(), add()  # The second needs the first, which therefore reaches the servers before the fault.
        if is_first_time(mark):
            time.sleep(999) if fault == "sleeps" else os.kill(os.getpid(), 9 if fault == "dies" else signal.SIGSTOP)
        add()

    for _ in range(5):
        coordinator.schedule(call)
    coordinator.join()
    assert count.numpy().tolist() == [15] * 6
    await_workers(strategy)
    assert len(set(pids(strategy, "worker")) - set(before)) == 1


@pytest.mark.every_count
@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_each_row_counts_once_and_in_order_when_a_worker_dies(strategy, method):
    await_workers(strategy)
    living = next(filter(psutil.pid_exists, pids(strategy, "worker")))  # An idle worker's death shows at its next call.
    data, kill = (X, Y)[: 1 + (method == "evaluate")], KillAt(5, living)
    found = getattr(compiled(strategy), method)(*data, batch_size=1, verbose=0, callbacks=[kill])
    assert_same(found, getattr(compiled(), method)(*data, batch_size=1, verbose=0))


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.every_count)])
def test_fit_goes_back_to_its_checkpoint_when_a_server_dies(in_order, step):
    stock, model = compiled(), compiled(in_order)
    stock.fit(X[:20], Y[:20], 4, 3, verbose=0, shuffle=False)
    kill = KillAt(step, pids(in_order, "ps")[1])
    model.fit(X[:20], Y[:20], 4, 3, verbose=0, shuffle=False, callbacks=[kill, backup(4)])
    assert kill.left < 0
    assert_same(outcome(model), outcome(stock))


@pytest.mark.every_count
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_custom_loop_hears_of_a_lost_server_and_restores(strategy, coordinator, number):
    count = instep.Variable(np.zeros(6, "int32"))
    add = instep.function(lambda: count.assign_add(1))
    with instep.Checkpoint("state", count=count) as checkpoint:
        coordinator.schedule(add).fetch()
        checkpoint.save(1)
        coordinator.schedule(add).fetch()
        await_workers(strategy)
        strategy._pool.scheduler._timeout = 3
        os.kill(pids(strategy, "ps")[0], number)
        with pytest.raises(instep.UnavailableError, match="Restore a checkpoint"):
            coordinator.schedule(add)
            coordinator.join()
        with pytest.raises(instep.UnavailableError, match="was lost"):
            count.numpy()
        assert checkpoint.restore() == 1
        coordinator.schedule(add)
        coordinator.join()
    assert count.numpy().tolist() == [2] * 6


@pytest.mark.every_count
def test_without_a_checkpoint_fit_says_so_and_after_fit_nothing_is_lost(strategy):
    with pytest.raises(instep.UnavailableError, match="BackupAndRestore"):
        compiled(strategy).fit(X, Y, 4, 500, verbose=0, callbacks=[KillAt(3, pids(strategy, "ps")[0])])
    model, stock = compiled(strategy), compiled()
    model.fit(X, Y, 4, verbose=0)
    os.kill(pids(strategy, "ps")[0], signal.SIGKILL)
    stock.set_weights(model.get_weights())
    assert_same(model.predict(X, verbose=0), stock.predict(X, verbose=0))


@pytest.mark.every_count
def test_a_function_that_kills_every_worker_fails(coordinator):
    coordinator.schedule(os._exit, (1,))
    with pytest.raises(instep.ClusterError, match="has cost 8 workers"):
        coordinator.join()
