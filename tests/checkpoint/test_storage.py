"""Checkpoints on the file systems of clusters, imitated: NFS, Lustre and mounted buckets. And in a deleted folder."""

import errno
import json
import os
import shutil
import threading
import time
from pathlib import Path

import instep
from instep import testing
from instep.checkpoint import arrays
from instep.cluster import lease
from instep.testing import strategies as named

import keras
import numpy as np
import pytest
from helpers import launch, run, script

ON_A_BUCKET = """
    import os, instep, keras, numpy as np

    strategy = instep.create_strategy(shard="parameters")
    with strategy.scope():
        layer = keras.layers.Dense(4)
        layer.build((6,))
    values = np.arange(24.0).reshape(6, 4)
    for name, state in (("sharded", {"layer": layer}), ("whole", {"array": np.zeros(10**6)})):
        with instep.Checkpoint(f"bucket/{name}", keep=2, **state) as checkpoint:
            for step in (1, 2, 3):
                layer.kernel.assign(values * step)
                state.get("array", np.zeros(1))[:] = step
                checkpoint.save(step)
            checkpoint.wait()
            if strategy.is_chief:
                os.unlink(f"bucket/{name}/step-3/checkpoint.json")
            assert checkpoint.restore() == 2
            assert np.all(state["array"] == 2 if "array" in state else layer.get_weights()[0] == values * 2)
            checkpoint.save(3)
    try:
        os.rename("bucket/whole", "bucket/other")
    except OSError as error:
        print(error.strerror)
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="The imitation of a bucket needs gcc.")
def test_a_mounted_bucket_needs_neither_renames_nor_locks():
    run(["gcc", "-shared", "-fPIC", "-w", Path(__file__).with_name("bucket.c"), "-o", "imitation.so", "-ldl"])
    done = launch(2, script(ON_A_BUCKET), env={**os.environ, "LD_PRELOAD": os.path.abspath("imitation.so")})
    assert done.stdout.count("Function not implemented") == 2
    for name in ("sharded", "whole"):
        assert sorted(os.listdir(f"bucket/{name}")) == ["step-2", "step-3", "step-3.1"]
    checkpoint = instep.Checkpoint("bucket/sharded", layer=keras.layers.Dense(4))
    assert (checkpoint.steps, checkpoint.restore()) == ([2, 3], 3)
    np.testing.assert_equal(checkpoint.layer.get_weights()[0], np.arange(24).reshape(6, 4) * 2)


def as_on_nfs(patch, is_refreshed_by_listing):
    """A name that was missing stays so, until this host makes it or opens the folder above."""
    missing, stock = set(), {name: getattr(os, name) for name in ("stat", "lstat", "listdir", "mkdir")}

    def look(name):
        def function(path, *args, **kwargs):
            own = Path(os.path.abspath(path)) if isinstance(path, str | Path) else Path("/")
            if missing.intersection([own, *own.parents]):
                raise FileNotFoundError(errno.ENOENT, "remembered", str(path))
            try:
                result = stock[name](path, *args, **kwargs)
            except FileNotFoundError:
                missing.add(next(p for p in [*own.parents[::-1], own] if not os.access(p, os.F_OK) or p == own))
                raise
            if name == "listdir" and is_refreshed_by_listing:
                missing.difference_update([known for known in missing if known.parent == own])
            return result

        return function

    def mkdir(path, *args, **kwargs):
        stock["mkdir"](path, *args, **kwargs)
        missing.discard(Path(os.path.abspath(path)))

    for name in ("stat", "lstat", "listdir"):
        patch.setattr(os, name, look(name))
    patch.setattr(os, "mkdir", mkdir)


def sharded_layer():
    with instep.MultiWorkerMirroredStrategy(shard="parameters").scope():
        layer = keras.layers.Dense(2, kernel_initializer="ones")
        layer.build((4,))
    return layer


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_a_new_folder_works_where_a_host_remembers_for_ever_that_it_was_missing(strategy):
    layer = sharded_layer()
    with pytest.MonkeyPatch.context() as patch:
        as_on_nfs(patch, is_refreshed_by_listing=True)
        assert not Path("runs/new").exists()
        strategy.reduce("sum", strategy.distribute_values_from_function(lambda _: 1))
        with instep.Checkpoint("runs/new", layer=layer) as checkpoint:
            checkpoint.save(1)
            layer.kernel.assign(np.zeros((4, 2)))
            assert (checkpoint.restore(), layer.get_weights()[0].sum()) == (1, 8)
    with pytest.MonkeyPatch.context() as patch:
        as_on_nfs(patch, is_refreshed_by_listing=strategy.is_chief)
        assert not Path("other").exists()
        strategy.reduce("sum", strategy.distribute_values_from_function(lambda _: 1))
        with instep.Checkpoint("other", value=1) as checkpoint:
            checkpoint.save(1)
    assert checkpoint.steps == [1]


def deleting_once(patch, when):
    """Have the folder go `when` the arrays are about to be written, or have been."""
    stock, left = arrays.start_writing, [True]

    def start_writing(folder, *args, **kwargs):
        write = stock(folder, *args, **kwargs)

        def write_and_lose():
            actions = [write, lambda: left and left.pop() and shutil.rmtree("saved", ignore_errors=True)]
            for action in actions[:: 1 if when == "after" else -1]:
                action()

        return write_and_lose

    patch.setattr(arrays, "start_writing", start_writing)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_folder_that_is_deleted_during_a_save_is_made_again(when, monkeypatch):
    with instep.Checkpoint("saved", value=np.zeros(10**6)) as checkpoint:
        checkpoint.save(1)
        checkpoint.wait()
        deleting_once(monkeypatch, when)
        checkpoint.value += 2
        checkpoint.save(2)
        checkpoint.value += 1
        assert (checkpoint.restore(), checkpoint.steps, set(checkpoint.value)) == (2, [2], {2})


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_sharded_state_is_saved_at_the_next_call_after_its_folder_was_deleted(strategy):
    layer = sharded_layer()
    with pytest.MonkeyPatch.context() as patch, instep.Checkpoint("saved", layer=layer) as checkpoint:
        if strategy.is_chief:
            deleting_once(patch, "after")
        checkpoint.save(1)
        checkpoint.save(2)
        assert (checkpoint.restore(), checkpoint.steps) == (2, [2])


@pytest.fixture
def elsewhere(monkeypatch):
    """Writes the lease of a job on another host."""

    def write():
        note = {"holder": "process 7 on far", "token": "t", "folder": "", "system": "far", "pid": 7, "started": "1"}
        Path("saved/instep.lock").write_text(json.dumps(note | {"time": time.time()}))

    monkeypatch.setattr(lease, "_PATIENCE_SECONDS", 1.0)
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", 0.05)
    os.mkdir("saved")
    return write


def test_a_job_on_another_host_keeps_its_folder_while_it_renews_its_lease(elsewhere):
    elsewhere()
    renewal = threading.Timer(0.3, elsewhere)
    renewal.start()
    with instep.Checkpoint("saved", value=1) as checkpoint:
        with pytest.raises(instep.InputError, match=r"Another job \(process 7 on far\)"):
            checkpoint.save(1)
        renewal.join()
        checkpoint.save(1)
        first = Path("saved/instep.lock").read_text()
        time.sleep(0.3)
        assert Path("saved/instep.lock").read_text() != first
    assert os.listdir("saved") == ["step-1"]


def test_a_job_that_was_taken_for_dead_writes_no_more(elsewhere, monkeypatch):
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", 60)
    with instep.Checkpoint("saved", value=1) as checkpoint:
        checkpoint.save(1)
        checkpoint.wait()
        elsewhere()
        with pytest.raises(instep.InputError, match=r"Another job \(process 7 on far\)"):
            checkpoint.save(2)
    assert sorted(os.listdir("saved")) == ["instep.lock", "step-1"]


def test_what_a_kill_left_half_written_or_half_deleted_is_no_checkpoint_and_is_cleared_away():
    with instep.Checkpoint("saved", keep=None, value=1) as checkpoint:
        for step in (1, 2, 3, 4):
            checkpoint.save(step)
    Path("saved/step-1/checkpoint.json").rename("saved/step-1/deleting.json")
    Path("saved/step-2/deleting.json").touch()
    Path("saved/step-4/instep-unfinished").touch()
    os.truncate("saved/step-4/checkpoint.json", 10)
    with instep.Checkpoint("saved", value=0) as checkpoint:
        assert checkpoint.restore() == 3
        checkpoint.save(4)
    assert sorted(os.listdir("saved")) == ["step-3", "step-4"]
