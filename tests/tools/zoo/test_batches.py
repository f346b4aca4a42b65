"""The order of the rows, their augmentation, who reads them, and the forms of `datasets_override`."""

import functools

import instep
from instep.data import Dataset
from instep.tools.zoo import overrides
from instep.tools.zoo.loaders import Loading, RowLoader
from instep.tools.zoo.readers.images import ImageArrays
from instep.tools.zoo.views import View
from tools.zoo.parts import encoded, photo

import numpy as np
import pytest

VIEW = View(32, 3, 32)
IMAGES, LABELS = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8), np.arange(10)


class OnDisk(ImageArrays):
    is_in_memory = False

    def __init__(self):
        super().__init__("the disk", IMAGES, LABELS)
        self.rows_read = []

    def read(self, row):
        self.rows_read.append(row)
        return super().read(row)


def loading(batch_size=4, seed=0, transform=View.shifted, **options):
    return Loading(batch_size, VIEW.shape, functools.partial(transform, VIEW), seed, **options)


def epoch(batches):
    """Each label, in order, with its image's bytes."""
    return [(label, image.tobytes()) for pair in batches.dataset for image, label in zip(*pair, strict=True)]


def test_the_seed_the_epoch_and_the_row_decide_an_images_changes():
    batches = RowLoader(OnDisk(), loading(threads=1))
    first, second = epoch(batches), epoch(batches)
    assert sorted(label for label, _ in first) == sorted(label for label, _ in second) == list(range(10))
    assert len(set(first) & set(second)) <= 1 >= len(set(first) & set(epoch(RowLoader(OnDisk(), loading(seed=1)))))
    other = RowLoader(OnDisk(), loading(batch_size=3, threads=4))
    assert [epoch(other), epoch(other)] == [first, second]


def test_a_short_last_batch_is_filled_with_the_first_rows():
    rows = epoch(RowLoader(OnDisk(), loading()))
    assert epoch(RowLoader(OnDisk(), loading(fills_last_batch=True))) == rows + rows[:2]
    assert epoch(RowLoader(OnDisk(), loading(batch_size=32, fills_last_batch=True))) == rows


def test_a_resumed_pass_reads_only_the_rest():
    unbroken = RowLoader(OnDisk(), loading())
    _, rest = epoch(unbroken), iter(unbroken.dataset)
    next(rest)
    resumed = RowLoader(disk := OnDisk(), loading())
    resumed.dataset.set_state(unbroken.dataset.get_state())
    np.testing.assert_equal(list(resumed.dataset), list(rest))
    assert len(disk.rows_read) == 6


def as_dict(image, label):
    return {"image": image, "label": label, "id": 7}


class Indexed:
    """As PyTorch's datasets and Keras's PyDataset are."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


ROWS = Dataset.from_tensor_slices((IMAGES, LABELS))
FORMS = {
    "arrays": (IMAGES, LABELS),
    "a column of labels": (IMAGES.astype("float32"), LABELS[:, None].astype("float32")),
    "a dict of arrays": as_dict(IMAGES, LABELS),
    "lists": (list(IMAGES), LABELS.tolist()),
    "a list of dicts": list(map(as_dict, IMAGES, LABELS)),
    "indexed rows": Indexed(list(ROWS)),
    "indexed batches": Indexed(list(ROWS.batch(4))),
    "rows": ROWS,
    "shuffled dicts": ROWS.shuffle(10).map(as_dict),
    "batches": ROWS.batch(4),
    "batches of one": ROWS.batch(1),
    "other batches of dicts": ROWS.batch(3).map(as_dict),
    "rows of unknown number": Dataset.from_generator(lambda: iter(ROWS)),
}


def opened(data, most_batches=None, **options):
    split, own = overrides.open_split("it", data, 10), loading(transform=View.middle, **options)
    return (
        overrides.StreamLoader(split, own, most_batches)
        if isinstance(split, overrides.Stream)
        else RowLoader(split, own)
    )


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_an_override_gives_each_row_once_an_epoch(form):
    batches = opened(FORMS[form])
    for _ in range(2):
        images, labels = zip(*batches.dataset, strict=True)
        assert (list(map(len, labels)), len(batches.dataset)) == ([4, 4, 2], 3)
        order = np.concatenate(labels)
        assert (sorted(order), list(order) == sorted(order)) == (list(range(10)), "batches" in form)
        np.testing.assert_array_equal(np.concatenate(images), IMAGES[order])


def test_an_override_may_hold_image_files_and_may_be_endless_for_so_many_steps():
    rows = Dataset.from_generator(lambda: [(encoded(photo(0, 32, 32)), 3)])
    (images, labels), *_ = opened(list(map(as_dict, [encoded(photo(0, 32, 32))], [3]))).dataset
    np.testing.assert_equal([images, labels], [[np.asarray(photo(0, 32, 32))], [3]])
    assert [len(labels) for _, labels in opened(rows.repeat(), most_batches=5).dataset] == [4] * 5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter(list(ROWS)), "cannot be read once for each epoch"),
        (ROWS.repeat(), "never ends"),
        (ROWS.take(0), "has no rows"),
        ((IMAGES, LABELS + 1), "has the label 10"),
        ((IMAGES, LABELS[:9]), "10 images beside labels"),
        ((IMAGES, np.eye(10)), "not one-hot"),
        ({"x": IMAGES, "y": LABELS}, "the keys"),
        (ROWS.map(lambda image, label: (image[1:], label)), r"row \d of it cannot be used"),
    ],
)
def test_a_bad_override_is_named(data, message):
    with pytest.raises(instep.InputError, match=message):
        list(opened(data).dataset)
