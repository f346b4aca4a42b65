"""IDX files as people store them, and as they get damaged."""

import gzip
import struct
from pathlib import Path

from instep.tools.zoo.readers import idx

import numpy as np
import pytest
from helpers import idx_bytes

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 28, 28), dtype=np.uint8)
LABELS = np.uint8([3, 1, 4, 1, 5, 9])
WHOLE = idx_bytes(IMAGES)


def read(images=WHOLE, labels=None, names="train-{}-idx{}-ubyte"):
    for kind, rank, content in (("images", 3, images), ("labels", 1, labels or idx_bytes(LABELS))):
        path = Path("data", names.format(kind, rank))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return idx.read_split(Path("data"), "train", (28, 28), classes=10)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "names",
    [
        "train-{}-idx{}-ubyte",
        "train-{}-idx{}-ubyte.gz",
        "train-{}.idx{}-ubyte",
        "TRAIN-{}-IDX{}-UBYTE.GZ",
        "MNIST/raw/train-{}-idx{}-ubyte",
        "train-{0}-idx{1}-ubyte/train-{0}-idx{1}-ubyte",
    ],
)
def test_common_names_and_packings_read_alike(pack, names):
    images, labels = read(pack(WHOLE), pack(idx_bytes(LABELS)), names)
    np.testing.assert_array_equal(images, IMAGES)
    np.testing.assert_array_equal(labels, LABELS)


DAMAGED = {
    "empty": ({"images": b""}, "ends inside its header"),
    "cut in the header": ({"images": WHOLE[:9]}, "ends inside its header"),
    "cut in the data": ({"images": WHOLE[:-1]}, r"truncated.*4,704 bytes.*holds 4,703"),
    "cut gzip": ({"images": gzip.compress(WHOLE)[:-20]}, "truncated or damaged gzip"),
    "bad checksum": ({"images": gzip.compress(WHOLE)[:-8] + bytes(8)}, "truncated or damaged gzip"),
    "vast header": ({"images": WHOLE[:4] + struct.pack(">3I", *[2**32 - 1] * 3) + WHOLE[16:]}, "header claims 4,294"),
    "too long": ({"images": WHOLE + b"\n"}, "holds more"),
    "a web page": ({"images": b"<html>403 Forbidden</html>"}, "not an IDX file of images"),
    "swapped": ({"labels": WHOLE}, "not an IDX file of labels.*swapped"),
    "counts differ": ({"labels": idx_bytes(LABELS[:5])}, "6 images.*5 labels"),
    "no images": ({"images": idx_bytes(IMAGES[:0]), "labels": idx_bytes(LABELS[:0])}, "holds no images"),
    "other size": ({"images": idx_bytes(IMAGES[:, :8, :8])}, "8x8 images.*takes 28x28"),
    "other classes": ({"labels": idx_bytes(LABELS + 10)}, "label 19"),
    "other names": ({"names": "{}{}"}, "has no train-images-idx3-ubyte"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_set_is_explained(damage):
    files, message = DAMAGED[damage]
    with pytest.raises(ValueError, match=message):
        read(**files)


def test_two_copies_must_agree():
    read(names="train-{}-idx{}-ubyte.gz")
    assert len(read()[0]) == 6
    with pytest.raises(ValueError, match="they differ"):
        read(idx_bytes(IMAGES[::-1]))


def test_the_size_limit_counts_unpacked_bytes(monkeypatch):
    monkeypatch.setattr(idx, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="more than the limit"):
        read(gzip.compress(WHOLE))
