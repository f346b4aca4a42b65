"""Data files, written without instep's code."""

import io
import json
from pathlib import Path

from instep.tools.cli.main import main

import numpy as np
from click.testing import CliRunner
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter


def command(line, code=0):
    """Run `instep LINE` in this process."""
    done = CliRunner().invoke(main, line, catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_text())


def photo(seed=0, width=60, height=45):
    """Smooth, in colour, and unlike its mirror image."""
    corners = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return str(path)


def write_cifar(folder, rows=4):
    """Return each file's images, with the channels last, and labels."""
    chance, splits = np.random.default_rng(0), {}
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        images, labels = splits[name] = chance.integers(256, size=(rows, 32, 32, 3)), chance.integers(10, size=rows)
        planes = [images[..., channel].reshape(rows, -1) for channel in range(3)]
        write(f"{folder}/{name}.bin", np.column_stack([labels, *planes]).astype(np.uint8).tobytes())
    return splits


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def example(features):
    """A serialised tf.train.Example of bytes and of whole numbers."""
    lists = {
        name: _field(1, _field(1, value)) if isinstance(value, bytes) else _field(3, _field(1, _varint(value)))
        for name, value in features.items()
    }
    return _field(1, b"".join(_field(1, _field(1, name.encode()) + _field(2, own)) for name, own in lists.items()))


def write_shard(path, pictures, labels, names=("image/encoded", "image/class/label")):
    writer = RecordWriter(file := io.BytesIO())
    for pair in zip(pictures, labels, strict=True):
        writer.write(example({"image/format": b"JPEG", **dict(zip(names, pair, strict=True))}))
    return write(path, file.getvalue())
