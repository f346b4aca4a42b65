"""Pillow's calls as torchvision makes them for a training crop, and the timing of an input pipeline.

The batches stay uint8 for every contender. Most programs also normalise on the host, which is slower.
"""

import math
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER, BATCH = Path(sys.argv[1]), 32  # rows on each worker


class Crops:
    def __init__(self):
        self.paths = sorted(FOLDER.glob("[!.]*/*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with self.paths[index].open("rb") as file:
            image = Image.open(file).convert("RGB")
        image = image.crop(box(*image.size)).resize((224, 224), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), index % 2


def box(width, height):
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


def report(batches):
    """Write the seconds of the second pass. The first warms up."""
    for _ in range(2):
        started = time.perf_counter()
        ended = max(time.perf_counter() for _ in batches)  # tf.data may wait for its tuner after the last batch.
    (FOLDER / f".seconds-{os.getpid()}").write_text(str(ended - started))
