"""CIFAR-10's files, class folders, TFRecord shards, and the images in them."""

import gzip
import os
import shutil
import struct
import zlib
from pathlib import Path

import instep
from instep.tools.zoo import datasets
from instep.tools.zoo.views import View
from instep.zoo import Config
from tools.zoo.parts import command, encoded, photo, write, write_cifar, write_shard

import numpy as np
import pytest
from PIL import Image

VIEW = View(24, 3, 28)


def examples(split):
    return [split.read(row) for row in range(split.rows)]


@pytest.mark.parametrize("source", ["data/cifar-10-batches-bin", "data", "gztar", "tar", "zip", "beside"])
def test_cifar_comes_from_a_folder_or_an_archive(source):
    written = write_cifar("data/cifar-10-batches-bin")
    write("data/cifar-10-batches-bin/._data_batch_1.bin", b"litter")
    write("data/cifar-10-batches-bin/batches.meta.txt", "\r\n".join("abcdefghij").encode("utf-8-sig") + b"\r\n\r\n")
    if "data" not in source:
        archive = shutil.make_archive("packed/cifar-10-binary", source.replace("beside", "gztar"), "data")
        source = "packed" if source == "beside" else archive
    train, test, classes = datasets.load_cifar10(Config("cifar10", source))
    pictures, labels = zip(*examples(train), *examples(test), strict=True)
    np.testing.assert_array_equal(pictures, np.concatenate([images for images, _ in written.values()]))
    np.testing.assert_array_equal(labels, np.concatenate([labels for _, labels in written.values()]))
    assert (train.rows, classes) == (20, list("abcdefghij"))


def test_cifar_without_a_folder_is_downloaded(monkeypatch):
    write_cifar("data")
    archive = shutil.make_archive("cifar-10-binary", "gztar", "data")
    monkeypatch.setattr("keras.utils.get_file", lambda origin, file_hash: archive)
    assert datasets.load_cifar10(Config("cifar10", "")).train.rows == 20


def change(path, function):
    Path(path).write_bytes(function(Path(path).read_bytes()))


def damaged_archive(function):
    change(shutil.make_archive("packed/cifar-10-binary", "gztar", "data"), function)
    shutil.rmtree("data")
    os.rename("packed", "data")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: change("data/data_batch_2.bin", lambda b: b[:-1]), "data_batch_2.bin is truncated"),
        (lambda: change("data/test_batch.bin", lambda b: b""), "test_batch.bin is truncated"),
        (lambda: change("data/test_batch.bin", lambda b: b + b"\x0a" * 3073), "record 5 of data/test_batch.bin has"),
        (lambda: os.remove("data/data_batch_4.bin"), "has no data_batch_4.bin"),
        (lambda: [path.rename(path.with_suffix("")) for path in list(Path("data").iterdir())], "pickled"),
        (lambda: damaged_archive(lambda b: b[: len(b) // 2]), "truncated or damaged archive"),
        (lambda: damaged_archive(lambda b: b[:30000] + b"?" + b[30001:]), "truncated or damaged archive"),
        (lambda: damaged_archive(lambda b: b"<html>Not found</html>"), "not a tar or zip archive"),
        (lambda: shutil.rmtree("data"), "data does not exist"),
    ],
)
def test_bad_cifar_files_are_named(damage, message):
    write_cifar("data")
    damage()
    assert message in command("train cifar10 --data-dir data", 2).stderr
    assert not Path("runs").exists()


@pytest.fixture
def shards():
    pictures = [encoded(photo(seed), "JPEG") for seed in range(6)]
    write_shard("data/train-00000-of-00002", pictures[:3], [1, 1000, 200])
    write_shard("data/train-00001-of-00002", pictures[3:5], [7, 8])
    write_shard("data/validation-00000-of-00001", pictures[5:], [2])
    return pictures


def test_tfrecords_count_their_labels_from_one(shards):
    train, test, classes = datasets.load_imagenet(Config("imagenet", "."))
    assert examples(train) + examples(test) == list(zip(shards, [0, 999, 199, 6, 7, 1], strict=True))
    assert (len(classes), classes[1]) == (1000, "goldfish, Carassius auratus")


def test_the_shards_of_tensorflow_datasets_count_from_zero():
    write_shard("imagenet2012-train.tfrecord-00000-of-00001", [b"picture"], [0], names=("image", "label"))
    assert examples(datasets.load_imagenet(Config("imagenet", ".", skip_eval=True)).train) == [(b"picture", 0)]


SHARD = "data/train-00001-of-00002"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: change(SHARD, lambda b: b[:-1]), f"{SHARD} is truncated: it ends inside record 2"),
        (lambda: change(SHARD, lambda b: b + b[:5]), f"{SHARD} is truncated: it ends inside record 3"),
        (lambda: change(SHARD, lambda b: b[:-9] + b"?" + b[-8:]), f"record 2 of {SHARD} is damaged"),
        (lambda: change(SHARD, lambda b: b[:6] + b"?" + b[7:]), f"record 1 of {SHARD} is damaged"),
        (lambda: change(SHARD, gzip.compress), f"{SHARD} is compressed"),
        (lambda: write_shard(SHARD, [b""], [0]), f"record 1 of {SHARD} has the label 0"),
        (lambda: write_shard(SHARD, [b""], [1001]), "Use labels from 1 to 1000"),
        (lambda: write_shard(SHARD, [b""], [1], names=("x", "y")), "has the features ['image/format', 'x', 'y']"),
        (lambda: os.remove(SHARD), "train-00001-of-00002 is missing"),
        (lambda: shutil.copy(SHARD, "data/train-00001-of-00003"), "different sets of shards"),
        (lambda: os.remove("data/validation-00000-of-00001"), "--skip-eval"),
    ],
)
def test_bad_shards_are_named(shards, damage, message):
    damage()
    assert message in command("train imagenet --data-dir data", 2).stderr


def class_folders(*paths):
    for path in paths:
        write(f"data/{path}", encoded(photo()))


def listing(split):
    return [(os.path.relpath(path, "data"), label) for path, label in examples(split)]


def test_class_folders_leave_out_what_is_no_image():
    class_folders("train/dog/b.JPG", "train/dog/2020/a.png", "train/cat/c.jpeg", "Val/dog/d.WebP")
    for litter in (".DS_Store", "cat/._c.jpeg", "cat/Thumbs.db", "cat/notes.txt", "__MACOSX/cat/c.jpeg", ".git/a.png"):
        write(f"data/train/{litter}", b"litter")
    os.symlink(os.path.abspath("data/train/cat"), "data/train/cat/loop")
    train, test, classes = datasets.load_imagenet(Config("imagenet", "data"))
    assert listing(train) == [("train/cat/c.jpeg", 0), ("train/dog/2020/a.png", 1), ("train/dog/b.JPG", 1)]
    assert (listing(test), classes) == ([("Val/dog/d.WebP", 1)], ["cat", "dog"])


def test_a_class_is_one_in_either_form_of_its_accents_and_a_drives_own_folders_are_none():
    apart, as_one = "cafe\u0301", "caf\u00e9"
    litter = ["System Volume Information/x.png", "Train/System Volume Information/x.png", "Train/$Recycle.Bin/x.png"]
    for path in [f"Train/{apart}/a.png", f"Train/{as_one}/b.png", "Train/cafz/c.png", f"Val/{as_one}/d.png", *litter]:
        write(f"photos/{path}", encoded(photo()))
    os.mkdir("photos/Train/lost+found")
    splits = datasets.load_imagenet(Config("imagenet", data_dir="photos"))
    assert list(splits.classes) == ["cafz", as_one]
    assert [[split.read(row).label for row in range(split.rows)] for split in splits[:2]] == [[0, 1, 1], [1]]


def test_without_splits_every_fifth_image_of_a_class_is_held_out():
    class_folders(*(f"{name}/{number}.png" for name in ("bus", "train") for number in range(6)))
    train, test, classes = datasets.load_imagenet(Config("imagenet", "data"))
    assert (train.rows, listing(test), classes) == (10, [("bus/4.png", 0), ("train/4.png", 1)], ["bus", "train"])


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("a.png", "train-00000-of-01024"),
        ("val/a/1.png val/b/1.png", "train/CLASS/a.jpg"),
        ("a/1.png", "only the class a"),
        ("a/1.png b/1.png c/notes.txt", "data/c holds no images"),
        ("a/1.png b/1.png loose.png", "data/loose.png is in no class folder"),
        ("train/a/1.png train/b/1.png val/c/1.png", "data/val/c is a class that data/train does not have"),
        ("train/a/1.png train/b/1.png holdout/a/1.png", "data/holdout has classes of data/train"),
        ("train/a/1.png train/b/1.png val/1.png", "data/val has no class folders"),
    ],
)
def test_a_wrong_folder_says_what_was_looked_for(paths, message):
    class_folders(*paths.split())
    assert message in command("train imagenet --data-dir data", 2).stderr


@pytest.mark.parametrize("splits", ["seg_train seg_test", "training_set test_set", "Training Testing", "train eval"])
def test_splits_are_known_by_a_word_in_their_names(splits):
    first, second = splits.split()
    class_folders(f"{first}/a/1.png", f"{first}/b/1.png", f"{second}/b/2.png")
    train, test, classes = datasets.load_imagenet(Config("imagenet", "data"))
    assert (train.rows, listing(test), classes) == (2, [(f"{second}/b/2.png", 1)], ["a", "b"])


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    content = encoded(photo())
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def test_unreadable_and_huge_images_are_named_before_training():
    class_folders("a/1.png", "b/1.png")
    write("data/a/empty.jpg", b"")
    write("data/a/program.jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    for side in (9_000, 12_000, 60_000):
        write(f"data/b/{side}.png", png_that_claims(side, side))
    lines = command("train imagenet --data-dir data", 2).stderr.splitlines()
    assert ["not a JPEG" in line for line in lines] == [True, True, False, False, False]
    assert all(".png cannot be read: it has more than the limit of 80,000,000 pixels" in line for line in lines[2:])


def turned(orientation, kind):
    """Stored so that a viewer shows the photo."""
    undo = [None, "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE"]
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = photo().transpose(Image.Transpose[[*undo, "ROTATE_270"][orientation - 1]])
    return encoded(stored, kind, exif=exif, **({"quality": 98, "subsampling": 0} if kind == "JPEG" else {}))


def with_flawed_exif():
    """Turned, and with text where the resolution should be a fraction."""
    tags = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + tags + bytes(4)
    return encoded(photo().transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=98, subsampling=0)


GREY = photo().convert("L")
CLEAR = Image.merge("RGBA", [*photo().split(), Image.new("L", (60, 45), 0)])
VARIANTS = {
    "CMYK": (encoded(photo().convert("CMYK"), "JPEG", quality=98), photo()),
    "progressive": (encoded(photo(), "JPEG", quality=98, subsampling=0, progressive=True), photo()),
    "flawed EXIF": (with_flawed_exif(), photo()),
    "junk for EXIF": (encoded(photo(), exif=b"Exif\0\0junk and more junk"), photo()),
    "16-bit transparent": (encoded(Image.new("I;16", (60, 45), 9), transparency=9), Image.new("L", (60, 45), 255)),
    "grey": (encoded(GREY, "JPEG", quality=98), GREY),
    "grey and alpha": (encoded(GREY.convert("LA")), GREY),
    "opaque": (encoded(photo().convert("RGBA")), photo()),
    "transparent": (encoded(CLEAR), Image.new("RGB", (60, 45), "white")),
    "palette": (encoded(GREY.convert("P"), "GIF"), GREY),
    **{
        f"16-bit {kind}": (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), kind), GREY)
        for kind in ("PNG", "TIFF", "PPM")
    },
    **{f"{kind} turned {n}": (turned(n, kind), photo()) for n in range(2, 9) for kind in ("JPEG", "PNG", "TIFF")},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_image_is_read_as_a_viewer_shows_it(variant):
    content, shown = VARIANTS[variant]
    path, clean = write("image.JPEG", content), shown.convert("RGB")
    expected = np.asarray(clean.resize((37, 28), Image.Resampling.BILINEAR))[2:26, 6:30]
    np.testing.assert_allclose(VIEW.middle(path), expected.astype(int), atol=3)
    np.testing.assert_allclose(VIEW.random_crop(content, 5), VIEW.random_crop(encoded(clean), 5).astype(int), atol=4)


def test_a_large_jpeg_is_cropped_at_the_same_place_from_fewer_pixels():
    large = photo(width=800, height=600)
    for draw in range(5):
        crops = [VIEW.random_crop(encoded(large, kind), draw).astype(int) for kind in ("JPEG", "PNG")]
        assert np.abs(crops[0] - crops[1]).mean() < 3


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2)])
def test_any_shape_has_a_crop(size):
    content = encoded(Image.new("RGB", size, (1, 2, 3)))
    for pixels in (VIEW.middle(content), VIEW.random_crop(content, 0)):
        np.testing.assert_array_equal(pixels, np.broadcast_to([1, 2, 3], VIEW.shape))


def test_random_crops_have_the_published_areas_and_shapes():
    across, down = np.meshgrid(np.arange(256), np.arange(256))
    places = np.stack([across, down, down], axis=-1).astype(np.uint8)
    crops = np.array([View(64, 3, 64, resizes_arrays=True).random_crop(places, draw) for draw in range(400)], float)
    widths = (crops[:, 0, -1, 0] - crops[:, 0, 0, 0]) * 64 / 63
    heights = (crops[:, -1, 0, 1] - crops[:, 0, 0, 1]) * 64 / 63
    areas, ratios = np.abs(widths) * heights / 256**2, np.abs(widths) / heights
    assert (areas.min(), areas.max()) == pytest.approx((0.08, 1), abs=0.05)
    assert (ratios.min(), ratios.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.03)
    assert 0.4 < (widths < 0).mean() < 0.6


def test_cifar_images_are_padded_cropped_and_flipped_in_every_way():
    image = np.random.default_rng(0).integers(1, 256, (32, 32, 3), np.uint8)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    crops = [padded[top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    expected = {own.tobytes() for crop in crops for own in (crop, np.fliplr(crop))}
    assert {View(32, 3, 32).shifted(image, draw).tobytes() for draw in range(1000)} == expected


def test_an_array_of_another_shape_is_refused():
    with pytest.raises(instep.InputError, match=r"uint8\[3, 32, 32\]"):
        View(32, 3, 32).middle(np.zeros((3, 32, 32), np.uint8))
