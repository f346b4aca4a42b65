"""Decode and resize an image as `tf.image` does. Pillow's own filters widen as an image shrinks, and these do not."""

import functools
import math
from collections.abc import Callable
from typing import Any

from instep.base.images import opened

import numpy as np
import scipy.sparse

MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}


def _cubic(b: float, c: float, x: np.ndarray) -> Any:
    near = (12 - 9 * b - 6 * c) * x**3 + (12 * b + 6 * c - 18) * x**2 + 6 - 2 * b
    far = -(b + 6 * c) * x**3 + (6 * b + 30 * c) * x**2 - (12 * b + 48 * c) * x + 8 * b + 24 * c
    return np.where(x < 1, near, far) / 6


# The radius of each filter, and its weight at a distance.
_FILTERS: dict[str, tuple[float, Callable[[np.ndarray], Any]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, functools.partial(_cubic, 0, 0.5)),
    "mitchellcubic": (2, functools.partial(_cubic, 1 / 3, 1 / 3)),
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
    "gaussian": (1.5, lambda x: np.exp(-2 * x**2)),
}
METHODS = ("nearest", "area", *_FILTERS)


def decoded(file: bytes | str, color_mode: str) -> np.ndarray:
    """The bytes of its first frame, as they are stored: not turned upright, and without a background."""
    with opened(file) as image:
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
            image = image.point(lambda value: value / 256).convert("L")
        if image.mode == "P":
            image = image.convert("RGBA")
        return np.atleast_3d(np.asarray(image.convert(MODES[color_mode])))


def resized(image: np.ndarray, size: tuple[int, int], method: str) -> np.ndarray:
    """Floats of shape (*size, channels). "nearest" keeps the type."""
    if method == "nearest":
        rows, columns = (
            np.minimum((np.arange(new, dtype="f") + 0.5) * np.float32(old / new), old - 1).astype(int)
            for old, new in zip(image.shape, size, strict=False)
        )
        return np.ascontiguousarray(image[rows][:, columns])
    height, width, channels = image.shape
    lower = _weights(height, size[0], method) @ image.reshape(height, -1).astype("float32")
    turned = _weights(width, size[1], method) @ np.ascontiguousarray(lower.T).reshape(width, -1)
    return np.ascontiguousarray(turned.reshape(-1, size[0]).T).reshape(*size, channels)


def cropped(image: np.ndarray, size: tuple[int, int], method: str) -> np.ndarray:
    """The largest middle part with those proportions, resized."""
    height, width = image.shape[:2]
    rows, columns = max(min(height, width * size[0] // size[1]), 1), max(min(width, height * size[1] // size[0]), 1)
    return resized(image[(height - rows) // 2 :, (width - columns) // 2 :][:rows, :columns], size, method)


def padded(image: np.ndarray, size: tuple[int, int], method: str) -> np.ndarray:
    """All of it, as large as fits, on black."""
    shape, wanted = np.array(image.shape[:2], "f"), np.array(size, "f")
    exact = shape / (shape / wanted).max()
    (rows, columns), (top, left) = np.maximum(exact, 1).astype(int), np.maximum((wanted - exact) / 2, 0).astype(int)
    margins = ((top, size[0] - rows - top), (left, size[1] - columns - left), (0, 0))
    return np.pad(resized(image, (int(rows), int(columns)), method), margins)


@functools.lru_cache(1024)
def _weights(old: int, new: int, method: str) -> Any:
    """A sparse matrix with each old pixel's part in each new one."""
    scale = old / new
    centres = (np.arange(new) + 0.5) * scale - 0.5
    radius, weigh = (scale / 2 + 0.5, None) if method == "area" else _FILTERS[method]
    places = np.floor(centres - radius).astype(int) + 1 + np.arange(math.ceil(2 * radius))[:, None]
    distances = abs(places - centres)
    weights = np.minimum(radius - distances, min(scale, 1)) if weigh is None else weigh(distances)
    weights = np.where((distances < radius) & (places >= 0) & (places < old), weights, 0)
    entries = np.indices(places.shape)[1].ravel(), places.clip(0, old - 1).ravel()
    return scipy.sparse.csr_array(((weights / weights.sum(0)).ravel(), entries), (new, old), "float32")
