"""Each worker writes what its datasets gave it, and how much work they took, to found-N.json."""

import contextlib
import gzip
import json
import os
import sys
from pathlib import Path

import instep
from instep.base import storage
from instep.data import Dataset, TextLineDataset, TFRecordDataset
from instep.data.files import parquet
from instep.training.strategies.base import workers_of

import keras
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from data.parts import LIBRARY, with_chance
from data.pipelines import ENDINGS, build, plain

strategy, ROWS = instep.create_strategy(), 1024
calls, bytes_read, found = [], [], {}


def counting(owner, name, size):
    stock = getattr(owner, name)
    setattr(owner, name, lambda *a, **k: bytes_read.append(size(data := stock(*a, **k))) or data)


counting(storage, "read_range", len)
counting(gzip.GzipFile, "read", len)
counting(parquet.Parquet, "read", lambda block: 700 * block.units)
parquet._PART_ROWS = 10


class Source:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return noted(np.int64(index))


def noted(value):
    calls.append(np.size(value))
    return value + np.random.rand(*np.shape(value))


def number_in(record):
    return noted(np.frombuffer(record, "<i8", 1)[0])


def rows():
    return Dataset.from_tensor_slices(np.arange(ROWS))


WORK = {
    "before": lambda: rows().map(noted).shuffle(100).batch(32),
    "between": lambda: rows().shuffle(ROWS).map(noted, 2).batch(32).prefetch(2),
    "after": lambda: rows().shuffle(ROWS).batch(16).map(noted),
    "across rows": lambda: rows().batch(16).map(lambda x: noted(x - x.mean())[::-1], 2).prefetch(2),
    "filtered": lambda: rows().map(noted).filter(lambda x: x % 3 > 1).shuffle(50).batch(32),
    "a predicate": lambda: rows().filter(lambda x: noted(x) % 3 > 1).batch(32),
    "padded": lambda: rows().map(lambda x: np.full(x % 7, noted(x))).padded_batch(32, padding_values=-1),
    "loaded": lambda: Dataset.range(128).flat_map(lambda x: Dataset.from_tensor_slices(noted(np.full(8, x)))).batch(32),
    "a source": lambda: Dataset.from_source(Source()).shuffle(ROWS).batch(32),
    "a generator": lambda: Dataset.from_generator(lambda: range(ROWS)).map(noted).batch(32),
    "lines": lambda: TextLineDataset("a.txt").map(lambda line: noted(int(line))).shuffle(50).batch(32),
    "records": lambda: TFRecordDataset(Dataset.list_files("*.tfrecord"), num_parallel_reads=2).map(number_in).batch(32),
    "gzip": lambda: TFRecordDataset([f"{n}.tfrecord.gz" for n in range(4)]).map(number_in).batch(32).prefetch(2),
    "csv": lambda: Dataset.from_files("a.csv").map(lambda row: noted(row["id"]) + len(row["text"])).batch(32),
    "parquet": lambda: Dataset.from_files("a.parquet").shuffle(50).batch(16).map(lambda rows: noted(rows["id"])),
}


def pieces(batches):
    return [plain(keras.tree.map_structure(np.asarray, strategy.local_results(batch)[0])) for batch in batches]


def distributed(dataset):
    return strategy.distribute_dataset(dataset, instep.InputOptions(fetch_to_device=False))


@contextlib.contextmanager
def failing(name):
    try:
        yield
    except (instep.InputError, instep.ClusterError, ZeroDivisionError) as error:
        found[name] = f"{type(error).__name__}: {error}"


for name, make in WORK.items():
    keras.utils.set_random_seed(0 if strategy.is_chief else os.getpid())
    calls.clear(), bytes_read.clear()
    batches = pieces(distributed(make()))
    found[name] = {"batches": batches, "calls": sum(calls), "bytes": sum(bytes_read)}
del ENDINGS["rows"]
for case in range(int(sys.argv[1])):
    keras.utils.set_random_seed(0 if strategy.is_chief else os.getpid())
    dataset = distributed(build(LIBRARY, case, with_chance))
    first, batches = pieces(dataset), iter(dataset)
    second = pieces(batch for _, batch in zip(range(len(first) // 2), batches, strict=False))
    (resumed := distributed(build(LIBRARY, case, with_chance))).set_state(json.loads(json.dumps(batches.get_state())))
    found[str(case)] = {"batches": first + second + pieces(resumed)}

keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
calls.clear()
scale, noise = keras.layers.Rescaling(1 / ROWS), keras.layers.GaussianNoise(0.1)
labelled = rows().shuffle(ROWS).map(lambda x: (noted(x)[None], x % 2)).batch(12)
labelled = labelled.map(lambda x, y: (noise(scale(x), training=True), y), 2).prefetch(2)
model.fit(labelled, epochs=2, verbose=0, class_weight={0: 1, 1: 3})
found["fit"] = {"weights": plain(model.get_weights()), "calls": sum(calls)}

with failing("a bad line"):
    pieces(distributed(Dataset.from_files("bad.csv").batch(500).prefetch(2)))
with failing("a bad row"):
    pieces(distributed(rows().batch(8).map(lambda x: x * (1 // (int(x[0]) - 40)))))
with failing("unequal rows"):
    pieces(distributed(Dataset.range(4).map(np.ones).batch(4)))
for name, dataset in {"a count of rows": rows(), "a count of batches": rows().batch(8)}.items():
    calls.clear()
    with failing(name):
        counted = dataset.map(lambda x: calls.append(1) or x * len(calls) + len(calls))
        pieces(distributed(counted.batch(8) if "rows" in name else counted))
Path(f"found-{strategy.num_workers}-{workers_of(strategy).rank}.json").write_text(json.dumps(found))
