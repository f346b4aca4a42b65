"""Each worker does a share of a pipeline's work, and together they have one device's batches."""

import gzip
import json
import math
import os
import sys
from pathlib import Path

from data.parts import framed

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, launch, run

PROGRAM = Path(__file__).with_name("on_workers.py")
pytestmark = pytest.mark.xdist_group("datasets on workers")


@pytest.fixture(scope="module", params=[(4, 6), pytest.param((3, 150), marks=pytest.mark.every_count)], ids=str)
def job(request, tmp_path_factory):
    """What one device found, and what each worker did."""
    (workers, cases), folder = request.param, tmp_path_factory.mktemp("datasets")
    frame = pd.DataFrame({"id": range(1024), "text": ['a "b"\nc' * (n % 200) for n in range(1024)]})
    frame.to_csv(folder / "a.csv", index=False)
    frame.to_parquet(folder / "a.parquet", row_group_size=32)
    (folder / "bad.csv").write_text("x\n" + "1\n" * 30_000 + "one\n")
    (folder / "a.txt").write_text("".join(f"{n:0400}\n" for n in range(1024)))
    for n in range(4):
        records = b"".join(framed(row.tobytes() + os.urandom(300)) for row in np.arange(256 * n, 256 * (n + 1)))
        (folder / f"{n}.tfrecord").write_bytes(records)
        (folder / f"{n}.tfrecord.gz").write_bytes(gzip.compress(records))
    run([sys.executable, PROGRAM, cases], cwd=folder)
    launch(workers, PROGRAM, cases, cwd=folder, timeout=900)
    alone, *found = (json.loads(path.read_text()) for path in sorted(folder.glob("found-*")))
    return alone, found


def joined(pieces):
    is_pair = all(len(piece) == 2 and isinstance(piece[1], list) and np.ndim(piece[1]) == 1 for piece in pieces)
    is_pair = is_pair and any(piece[0] and isinstance(piece[0][0], list) for piece in pieces)
    return [sum(own, []) for own in zip(*pieces, strict=True)] if is_pair else sum(pieces, [])  # noqa: RUF017


def test_the_batches_are_one_devices_also_after_a_resume(job):
    alone, found = job
    for name in (name for name, own in alone.items() if isinstance(own, dict) and "batches" in own):
        batches = zip(*(own[name]["batches"] for own in found), strict=True)
        assert list(map(joined, batches)) == alone[name]["batches"], name
    assert_same([own["fit"]["weights"] for own in found], [alone["fit"]["weights"]] * len(found))


def test_each_worker_has_its_share_of_the_calls_and_the_bytes(job):
    alone, found = job
    for name, figure in ((name, key) for name, own in alone.items() for key in ("calls", "bytes") if key in own):
        shares = [own[name][figure] / alone[name][figure] for own in found if alone[name][figure]]
        print(name, figure, np.round(shares, 3))
        even = math.ceil(4 / len(found)) / 4 if (name, figure) == ("gzip", "bytes") else 1 / len(found)  # four files
        # fit has read ahead to build its model, and each worker samples a CSV file for its types.
        assert max(shares, default=0) < even + (0.12 if name == "fit" else 0.06), (name, figure)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a bad line", "InputError: bad.csv, line 30,002 cannot be read"),
        ("a bad row", "ZeroDivisionError"),
        ("unequal rows", "InputError: batch got elements of shapes"),
        ("a count of rows", "a result must follow from the element alone"),
        ("a count of batches", "a result must follow from the element alone"),
    ],
)
def test_every_worker_hears_of_a_fault(job, name, message):
    assert all(message in own[name] for own in job[1]), [own[name] for own in job[1]]
