"""An embedding's gradient stays as the rows that were used, and the numbers stay those of stock Keras."""

import re

import instep
from engine.parts import compiled_programs, twins
from engine.test_overlap import train

import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import layers, ops, optimizers
from scenarios.parts import labels, normal

ROWS, WIDTH = 20_000, 8
TABLE_BYTES = 4 * ROWS * WIDTH


def twice(table, x):
    return table(x) * ops.flip(table(x // 2), 1)


def tied(table, x):
    return table(x) + ops.mean(table.embeddings, 0)


class Lookup(layers.Layer):
    def __init__(self, use, **options):
        super().__init__()
        self.use, self.table = use, layers.Embedding(ROWS, WIDTH, "normal", **options)

    def build(self, shape):
        self.table.build(shape)

    def call(self, x):
        return ops.sum(self.use(self.table, x), 1)


def once(table, x):
    return table(x)


# The optimizer, how the table is used, and whether the step leaves the other rows untouched.
CASES = {
    "sgd": (lambda: optimizers.SGD(0.5), once, True),
    "adagrad": (lambda: optimizers.Adagrad(0.5), twice, True),
    "global_clipnorm": (lambda: optimizers.Adagrad(0.5, global_clipnorm=0.01), once, True),
    "clipnorm": (lambda: optimizers.SGD(0.5, clipnorm=0.01), once, True),
    "clipvalue": (lambda: optimizers.SGD(0.5, clipvalue=0.001), once, True),
    "momentum": (lambda: optimizers.SGD(0.5, momentum=0.9), twice, False),
    "adam": (lambda: optimizers.Adam(0.01), once, False),
    "weight_decay": (lambda: optimizers.SGD(0.5, weight_decay=0.1), once, False),
    "ema": (lambda: optimizers.SGD(0.5, use_ema=True), once, False),
    "accumulation": (lambda: optimizers.SGD(0.5, gradient_accumulation_steps=2), once, False),
    "tied": (lambda: optimizers.Adagrad(0.5), tied, False),
}


def compare(strategy, name, with_run=False, **options):
    optimizer, use, _ = CASES[name]

    def make():
        model = keras.Sequential([keras.Input((3,), dtype="int32"), Lookup(use, **options), layers.Dense(2)])
        model.compile(optimizer(), "mse")
        return (model,)

    model, stock = twins(strategy, make)
    for step in range(3):
        x, y = labels(ROWS, 3, 11, 3)[step], normal(11, 2, seed=step)
        x[0], x[-1], x[5, 0] = (0, 7, 7), (7, ROWS - 1, 0), -2  # Rows repeat, within a replica and across them.
        assert np.isfinite(train(strategy, model, x, y, with_run))
        stock.train_on_batch(x, y)
    assert_same(*([own.numpy() for own in (*m.weights, *m.optimizer.variables)] for m in (model, stock)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.every_count(cases="clipnorm|ema|accumulation")
def test_only_the_used_rows_travel_and_where_possible_change(monkeypatch, name):
    programs = compiled_programs(monkeypatch)
    compare(mirrored(3), name)
    if name != "tied":
        sums = [
            line.partition(" all-reduce(")[0] for line in programs[0].as_text().splitlines() if " all-reduce(" in line
        ]
        assert 0 < max(int(size) for line in sums for size in re.findall(r"[\[,](\d+)", line)) < 1000
    if CASES[name][2]:
        assert programs[0].memory_analysis().temp_size_in_bytes < TABLE_BYTES / 10


@pytest.mark.parametrize(
    ("make_strategy", "with_run", "is_sparse"),
    [
        (lambda: mirrored(1), False, True),
        (lambda: mirrored(2), True, True),
        (lambda: mirrored(3, shard="parameters"), False, False),
        (lambda: mirrored(3, shard="optimizer"), True, False),
        (lambda: mirrored(2, micro_batch=2), False, False),
        (lambda: mirrored(2, remat=True), False, True),
        (lambda: instep.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:2"), False, False),
    ],
    ids=["one device", "run", "sharded", "sharded run", "micro_batch", "remat", "central"],
)
def test_under_other_settings(monkeypatch, make_strategy, with_run, is_sparse):
    programs = compiled_programs(monkeypatch)
    compare(make_strategy(), "adagrad", with_run)
    assert not is_sparse or programs[0].memory_analysis().temp_size_in_bytes < TABLE_BYTES / 10


def test_a_regularizer_reaches_every_row():
    compare(mirrored(2), "sgd", embeddings_regularizer=keras.regularizers.L2(0.1))
