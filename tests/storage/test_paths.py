"""Paths in a bucket, compared with the same files in a folder."""

import glob
import os
import pickle
import random
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import instep
from instep.base import storage
from instep.base.buckets import client
from instep.base.scratch import Scratch

import pytest
from helpers import run, script

NAMES = [
    "a.csv",
    "b 1.csv",
    ".hidden.csv",
    "é+%20#1.txt",
    "x[1].csv",
    "d/a.csv",
    "d/e/f.csv",
    "d/.git/g.csv",
    "d2/a.txt",
]
PATTERNS = [
    "*.csv",
    "*",
    "d*/a.*",
    "**/*.csv",
    "d/**",
    "**/e/*",
    "d/e/f.csv",
    "?.csv",
    "[ab]*.csv",
    ".*",
    "d",
    "none/*",
    "é*",
    "*/*/*",
    "**/**/a.csv",
]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 1.0)
    monkeypatch.setattr(client, "FIRST_PATIENCE_SECONDS", 1.0)


def test_patterns_match_as_pythons_do(bucket):
    for name in NAMES:
        Path("tree", name).parent.mkdir(parents=True, exist_ok=True)
        Path("tree", name).write_text(name)
    bucket.copy_in("tree", "tree")
    for root in ("tree", f"{bucket.url}/tree"):
        for pattern in [*PATTERNS, "x[1].csv"]:
            found = {own for own in glob.glob(pattern, root_dir="tree", recursive=True) if Path("tree", own).is_file()}
            expected = sorted({pattern} if pattern in NAMES else found, key=Path)
            paths = storage.glob(f"{root}/{pattern}")
            assert [str(path) for path in paths] == [f"{root}/{name}" for name in expected], pattern
            assert [path.read_bytes().decode() for path in paths] == expected
    folder = pickle.loads(pickle.dumps(storage.as_path(f"{bucket.url}/tree/")))
    assert sorted(path.name for path in folder.iterdir()) == sorted(os.listdir("tree"))
    kinds = [(own.is_dir(), own.is_file()) for own in (folder / "d", folder / "a.csv", folder / "a")]
    assert kinds == [(True, False), (False, True), (False, False)]


@pytest.mark.every_count(cases="gs")
def test_ranges_and_seeks_give_the_files_bytes(bucket):
    Path("file").write_bytes(data := random.Random(0).randbytes(5000))
    bucket.put("file", data)
    bucket.put("empty", b"")
    spans = [(0, 1), (7, 4000), (4990, 6000), (5000, 5010), (9000, 9001), (3, 3)]
    for path in map(storage.as_path, ("file", f"{bucket.url}/file")):
        assert storage.each(lambda span, path=path: storage.read_range(path, *span), spans) == [
            data[start:stop] for start, stop in spans
        ]
        with path.open("rb") as file:
            assert (file.seek(-10, os.SEEK_END), file.read(), file.seek(5), file.read(3)) == (
                4990,
                data[-10:],
                5,
                data[5:8],
            )
        assert path.stat().st_size == 5000
        with pytest.raises(instep.InputError, match="It fails: No such file"), storage.explained("It fails"):
            storage.read_range(path.with_name("none"), 0, 1)
    assert "bytes=7-3999" in [request.headers.get("Range") for request in bucket.proxy.log]
    assert storage.read_range(path.with_name("empty"), 0, 9) == path.with_name("empty").read_bytes() == b""


@pytest.mark.every_count
def test_a_large_file_goes_both_ways_in_parts(bucket, monkeypatch):
    monkeypatch.setattr(client, "PART_BYTES", 5 * 2**20)
    Path("large").write_bytes(data := random.Random(0).randbytes(11 * 2**20))
    (path := storage.as_path(f"{bucket.url}/large")).upload(Path("large"))
    assert bucket.get("large") == data == storage.local_copy(path).read_bytes()


@pytest.mark.every_count
def test_a_listing_goes_past_a_thousand_keys(s3):
    names = sorted(f"{number}.txt" for number in range(1010))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: s3.put(f"many/{name}", b""), names))
    for pattern in ("many/*.txt", "**/*.txt"):
        assert [path.name for path in storage.glob(f"{s3.url}/{pattern}")] == names
    assert sum("continuation-token" in request.path for request in s3.proxy.log) == 2


@pytest.mark.every_count(cases="gs")
def test_of_several_conditional_writes_one_succeeds(bucket):
    path, old = storage.as_path(f"{bucket.url}/lock"), None
    for turn in range(2):
        offers = [f"{turn} {number}".encode() for number in range(6)]
        won = storage.each(lambda new, old=old: path.swap(old, new), offers)
        old = bucket.get("lock")
        assert [offer for offer, has_won in zip(offers, won, strict=True) if has_won] == [old]


@pytest.mark.parametrize("fault", [503, "drop", "lose", "cut"])
@pytest.mark.every_count(cases="503|drop|cut")
def test_a_request_that_fails_for_a_while_is_repeated(s3, fault):
    path, state = storage.as_path(f"{s3.url}/file"), random.getstate()
    path.mkdir()
    for action, expected in ((lambda: path.swap(None, b"content"), True), (path.read_bytes, b"content")):
        faults = [fault] * 3
        s3.proxy.fault = lambda request, faults=faults: faults.pop() if faults else None
        assert action() == expected
    assert random.getstate() == state


@pytest.mark.every_count
def test_googles_library_repeats_a_request_without_a_draw_from_the_global_generator(gs):
    gs.put("file", b"content")
    faults, state = [503], random.getstate()
    gs.proxy.fault = lambda request: faults.pop() if faults else None
    assert (storage.as_path(f"{gs.url}/file").read_bytes(), faults, random.getstate()) == (b"content", [], state)


@pytest.mark.every_count
def test_a_large_upload_survives_the_loss_of_each_answer_and_leaves_no_parts(s3, monkeypatch):
    monkeypatch.setattr(client, "PART_BYTES", 5 * 2**20)
    Path("large").write_bytes(data := random.Random(0).randbytes(11 * 2**20))
    s3.proxy.fault = lambda request: "lose" if [own[:2] for own in s3.proxy.log].count(request[:2]) == 1 else None
    storage.as_path(f"{s3.url}/large").upload(Path("large"))
    assert s3.get("large") == data and not s3.store.uploads(s3.prefix)


@pytest.mark.every_count
def test_a_lasting_outage_is_an_error_and_no_missing_file(s3, impatient):
    s3.proxy.fault = lambda request: 503
    with pytest.raises(instep.InputError, match=r"s3://runs has failed for 1 s \(HTTP 503\)"):
        storage.as_path(f"{s3.url}/file").exists()


def test_a_missing_bucket_is_named_and_not_made(bucket):
    path = storage.as_path(bucket.url.replace("runs", "absent")) / "file"
    for action in (path.exists, path.read_bytes, lambda: path.write_bytes(b""), lambda: storage.glob(f"{path}*")):
        with pytest.raises(instep.InputError, match=r"://absent does not exist\. Create that bucket"):
            action()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, r"refuses the credentials \(SignatureDoesNotMatch\).* AWS_PROFILE"),
        ({"AWS_ACCESS_KEY_ID": "WRONGKEY"}, r"refuses the credentials \(InvalidAccessKeyId\)"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "needs credentials, and none can be had"),
        ({"AWS_PROFILE": "absent"}, r"needs credentials.*ProfileNotFound"),
    ],
)
@pytest.mark.every_count(cases="changes[123]")
def test_refused_credentials_are_explained_and_never_shown(s3, monkeypatch, changes, message):
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(instep.InputError, match=message) as caught:
        instep.Checkpoint(s3.url, value=1)
    shown = "".join(traceback.format_exception(caught.value))
    assert not [own for own in (*s3.store.keys["admin"], "wrong-secret", "WRONGKEY") if own in shown]


def test_googles_refusal_is_explained_too(gs, caplog):
    gs.proxy.fault = lambda request: 403
    with pytest.raises(instep.InputError, match=r"gs://runs refuses the credentials.*GOOGLE_APPLICATION_CREDENTIALS"):
        instep.Checkpoint(gs.url, value=1)
    assert not caplog.text and not [request for request in gs.proxy.log if "authorization" in str(request).lower()]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("s3://key:hunter2@runs/a", "with no credentials in it"),
        ("s3://key:hunter2/x@runs/a", "with no credentials in it"),
        ("ftp://me:hunter2@host/a", "cannot use ftp://"),
        ("gs:///a", "no bucket's name"),
        (Path("s3://runs/a"), "drops the second slash"),
    ],
)
def test_a_malformed_name_is_refused(name, message):
    with pytest.raises(instep.InputError, match=message) as caught:
        storage.as_path(name)
    assert "hunter2" not in str(caught.value) and not os.listdir()


def test_the_command_loads_no_storage_library_and_a_missing_one_is_named():
    program = script("""
        import sys
        import instep.tools.cli.main
        from instep.base import storage

        assert not {"jax", "keras", "fsspec", "s3fs", "gcsfs", "aiohttp"} & sys.modules.keys()
        sys.modules.update(s3fs=None, gcsfs=None)
        for name in ("s3://runs/a", "gs://runs/a"):
            try:
                storage.as_path(name).exists()
            except instep.InputError as error:
                print(error)
    """)
    first, second = run([sys.executable, program]).stdout.splitlines()
    assert first.endswith('pip install ".[s3]"') and second.endswith('pip install ".[gcs]"')


def test_a_killed_processs_copies_are_swept_and_a_live_ones_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    program = "from instep.base.scratch import Scratch; own = Scratch(); print(own.path, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as other:
        theirs = Path(other.stdout.readline().strip())
        Scratch().close()
        assert theirs.is_dir()
        other.kill()
    Scratch().close()
    assert not os.listdir(tmp_path)
