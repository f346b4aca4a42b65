"""The tutorials' data: noisy 12x12 images, whose class is the row of a bright bar."""

import numpy as np


def load(rows, seed):
    generator = np.random.default_rng(seed)
    images, labels = generator.integers(0, 128, (rows, 12, 12, 1), "uint8"), generator.integers(0, 10, rows, "int32")
    images[np.arange(rows), labels + 1] += 100
    return images, labels


def scaled(rows, seed):
    images, labels = load(rows, seed)
    return images.astype("float32") / 255, labels
