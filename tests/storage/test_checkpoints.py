"""Checkpoints and backups in a bucket."""

import gc
import json
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import instep
from instep.cluster import lease

import keras
import numpy as np
import object_stores
import pytest
from helpers import assert_same, launch, run, script

SURVIVAL = Path(__file__).parents[1] / "survival"
LARGE = 300_000  # float64s that get a file of their own
SHARDED = """
    import os, sys, instep, keras, numpy as np

    strategy = instep.create_strategy(shard="parameters")
    with strategy.scope():
        layer = keras.layers.Dense(5)
        layer.build((7,))
    values = np.arange(35.0).reshape(7, 5)
"""


def saved(url, steps, keep=3):
    with instep.Checkpoint(url, keep, value=np.zeros(LARGE)) as checkpoint:
        for step in steps:
            checkpoint.save(step, value=np.full(LARGE, float(step)))


def restored(url):
    checkpoint = instep.Checkpoint(url, value=np.zeros(LARGE))
    step = checkpoint.restore()
    assert set(checkpoint.value) == {step}
    return step


def lease_of(age=0.0):
    note = {"holder": "process 7 on far", "token": "t", "folder": "", "system": "far", "pid": 7, "started": "1"}
    return json.dumps(note | {"time": time.time() - age}).encode()


def test_the_newest_are_kept_and_each_manifest_is_written_last(bucket, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())  # No copy is left either.
    saved(f"{bucket.url}/run", (1, 2, 3), keep=2)
    assert {name.partition("/")[0] for name in bucket.names("run/")} == {"step-2", "step-3"}
    assert (restored(f"{bucket.url}/run"), bucket.orphans("run"), os.listdir()) == (3, [], [])
    if bucket.store.scheme == "s3":
        written = [own for own in bucket.proxy.log if own.method == "PUT" and "step-3/" in own.path]
        assert written[-1].path.endswith("checkpoint.json") and written[-1].headers["If-None-Match"] == "*"


@pytest.mark.parametrize("damage", ["altered", "has 3 bytes", "missing"])
@pytest.mark.every_count(cases="has|missing")
def test_a_damaged_checkpoint_is_passed_over(s3, damage):
    saved(f"{s3.url}/run", (1, 2))
    data = s3.get(name := "run/step-2/arrays/array_0/c/0")
    s3.put(name, b"\1" + data[1:] if damage == "altered" else data[:3])
    if damage == "missing":
        s3.store.client.delete_object(Bucket=object_stores.BUCKET, Key=s3.prefix + name)
    with instep.Checkpoint(f"{s3.url}/run", value=np.zeros(LARGE)) as checkpoint:
        with pytest.warns(match=f"step-2 is damaged: arrays/array_0/c/0 (is )?{damage}"):
            assert (checkpoint.restore(), set(checkpoint.value)) == (1, {1})
        checkpoint.save(2, value=checkpoint.value + 1)
    assert restored(f"{s3.url}/run") == 2


@pytest.mark.every_count
def test_a_second_job_is_kept_out_until_the_first_is_dead(bucket, monkeypatch):
    monkeypatch.setattr(lease, "_PATIENCE_SECONDS", 0.3)
    bucket.put("run/instep.lock", lease_of())

    def renew(request):
        if "instep.lock" in request.path:
            bucket.put("run/instep.lock", lease_of())

    bucket.proxy.fault = renew
    with pytest.raises(instep.InputError, match=r"Another job \(process 7 on far\)"):
        saved(f"{bucket.url}/run", [1])
    bucket.proxy.fault = lambda request: None
    saved(f"{bucket.url}/run", [1])
    assert (restored(f"{bucket.url}/run"), bucket.orphans("run")) == (1, [])


@pytest.mark.parametrize("has_dead_job", [False, True])
@pytest.mark.every_count(cases="gs|s3-True")
def test_a_job_that_is_an_instant_quicker_keeps_the_folder(bucket, has_dead_job):
    if has_dead_job:
        bucket.put("run/instep.lock", lease_of(age=10_000))
    quicker = lease_of()
    bucket.proxy.fault = lambda own: bucket.put("run/instep.lock", quicker) if own.method in ("PUT", "POST") else None
    with pytest.raises(instep.InputError, match=r"Another job \(process 7 on far\)"):
        saved(f"{bucket.url}/run", [1])
    assert (bucket.names("run/"), bucket.get("run/instep.lock")) == (["instep.lock"], quicker)


@pytest.mark.every_count
def test_a_folder_that_is_collected_in_the_thread_of_the_requests_gives_up_its_lease(s3):
    import fsspec.asyn

    holder = [instep.Checkpoint(f"{s3.url}/run", value=1)]
    holder[0].save(1)
    holder[0].wait()
    assert s3.orphans("run") == ["instep.lock"]
    fsspec.asyn.get_loop().call_soon_threadsafe(lambda: (holder.clear(), gc.collect()))
    deadline = time.monotonic() + 60
    while s3.orphans("run") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not s3.orphans("run")


def test_a_server_that_ignores_conditions_is_refused(gs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gs.store.environment(gs.store.port)["STORAGE_EMULATOR_HOST"])
    with pytest.raises(instep.InputError, match="ignores conditional writes"):
        saved(f"{gs.url}/run", [1])
    assert not gs.names()


@pytest.mark.every_count
def test_credentials_that_only_read_restore_and_cannot_save(s3, monkeypatch):
    saved(f"{s3.url}/run", [1])
    for name, value in s3.store.environment(s3.proxy.port, "reader").items():
        monkeypatch.setenv(name, value)
    assert restored(f"{s3.url}/run") == 1
    with pytest.raises(instep.InputError, match=r"cannot be saved.*\(AccessDenied\).* to write s3://"):
        saved(f"{s3.url}/run", [2])


@pytest.mark.parametrize("steps", [[], [4]])
@pytest.mark.every_count(cases="steps0")
def test_what_a_killed_job_left_is_cleared_away_and_a_users_files_are_not(s3, steps):
    saved(url := f"{s3.url}/run", (1, 2, 3))
    s3.put("run/instep.lock", lease_of(age=10_000))
    for name in ("step-1/deleting.json", "step-4/instep-unfinished", "step-4/arrays/pack/c/0", "step-5/worker-1.done"):
        s3.put(f"run/{name}", b"")
    for name in ("step-5/arrays/array_3/c/1/0", "step-3/notes.txt", "step-9/arrays/mine.npy"):
        s3.put(f"run/{name}", b"x")
    s3.store.client.create_multipart_upload(Bucket=object_stores.BUCKET, Key=f"{s3.prefix}run/step-4/arrays/a/c/0")
    s3.store.client.create_multipart_upload(Bucket=object_stores.BUCKET, Key=f"{s3.prefix}run/mine.tar")
    saved(url, steps)
    assert s3.orphans("run") == ["step-3/notes.txt", "step-9/arrays/mine.npy", f"{s3.prefix}run/mine.tar"]
    assert instep.Checkpoint(url).steps == [2, 3, *steps]


def test_a_save_survives_a_fault_in_each_of_its_requests(s3):
    faults, seen = [500, "drop", "lose", "cut", 503], set()

    def once(request):
        if request[:2] not in seen:
            seen.add(request[:2])
            return faults[len(seen) % len(faults)]

    s3.proxy.fault = once
    saved(f"{s3.url}/run", (1, 2), keep=1)
    assert (restored(f"{s3.url}/run"), s3.orphans("run")) == (2, [])


@pytest.mark.every_count
def test_over_a_thousand_checkpoints_are_listed_and_the_newest_is_found_without_a_look_at_each(s3):
    saved(f"{s3.url}/run", [999])
    for step in range(1, 1100):  # The newest is the last key, on the second page.
        s3.put(f"run/step-{step % 999}.{step // 999 + 1}/checkpoint.json", b"")
    s3.proxy.log.clear()
    assert restored(f"{s3.url}/run") == 999 and len(s3.proxy.log) < 30
    assert instep.Checkpoint(f"{s3.url}/run").steps == list(range(1000))


class Crash(Exception):
    pass


def fitted(callbacks, crash_at=None):
    def crash(batch, logs):
        if int(model.optimizer.iterations) == crash_at:
            raise Crash

    with instep.MirroredStrategy(["CPU:0"]).scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.1), "mse")
    callbacks = [*callbacks, keras.callbacks.LambdaCallback(on_train_batch_end=crash)]
    model.fit(np.ones((2, 1)), np.zeros((2, 1)), batch_size=1, epochs=4, verbose=0, callbacks=callbacks)
    return model


@pytest.mark.parametrize("kind", [instep.callbacks.BackupAndRestore, keras.callbacks.BackupAndRestore])
@pytest.mark.every_count(cases="BackupAndRestore0")
def test_fit_resumes_with_its_log_and_deletes_its_backup(s3, kind, capsys):
    def callbacks():
        return [kind(f"{s3.url}/backup", save_freq=3), keras.callbacks.CSVLogger(f"{s3.url}/log.csv")]

    with pytest.raises(Crash):
        fitted(callbacks(), crash_at=5)
    assert fitted(callbacks()).get_weights()[0] == pytest.approx(0.8**8)
    assert "resuming from step 3 in s3://" in capsys.readouterr().err
    rows = np.loadtxt(s3.get("log.csv").decode().splitlines(), delimiter=",", skiprows=1, usecols=(0, 1))
    assert_same(rows.tolist(), [[n, (0.8 ** (4 * n) + 0.8 ** (4 * n + 2)) / 2] for n in range(4)])
    assert (s3.names(), os.listdir()) == (["log.csv"], [])


def rclone(place, source, target):
    if not object_stores.program("rclone"):
        pytest.skip("It needs rclone, which .ci/run installs.")
    key, secret = place.store.keys["admin"]
    remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ACCESS_KEY_ID": key, "SECRET_ACCESS_KEY": secret}
    remote["ENDPOINT"] = f"http://{object_stores.HOST}:{place.store.port}"
    environment = object_stores.SEALED | {f"RCLONE_CONFIG_S3_{name}": value for name, value in remote.items()}
    names = (str(own).replace("s3://", "s3:") for own in (source, target))
    run([object_stores.program("rclone"), "copy", *names], env=environment | {"HOME": os.getcwd()})


def test_a_checkpoint_that_rclone_has_copied_either_way_restores(s3):
    saved("first", [1])
    rclone(s3, "first", f"{s3.url}/run")
    assert restored(f"{s3.url}/run") == 1
    saved(f"{s3.url}/run", [2])
    rclone(s3, f"{s3.url}/run", "second")
    assert restored("second") == 2


def test_format_1_opens_from_a_bucket(s3):
    rclone(s3, SURVIVAL / "format-1", f"{s3.url}/run")
    dense, optimizer = keras.layers.Dense(2), keras.optimizers.SGD(momentum=0.5)
    batches = iter(instep.data.Dataset.range(12).shuffle(4, seed=0).batch(3))
    checkpoint = instep.Checkpoint(f"{s3.url}/run", layer=dense, optimizer=optimizer, batches=batches, notes={})
    assert (checkpoint.restore(), checkpoint.notes) == (2, {"best": 0.25, "tag": ("a", 1)})
    assert_same(dense.get_weights(), [np.arange(6).reshape(3, 2) - 0.5, [-0.5, -0.5]])
    assert [batch.tolist() for batch in batches] == [[9, 3, 10], [8, 11, 5]]


@pytest.mark.every_count
def test_a_backup_of_format_1_resumes_from_a_bucket(s3, capsys):
    rclone(s3, SURVIVAL / "format-1-backup", f"{s3.url}/backup")
    s3.put("backup/instep.lock", lease_of(age=10_000))
    model = fitted([instep.callbacks.BackupAndRestore(f"{s3.url}/backup", 3)])
    assert model.get_weights()[0] == pytest.approx(0.8**8) and "from step 3" in capsys.readouterr().err
    assert not s3.names()


@pytest.mark.every_count
def test_two_workers_each_write_and_read_only_their_own_shards(s3):
    program = """
        os.environ["AWS_SDK_UA_APP_ID"] = f"worker{int(not strategy.is_chief)}"
        with instep.Checkpoint(sys.argv[1], keep=1, layer=layer) as checkpoint:
            for step in (1, 2):
                layer.kernel.assign(values * step)
                checkpoint.save(step)
            layer.kernel.assign(values * 0)
            assert checkpoint.restore() == 2 and np.all(layer.get_weights()[0] == values * 2)
    """
    launch(2, script(SHARDED, program), f"{s3.url}/run")
    chunks = {"PUT": [], "GET": []}
    for method, path, headers in s3.proxy.log:
        if method in chunks and (name := re.search(r"/step-2/arrays/(array_\d+/c/.*)", path)):
            chunks[method].append((name[1], re.search(r"app/(worker\d)", headers["User-Agent"])[1]))
    assert sorted(chunks["PUT"]) == sorted(chunks["GET"]) and len(dict(chunks["PUT"])) == len(chunks["PUT"])
    assert sorted(worker for _, worker in chunks["PUT"]).count("worker1") * 2 == len(chunks["PUT"]) > 0
    assert not s3.orphans("run")
    with instep.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"], shard="parameters").scope():
        layer = keras.layers.Dense(5)
        layer.build((7,))
    assert instep.Checkpoint(f"{s3.url}/run", layer=layer).restore() == 2
    np.testing.assert_equal(layer.get_weights()[0], np.arange(35).reshape(7, 5) * 2)


@pytest.mark.every_count
def test_sharded_state_moves_between_a_folder_and_a_bucket(bucket):
    program = """
        with instep.Checkpoint(sys.argv[1], layer=layer) as checkpoint:
            step = checkpoint.restore() or 0
            assert step == int(sys.argv[2]) and (not step or np.all(layer.get_weights()[0] == values * step))
            layer.kernel.assign(values * (step + 1))
            checkpoint.save(step + 1)
    """
    launch(2, script(SHARDED, program), "run", 0)
    assert Path("run/step-1/arrays/manifest.ocdbt").exists()
    bucket.copy_in("run", "run")
    shutil.rmtree("run")
    launch(3, "script.py", f"{bucket.url}/run", 1)
    launch(2, "script.py", f"{bucket.url}/run", 2)
    bucket.copy_out("run", "run")
    run([sys.executable, "script.py", "run", 3])


@pytest.mark.every_count
def test_each_worker_names_a_missing_bucket_before_training(s3):
    program = """
        try:
            instep.callbacks.BackupAndRestore("s3://absent/run")
        except instep.InputError as error:
            print(error)
    """
    assert launch(2, script(SHARDED, program)).stdout.count("s3://absent does not exist. Create that bucket") == 2


@pytest.mark.every_count
def test_a_job_that_may_restart_deletes_its_backup_at_its_very_end(bucket, monkeypatch):
    for (
        name,
        value,
    ) in bucket.environment.items():  # A name is looked up in a pool of threads, which has closed by then.
        monkeypatch.setenv(name, value.replace(object_stores.HOST, "localhost"))
    monkeypatch.setenv("no_proxy", "localhost")
    program = """
        import atexit, time
        with strategy.scope():
            model = keras.Sequential([keras.Input((7,)), layer])
            model.compile("adam", "mse")
        backup = instep.callbacks.BackupAndRestore(sys.argv[1])
        model.fit(np.ones((4, 7)), np.ones((4, 5)), epochs=2, verbose=0, callbacks=[backup])
        atexit.register(time.sleep, 16)  # Its connections time out.
    """
    done = launch(2, "--max-restarts", 1, script(SHARDED, program), f"{bucket.url}/run")
    assert (bucket.names(), done.stderr) == ([], "") and any("checkpoint.json" in own.path for own in bucket.proxy.log)
