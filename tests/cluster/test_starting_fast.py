"""Compiled programs are kept for the next run, and initial weights need few."""

import contextlib
import os
import platform
import sys
from pathlib import Path

from instep.cluster import program_cache
from instep.cluster.program_cache import ProgramCache

import keras
import numpy as np
import pytest
from helpers import INSTEP, assert_same, mirrored, run, script

COUNTING = """
    import instep, jax, keras, numpy as np
    strategy, events = instep.create_strategy(), []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((4, 4, 32)), keras.layers.Conv2D(32, 3)])
        model.compile("sgd", "mse")
    loss = model.fit(np.ones((4, 4, 4, 32)), np.ones((4, 2, 2, 32)), epochs=2, verbose=0).history["loss"][-1]
    print(loss, events.count("compile_requests_use_cache") - events.count("cache_hits"))
"""


@pytest.mark.parametrize(
    "start", [[*INSTEP, "launch", "--workers", 2], pytest.param([sys.executable], marks=pytest.mark.every_count)]
)
def test_a_second_run_compiles_nothing_and_gives_the_same_bits(monkeypatch, start):
    monkeypatch.setenv("INSTEP_CACHE_DIR", "programs")
    first, second = (run([*start, script(COUNTING)]) for _ in range(2))
    (loss, compiled), *_ = (line.split()[-2:] for line in first.stdout.splitlines())
    assert int(compiled) > 0
    assert {tuple(line.split()[-2:]) for line in second.stdout.splitlines()} == {(loss, "0")}
    assert first.stderr == second.stderr == ""


def test_a_program_is_one_workers_and_a_damaged_one_is_missing(tmp_path):
    first, second = (ProgramCache(tmp_path, lambda worker=worker: worker) for worker in range(2))
    first.put("key", b"program")
    assert (first.get("key"), second.get("key"), first.get("other")) == (b"program", None, None)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert first.get("key") is None
    ProgramCache(tmp_path / "gone", lambda: 0).put("key", b"program")
    assert list(tmp_path.iterdir()) == [path]


def test_the_programs_used_longest_ago_make_room_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "MAX_BYTES", 3500)
    cache = ProgramCache(tmp_path, lambda: 0)
    Path("notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate("abcd"):
        cache.put(key, bytes(1000))
        os.utime(cache._path_of(key), (age, age))
    cache.get("a")
    cache.put("e", bytes(1000))
    assert [key for key in "abcde" if cache.get(key)] == list("acde")
    assert Path("notes.txt").exists()


@pytest.mark.parametrize(
    ("name", "warning"), [("", None), ("open", "Other users can write"), ("file", "cannot be used")]
)
def test_folders_that_hold_no_programs(monkeypatch, name, warning):
    Path("open").mkdir(), Path("open").chmod(0o777), Path("file").touch()
    monkeypatch.setenv("INSTEP_CACHE_DIR", name)
    with pytest.warns(match=warning) if warning else contextlib.nullcontext():
        assert program_cache.own_folder.__wrapped__() is None


@pytest.mark.parametrize("shape", [(3, 2, 4), (300, 300), (2, 2**19 + 1), (0, 3)])
def test_initial_weights_are_those_of_stock_keras(shape):
    kinds = keras.initializers
    initializers = [kinds.GlorotUniform(1), kinds.HeNormal(2), kinds.RandomNormal(1, 2, 3), kinds.RandomUniform(seed=4)]
    initializers = initializers[2:] if 0 in shape else initializers[: 1 if shape[1] > 300 else None]
    with mirrored(2).scope():
        made = [keras.Variable(initializer, shape).numpy() for initializer in initializers]
    assert_same(made, [np.asarray(initializer(shape)) for initializer in initializers], rtol=1e-6, atol=1e-6)


def test_keras_loads_without_what_few_programs_use_and_that_still_works():
    program = """
        import sys, instep, keras, numpy as np
        assert not {"scipy.signal", "requests", "jax.experimental.pallas"} & set(sys.modules)
        from keras.src.backend.jax.ops import nn
        from keras.src.callbacks import remote_monitor
        from keras.src.utils import audio_dataset_utils as audio
        audio.wavfile.write("tone.wav", 8000, np.arange(4, dtype="int16"))
        import requests, scipy.io.wavfile, scipy.signal
        assert scipy.io.wavfile.read("tone.wav")[1].tolist() == [0, 1, 2, 3]
        assert audio.signal.resample is scipy.signal.resample and remote_monitor.requests.post is requests.post
        assert nn.splash_attention_mask.CausalMask((2, 2)).shape == (2, 2)
    """
    run([sys.executable, script(program)])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_step_faults_in_no_pages_without_the_launcher():
    program = """
        import resource, instep, keras, numpy as np
        with instep.create_strategy().scope():
            model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4096, "tanh"), keras.layers.Dense(8)])
            model.compile("sgd", "mse")
        x, faults = np.ones((4096, 8), "float32"), []
        for _ in range(8):
            model.train_on_batch(x, x)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(int(np.median(np.diff(faults))))
    """
    assert int(run([sys.executable, script(program)]).stdout) < 1000  # Its activations have 16,384 pages.


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_that_no_longer_fits_its_place_is_not_held_twice():
    program = """
        import time, numpy as np, psutil
        from instep.cluster import heap
        heap.keep_freed_memory()
        heap.tidy()
        process, pins, peaks = psutil.Process(), [], []
        for mib in (200, 220):
            scratch = np.empty((mib, 2**20), "uint8")
            pins.append(np.empty(2**24, "uint8"))  # It lands behind the scratch, whose place then cannot grow.
            for start in range(0, mib, 10):
                scratch[start : start + 10] = 1
                time.sleep(0.03)
            peaks.append(process.memory_info().rss >> 20)
            del scratch
        print(peaks[1] - peaks[0])
    """
    assert int(run([sys.executable, script(program)]).stdout) < 100
