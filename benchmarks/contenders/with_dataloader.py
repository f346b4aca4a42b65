"""Images a second through PyTorch's DataLoader, with Pillow's calls as torchvision makes them for a training crop.

The batches stay uint8, as instep's do. Most PyTorch programs also normalise on the host, which is slower.
"""

import math
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image


class Crops(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(Path(folder).glob("[!.]*/*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with self.paths[index].open("rb") as file:
            image = Image.open(file).convert("RGB")
        image = image.crop(box(*image.size)).resize((224, 224), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image)), index % 2


def box(width, height):
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


if __name__ == "__main__":
    folder, workers = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(Crops(folder), 32, True, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(2):  # The first pass warms up.
        started = time.perf_counter()
        rows = sum(len(labels) for _, labels in loader)
    print(rows / (time.perf_counter() - started))
