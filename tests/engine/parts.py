"""What the tests of the replica model share."""

import re

import instep
from instep import testing
from instep.engine.executables import OneProgram
from instep.engine.passes import buffers, gathering, overlap, sharded_loops
from instep.testing import strategies as named

import jax
import keras
import numpy as np

TWO = [named.mirrored_2, named.multi_worker_2x1]
LOCAL = testing.generate(testing.combine(strategy=named.mirrored_2, mode=testing.modes))
PAIRS = testing.generate(testing.combine(strategy=TWO, mode=testing.modes))
WORKERS = testing.generate(testing.combine(strategy=named.multi_worker_2x1, mode=testing.modes))


def on(*strategies, **options):
    """Each of these strategies, eager and compiled."""
    return testing.generate(testing.combine(strategy=list(strategies), mode=testing.modes, **options))


def spread(strategy, *values, dtype="float32"):
    """One of `values` on each replica."""
    return strategy.distribute_values_from_function(lambda c: np.asarray(values[c.replica_id_in_sync_group], dtype))


def run(strategy, mode, fn, *args):
    return mode(lambda *args: strategy.run(fn, args))(*args)


def replica_id():
    return instep.get_replica_context().replica_id_in_sync_group


def own(strategy, values):
    """This worker's part of a list that has an entry for each replica."""
    ids = strategy.local_results(strategy.distribute_values_from_function(lambda c: c.replica_id_in_sync_group))
    return [values[replica] for replica in ids]


def listed(value):
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), value)


def assert_each(strategy, value, *expected):
    """`value` has these parts, of which this worker checks its own."""
    assert listed(list(strategy.local_results(value))) == own(strategy, expected)


def loop(strategy, mode, model, optimizer, loss_of, batches):
    """Train as a user would, and list each step's loss."""

    def loss_fn(*batch):
        loss = loss_of(*batch)
        return optimizer.scale_loss(loss), loss

    def replica_step(*batch):
        (_, loss), grads = instep.value_and_grad(loss_fn, model.trainable_variables, has_aux=True)(*batch)
        optimizer.apply(grads, model.trainable_variables)
        return loss

    step = mode(lambda batch: strategy.reduce("sum", strategy.run(replica_step, args=batch), axis=None))
    return [step(batch) for batch in strategy.distribute_dataset(batches)]


def twins(strategy, make):
    """A model and an optimizer in the strategy's scope, and the same outside it."""
    keras.utils.set_random_seed(3)
    with strategy.scope():
        distributed = make()
    keras.utils.set_random_seed(3)
    return *distributed, *make()


def before_each_program(monkeypatch, look):
    """Call `look(jitted, arguments)` before each compiled step runs."""
    stock = OneProgram.__call__

    def call(program, written, read, steps):
        look(program.jitted, (written, read, steps[0]))
        return stock(program, written, read, steps)

    monkeypatch.setattr(OneProgram, "__call__", call)


def compiled_programs(monkeypatch):
    """A list that gains each step that runs, as XLA has compiled it."""
    seen = []
    before_each_program(monkeypatch, lambda jitted, arguments: seen.append(jitted.lower(*arguments).compile()))
    return seen


def collectives(program):
    """Those of a compiled program, or of its text."""
    text = program if isinstance(program, str) else program.as_text()
    return re.findall(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\(", text)


def use_small_buckets(monkeypatch, size):
    """So that a tiny model is gathered as a large one is."""
    for module in (overlap, buffers, gathering, sharded_loops):
        monkeypatch.setattr(module, "BUCKET_BYTES", size)
