import os
import signal
from pathlib import Path

import instep

import keras
import numpy as np
from training.parts import eventually


def cluster_of(workers, servers):
    jobs = {"worker": [f"w{n}:1" for n in range(workers)], "ps": [f"p{n}:1" for n in range(servers)]}
    return instep.cluster_resolver.SimpleClusterResolver(instep.ClusterSpec(jobs))


def pids(strategy, job):
    return [task["pid"] for task in strategy.tasks() if task["job"] == job]


def await_workers(strategy):
    eventually(lambda: len(pids(strategy, "worker")) == strategy.num_workers)


def traffic(strategy):
    return sum(task.get("bytes_sent", 0) + task.get("bytes_received", 0) for task in strategy.tasks())


def is_first_time(path):
    """True once, in whichever process asks first."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class KillAt(keras.callbacks.Callback):
    """Kills a process after that many batches of any kind."""

    def __init__(self, batches, pid):
        super().__init__()
        self.left, self.pid = batches, pid

    def count(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            os.kill(self.pid, signal.SIGKILL)

    on_train_batch_end = on_test_batch_end = on_predict_batch_end = count


def embedder(rows, optimizer, width=4, **options):
    keras.utils.set_random_seed(3)
    layers = [keras.layers.Embedding(rows, width, **options), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
    model.compile(optimizer, "mse")
    return model


def lookups(rows, count, seed=0):
    generator = np.random.default_rng(seed)
    return generator.integers(0, rows, (count, 2)), generator.normal(size=(count, 1)).astype("float32")
