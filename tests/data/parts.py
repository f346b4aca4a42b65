import json
import struct
import types

from instep import data

import google_crc32c
import numpy as np

LIBRARY = types.SimpleNamespace(
    **{name: getattr(data, name) for name in data.__all__},
    dense=lambda array: array,
    length=lambda line: np.int64(len(line)),
    total=np.sum,
    arange=np.arange,
    size=len,
)


def through_json(state):
    return json.loads(json.dumps(state))


def with_chance(dataset, chance):
    """Now and then, a stage whose order or values tf.data would draw otherwise."""
    stages = [
        lambda: dataset.shuffle(chance.choice([2, 7, 500]), seed=chance.randrange(9)),
        lambda: dataset.map(lambda x: x + np.random.randint(9)),
        lambda: data.Dataset.sample_from_datasets([dataset, data.Dataset.range(9)], [3, 1], seed=5),
    ]
    return chance.choice(stages)() if chance.random() < 0.5 else dataset


def framed(content):
    """As a TFRecord."""

    def checksum(part):
        crc = google_crc32c.value(part)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return (length := struct.pack("<Q", len(content))) + checksum(length) + content + checksum(content)
