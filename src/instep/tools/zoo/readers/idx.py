"""Read a dataset in MNIST's IDX format: a header of big-endian sizes, and then one byte for each value."""

import gzip
import math
import re
import struct
import zlib
from typing import IO

from instep.base.errors import InputError
from instep.base.storage import AnyPath
from instep.tools.zoo.readers.images import FETCH_AGAIN
from instep.tools.zoo.readers.search import find_files, unreadable

import numpy as np

MAX_BYTES = 2**31
_GZIP_MARK = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\x00\x00\x08"


def read_split(
    folder: AnyPath, split: str, image_shape: tuple[int, int], classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of the split "train" or "t10k"."""
    image_path, images = _read_named(folder, f"{split}-images-idx3-ubyte", dimensions=3)
    label_path, labels = _read_named(folder, f"{split}-labels-idx1-ubyte", dimensions=1)
    if len(images) != len(labels):
        raise InputError(
            f"{image_path} holds {len(images):,} images, but {label_path} holds {len(labels):,} labels. "
            "Use the two files of one split of one dataset."
        )
    if not len(images):
        raise InputError(f"{image_path} holds no images. Use a dataset with at least one in each split.")
    if images.shape[1:] != image_shape:
        found, wanted = ("x".join(map(str, shape)) for shape in (images.shape[1:], image_shape))
        raise InputError(f"{image_path} holds {found} images, and this recipe takes {wanted}. Resize them.")
    if labels.max() >= classes:
        raise InputError(
            f"{label_path} has the label {labels.max()}, and this recipe has {classes} classes. "
            f"Use labels from 0 to {classes - 1}."
        )
    return images, labels


def read_idx(path: AnyPath, dimensions: int) -> np.ndarray:
    """One file. Its content, not its name, says whether it is gzipped: browsers unpack files and keep the name."""
    try:
        with path.open("rb") as file:
            is_zipped = file.read(2) == _GZIP_MARK
            file.seek(0)
            return _parse(gzip.open(file) if is_zipped else file, path, dimensions)  # type: ignore[arg-type]
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file ({error}). {FETCH_AGAIN}") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _parse(file: IO[bytes], path: AnyPath, dimensions: int) -> np.ndarray:
    header = file.read(4 + 4 * dimensions)
    expected = _UNSIGNED_BYTES + bytes([dimensions])
    if not expected.startswith(header[:4]):
        raise InputError(
            f"{path} is not an IDX file of {'labels' if dimensions == 1 else 'images'}: it starts with "
            f"{header[:4].hex(' ')}, not {expected.hex(' ')}. Check that the files are not swapped. {FETCH_AGAIN}"
        )
    if len(header) < 4 + 4 * dimensions:
        raise InputError(f"{path} is truncated: it ends inside its header, after {len(header)} bytes. {FETCH_AGAIN}")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    claimed = math.prod(shape)
    data = bytearray()
    # In pieces, so that memory follows what the file holds and not what its header claims.
    while len(data) <= min(claimed, MAX_BYTES) and (piece := file.read(1 << 24)):
        data += piece
    claim = f"its header claims {' x '.join(f'{size:,}' for size in shape)} values"
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} holds more than the limit of 2 GiB. Use a smaller set, or a script of your own.")
    if len(data) < claimed:
        raise InputError(f"{path} is truncated: {claim} ({claimed:,} bytes), and it holds {len(data):,}. {FETCH_AGAIN}")
    if len(data) > claimed:
        raise InputError(f"{path} is damaged: {claim} ({claimed:,} bytes), and it holds more. {FETCH_AGAIN}")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _read_named(folder: AnyPath, name: str, dimensions: int) -> tuple[AnyPath, np.ndarray]:
    first, *others = _find(folder, name)
    values = read_idx(first, dimensions)
    for other in others:
        if not np.array_equal(values, read_idx(other, dimensions)):
            raise InputError(f"{first} and {other} could both be {name}, and they differ. Move one of them away.")
    return first, values


def _find(folder: AnyPath, name: str) -> list[AnyPath]:
    if not folder.is_dir():
        found = "is a file" if folder.exists() else "does not exist"
        raise InputError(f"--data-dir {folder} {found}. Give the folder that holds {name} and the other IDX files.")
    spelling = re.compile(name.replace("-", "[-._]") + r"(\.gz)?", re.IGNORECASE)
    if paths := find_files(folder, spelling):
        return paths
    raise InputError(f"{folder} has no {name} or {name}.gz. Put the four IDX files there, or correct --data-dir.")
