"""What accelerators and containers do differently, imitated on CPUs."""

import json
import math
import os
import sys
from pathlib import Path

import instep
from instep.cluster import resources
from instep.cluster.process_group import ProcessGroup
from instep.engine.kernels import onednn

import numpy as np
import pytest
from helpers import assert_same, launch, run, script

BACKWARDS = """
    import json, instep, jax, keras, numpy as np
    from instep import dtensor
    initialize = jax.distributed.initialize
    jax.distributed.initialize = lambda process_id, **rest: initialize(process_id=1 - process_id, **rest)
    instep.set_logical_cpus(2)
    strategy, rows = instep.create_strategy(), np.arange(4.0)
    task, mesh = strategy.cluster_resolver.task_id, dtensor.create_mesh({"batch": 4})
    assert (jax.process_index(), strategy.is_chief) == (1 - task, task == 0)
    found = []
    for own in (strategy, instep.MeshStrategy(mesh)):
        (batch,) = own.distribute_dataset([rows])
        pipelines = own.distribute_datasets_from_function(lambda context: [rows[2 * task + n :][:1] for n in (0, 1)])
        everyones = lambda piece: instep.get_replica_context().all_gather(piece, 0)
        for pieces in (batch, next(iter(pipelines))):
            found += [own.gather(pieces, 0), own.local_results(own.run(everyones, (pieces,)))[0]]
            found.append(instep.function(lambda pieces: own.gather(pieces, 0))(pieces))
    found.append(dtensor.pack([rows[2 * task + n :][:1] for n in (0, 1)], dtensor.Layout(["batch"], mesh)))
    with instep.create_strategy(shard="parameters").scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2**14, kernel_initializer="ones")])
        model.compile("sgd", "mse")
    with instep.Checkpoint("saved", model=model) as checkpoint:
        checkpoint.save(1)
    model.set_weights([0 * weight for weight in model.get_weights()])
    instep.Checkpoint("saved", model=model).restore()
    found.append(model.predict(rows[:, None], verbose=0)[:, -1])
    print(json.dumps([mesh.local_devices()[0], [np.asarray(own).tolist() for own in found]]))
"""


@pytest.mark.every_count
def test_rows_keep_the_order_of_the_tasks_where_jax_numbers_them_otherwise_as_on_a_tpu_slice():
    first, second = sorted(line for line in launch(2, script(BACKWARDS)).stdout.splitlines() if "/job:" in line)
    for task, line in enumerate((first, second)):
        name, found = json.loads(line.partition("] ")[2])
        assert name == f"/job:worker/replica:0/task:{task}/device:CPU:0"
        assert_same(found, [np.arange(4.0)] * 14)


TUNING = """
    import json, os, instep, jax, numpy as np
    from instep.base.adapters import jax_runtime
    from jax._src import compiler
    strategy, events, options = instep.create_strategy(), [], []
    jax_runtime.compile_deterministically("cpu")
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
    stock = compiler.compile_or_get_cached
    overrides = lambda given: [own.env_option_overrides for own in given if hasattr(own, "env_option_overrides")]
    compiler.compile_or_get_cached = lambda *given: (options.extend(overrides(given)), stock(*given))[1]
    mesh = instep.dtensor.create_mesh()
    spread = instep.dtensor.relayout(np.arange(4.0), instep.dtensor.Layout(["x"], mesh))

    def hits_when_repeated(array):
        for _ in range(2):
            events.clear()
            assert jax.jit(lambda own: own.sum() + 1)(array) == 7
        return [events.count("cache_hits"), dict(options[-1])]

    found = [hits_when_repeated(spread)]
    os.environ["XLA_FLAGS"] += " --xla_gpu_deterministic_ops=false"
    print(json.dumps([*found, hits_when_repeated(spread), hits_when_repeated(np.arange(4.0))]))
"""


def test_a_gpus_programs_are_deterministic_or_else_no_worker_takes_a_shared_one_from_its_cache():
    fixed = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}
    found = [json.loads(line.partition("] ")[2]) for line in launch(2, script(TUNING)).stdout.splitlines()]
    assert found == [[[1, fixed], [0, {}], [1, {}]]] * 2


class Told(ProcessGroup):
    """The second of two workers, which hears that the first has these GPUs."""

    names, rank = ("worker 0", "worker 1"), 1

    def __init__(self, gpus, choice="all"):
        self._first = [["another container", []], gpus, choice]

    def gather(self, place, value=None):
        return [self._first, value]


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (Told(["GPU-a", "GPU-b", "GPU-c", "GPU-d"]), "2,3"),
        (Told(["GPU-w", "GPU-x", "GPU-y", "GPU-z"]), "0,1,2,3"),  # on another machine
        (Told(["GPU-a", "GPU-b", "GPU-c", "GPU-d"], "0,1"), "0,1,2,3"),  # JAX's own setting divides them.
        (Told(["GPU-a"]), None),
    ],
)
def test_workers_that_see_the_same_gpus_divide_them(monkeypatch, first, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setattr(resources, "usable_gpus", lambda: list("0123"))
    monkeypatch.setattr(resources, "installed_gpus", lambda: [f"GPU-{letter}" for letter in "abcd"])
    if expected is None:
        with pytest.raises(instep.InputError, match="worker 1 and worker 0 see some of the same GPUs"):
            resources.divide_machine(first, False, "all")
    else:
        resources.divide_machine(first, False, "all")
        assert os.environ["CUDA_VISIBLE_DEVICES"] == expected


def test_workers_under_tf_config_divide_their_gpus():
    program = script("""
        import os, instep
        from instep.base.adapters import jax_runtime
        from instep.cluster import resources
        resources.usable_gpus = resources.installed_gpus = lambda: ["GPU-a", "GPU-b"]
        jax_runtime.own_gpu_choice = lambda: "all"
        instep.create_strategy()
        print(os.environ["CUDA_VISIBLE_DEVICES"])
    """)
    assert sorted(launch(2, program).stdout.splitlines()) == ["[worker 0] GPU-a", "[worker 1] GPU-b"]


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/own", {"pod/cpu.max": "250000 100000", "pod/own/cpu.max": "800000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("3:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_quota_of_a_control_group(tmp_path, groups, files, expected):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": text for n, text in files.items()}}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    assert resources._quota(tmp_path) == expected


def test_threads_keep_to_the_quota_and_to_omp_num_threads(monkeypatch):
    monkeypatch.setattr(resources, "_core_count", lambda: 96)
    monkeypatch.setattr(resources, "_quota", lambda: 4)
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "96")
    assert (onednn.threads_for(1), resources.thread_settings(2)) == (4, {"PJRT_NPROC": "2", "OMP_NUM_THREADS": "2"})
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert (onednn.threads_for(1), resources.usable_threads()) == (3, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names threads there")
def test_xla_keeps_to_the_quota(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    program = script("""
        import pathlib
        from instep.cluster import resources
        resources._core_count, resources._quota = lambda: 96, lambda: 5
        import instep
        instep.create_strategy()
        print(sum("XLAEigen" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
    """)
    assert run([sys.executable, program]).stdout == "5\n"
