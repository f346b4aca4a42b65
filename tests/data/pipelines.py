"""Seeded random pipelines, which build on tf.data and on instep alike.

`python pipelines.py`, where TensorFlow is installed, writes the files in `recorded`, and what tf.data makes of each.
"""

import json
import random
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("recorded")
COUNT = 400


def files(pattern):
    return sorted(map(str, RECORDED.glob(pattern)))


def number_in(library, record):
    return library.parse_example(record, {"number": library.FixedLenFeature([], "int64")})["number"]


def all_of(library, records):
    features = {
        "number": library.FixedLenFeature([], "int64"),
        "name": library.FixedLenFeature([], "string"),
        "pair": library.FixedLenFeature([2], "float32", [0.5, 1.5]),
        "digits": library.FixedLenSequenceFeature([], "int64", True, -1),
        "more": library.VarLenFeature("int64"),
    }
    found = library.parse_example(records, features)
    return found | {"more": library.dense(found["more"])}


# Each takes the library and a random generator. All elements are int64 numbers, until an ending.
SOURCES = {
    "range": lambda lib, c: lib.Dataset.range(c.randrange(50)),
    "slices": lambda lib, c: lib.Dataset.from_tensor_slices(np.arange(c.randrange(1, 70)) * 3 % 17),
    "lines": lambda lib, c: lib.TextLineDataset(files("*.txt"), num_parallel_reads=c.choice([None, 2])).map(lib.length),
    "gzipped lines": lambda lib, c: lib.TextLineDataset(files("*.txt.gz"), "GZIP").map(lib.length),
    "records": lambda lib, c: lib.TFRecordDataset(files("*.tfrecord"), num_parallel_reads=c.choice([None, 2, 3])).map(
        lambda record: number_in(lib, record)
    ),
    "gzipped records": lambda lib, c: lib.TFRecordDataset(files("*.tfrecord.gz"), compression_type="GZIP").map(
        lambda record: number_in(lib, record)
    ),
    "listed": lambda lib, c: (
        lib.Dataset.list_files(str(RECORDED / "*.tfrecord"), shuffle=False)
        .interleave(lib.TFRecordDataset, c.randrange(1, 4), c.randrange(1, 4), c.choice([None, -1]))
        .map(lambda record: number_in(lib, record))
    ),
}
STAGES = {
    "map": lambda lib, c, d: d.map(lambda x: x * 3 + 1, num_parallel_calls=c.choice([None, 3]), deterministic=True),
    "filter": lambda lib, c, d: d.filter(lambda x: x % 3 > 0),
    "flat_map": lambda lib, c, d: d.flat_map(lambda x: lib.Dataset.range(x, x + x % 3)),
    "interleave": lambda lib, c, d: d.interleave(
        lambda x: lib.Dataset.range(x % 5).map(lambda y: y + x), c.randrange(1, 5), c.randrange(1, 4)
    ),
    "unbatch": lambda lib, c, d: d.batch(c.randrange(1, 9), c.random() < 0.5).map(lambda x: x[::-1]).unbatch(),
    "rebatch": lambda lib, c, d: d.batch(4).rebatch(c.randrange(1, 7), c.random() < 0.5).map(lib.total),
    "enumerate": lambda lib, c, d: d.enumerate(c.randrange(5)).map(lambda n, x: n * 7 + x),
    "concatenate": lambda lib, c, d: d.concatenate(d.take(c.randrange(9))).concatenate(lib.Dataset.range(3)),
    "sample": lambda lib, c, d: lib.Dataset.sample_from_datasets([lib.Dataset.range(5), d], [0.0, 1.0], seed=1),
    "window": lambda lib, c, d: (
        d.window(c.randrange(1, 5), c.randrange(1, 6), c.randrange(1, 3), c.random() < 0.5)
        .flat_map(lambda own: own.batch(9))
        .map(lib.total)
    ),
    "zip": lambda lib, c, d: lib.Dataset.zip((d, d.skip(1))).map(lambda a, b: a * 2 + b),
    "repeat": lambda lib, c, d: d.repeat(c.randrange(4)),
    "endless": lambda lib, c, d: d.repeat().take(c.randrange(150)),
    "shard": lambda lib, c, d: d.shard(3, c.randrange(3)),
    "skip": lambda lib, c, d: d.skip(c.randrange(40)),
    "cache": lambda lib, c, d: d.cache(),
    "prefetch": lambda lib, c, d: d.prefetch(2),
    "apply": lambda lib, c, d: d.apply(lambda own: own.skip(1)),
}
ENDINGS = {
    "rows": lambda lib, c, d: d,
    "batches": lambda lib, c, d: d.batch(c.randrange(1, 12), num_parallel_calls=c.choice([None, 2])),
    "buckets": lambda lib, c, d: d.map(lambda x: (lib.arange(x % 9) + x, x)).bucket_by_sequence_length(
        lambda row, _: lib.size(row),
        [3, 6, 10],
        [4, 3, 2, 1],
        pad_to_bucket_boundary=c.random() < 0.5,
        drop_remainder=c.random() < 0.5,
    ),
}
WHOLE = {
    "lines": lambda lib: lib.TextLineDataset(files("*.txt")),
    "examples": lambda lib: lib.TFRecordDataset(files("a.tfrecord")).map(lambda own: all_of(lib, own)),
    "batches of examples": lambda lib: lib.TFRecordDataset(files("a.tfrecord")).batch(4).map(lambda b: all_of(lib, b)),
}


def build(library, case, more=lambda dataset, chance: dataset):
    """`more` may add a stage after each."""
    if case in WHOLE:
        return WHOLE[case](library)
    chance, other = random.Random(int(case)), random.Random(f"more {case}")
    dataset = more(chance.choice(list(SOURCES.values()))(library, chance), other)
    for stage in chance.choices(list(STAGES.values()), k=chance.randrange(4)):
        dataset = more(stage(library, chance, dataset), other)
    return chance.choice(list(ENDINGS.values()))(library, chance, dataset)


def plain(value):
    """As JSON holds it."""
    if isinstance(value, dict):
        return {key: plain(own) for key, own in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, tuple | list):
        return list(map(plain, value))
    return value.decode() if isinstance(value, bytes) else value


def record():
    import gzip
    import types

    import tensorflow as tf

    def example(number):
        kinds = {"number": ("int64", [number]), "name": ("bytes", [b"n%d\0" % number])}
        kinds |= {"pair": ("float", [number / 4, 2])} if number % 2 else {}
        kinds |= {name: ("int64", range(number % n)) for name, n in (("digits", 4), ("more", 3)) if number % n}
        lists = {"int64": tf.train.Int64List, "bytes": tf.train.BytesList, "float": tf.train.FloatList}
        own = {name: tf.train.Feature(**{f"{k}_list": lists[k](value=v)}) for name, (k, v) in kinds.items()}
        return tf.train.Example(features=tf.train.Features(feature=own)).SerializeToString(deterministic=True)

    for name, numbers in {"a": range(11), "b": range(20, 85), "c": (), "d": range(90, 95)}.items():
        for suffix, options in (("", None), (".gz", "GZIP")):
            with tf.io.TFRecordWriter(str(RECORDED / f"{name}.tfrecord{suffix}"), options) as writer:
                for number in numbers:
                    writer.write(example(number))
    texts = {"a": "one\r\n\r\nthree é\r\n  four", "b": "".join("x" * (n * 37 % 400) + "\n" for n in range(45))}
    for name, text in texts.items():
        (RECORDED / f"{name}.txt").write_bytes(text.encode())
        (RECORDED / f"{name}.txt.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    library = types.SimpleNamespace(
        **{name: getattr(tf.data, name) for name in ("Dataset", "TextLineDataset", "TFRecordDataset")},
        **{name: getattr(tf.io, name) for name in ("FixedLenFeature", "FixedLenSequenceFeature", "VarLenFeature")},
        parse_example=tf.io.parse_example,
        dense=tf.sparse.to_dense,
        length=lambda line: tf.cast(tf.strings.length(line, unit="UTF8_CHAR"), "int64"),
        total=tf.reduce_sum,
        arange=tf.range,
        size=tf.size,
    )
    cases = {case: plain(list(build(library, case).as_numpy_iterator())) for case in [*WHOLE, *map(str, range(COUNT))]}
    text = json.dumps({"tensorflow": tf.__version__, "cases": cases}, separators=(",", ":"))
    (RECORDED / "elements.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    record()
