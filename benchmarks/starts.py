"""Install each contender, and start its processes as its users would."""

import compileall
import importlib.metadata
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import venv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from instep.cluster.heap import allocator_settings
from instep.cluster.network import free_port
from instep.cluster.resources import share_cores, share_gpus, usable_cores, usable_gpus

HERE = Path(__file__).resolve().parent
_HOST = "127.0.0.1"
_LIMIT_SECONDS = 900
# Every contender talks over loopback alone.
COMMON = {"KERAS_BACKEND": "jax", "NO_GCE_CHECK": "true", "no_grpc_proxy": _HOST, "NCCL_SOCKET_IFNAME": "lo"}
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
RELEASE = "b083e33"
INSTALLED = "BENCHMARK_INSTALLED_PEERS"

Variables = dict[str, str]


@dataclass(frozen=True)
class Contender:
    """A script in contenders/, what it needs, and each process's environment. One process is not pinned."""

    script: str
    requirements: Sequence[str] = ()  # none means the environment that runs the benchmark
    processes: Callable[[int], list[Variables]] = lambda workers: [{}]
    arguments: Sequence[str] = ()
    runs: int = 1  # The last counts. The first finds no compiled programs.
    is_one_worker: bool = False  # one process, on one worker's share of the cores

    @property
    def is_launched(self) -> bool:
        return self.script.startswith("with_instep")

    def python(self) -> Path:
        """The interpreter, in an environment that is made on first use."""
        if not self.requirements or os.environ.get(INSTALLED):
            return Path(sys.executable)
        folder = HERE / ".envs" / re.sub(r"\W+", "-", " ".join(self.requirements)).strip("-")
        python, record = folder / "bin" / "python", folder / "requirements.txt"
        wanted = "\n".join(self.requirements)
        if not record.is_file() or record.read_text(encoding="utf-8") != wanted:
            print(f"Installing {' '.join(self.requirements)} in {folder}", file=sys.stderr)
            venv.create(folder, with_pip=True, clear=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *self.requirements], check=True)
            record.write_text(wanted, encoding="utf-8")
        return python

    def measure(self, model: str, workers: int) -> dict[str, float]:
        """Train once, and return the worst worker's value of each figure."""
        launcher = ("-m", "instep", "launch", "--workers", str(workers)) if self.is_launched else ()
        pin = ("taskset", "-c", ",".join(map(str, share_cores(workers)[0]))) if self.is_one_worker else ()
        command = [*pin, self.python(), *launcher, HERE / "contenders" / self.script, model, str(workers)]
        with tempfile.TemporaryDirectory() as folder:
            caches = {name: f"{folder}/{name}" for name in ("INSTEP_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
            for left in reversed(range(self.runs)):
                brevity = {"BENCHMARK_EPOCHS": "2"} if left else {}
                environments = [variables | caches | brevity for variables in self.processes(workers)]
                run_processes([*command, folder, str(time.time()), *self.arguments], environments, Path(folder, "log"))
            results = [json.loads(path.read_bytes()) for path in Path(folder).glob("*.json")]
        return {figure: max(result[figure] for result in results) for figure in results[0]}


def run_processes(command: Sequence[str | Path], environments: list[Variables], log: Path) -> None:
    with log.open("wb") as output:
        processes = [
            subprocess.Popen(
                [*(("taskset", "-c", ",".join(map(str, cores))) if cores else ()), *command],
                env={**os.environ, **COMMON, **variables},
                stdout=output,
                stderr=output,
            )
            for variables, cores in zip(environments, share_cores(len(environments)), strict=True)
        ]
    try:
        if any(process.wait(_LIMIT_SECONDS) for process in processes):
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read_text(encoding='utf-8', errors='replace')}")
    finally:
        for process in processes:
            process.kill()


def free_addresses(count: int) -> list[str]:
    found: set[str] = set()
    while len(found) < count:
        found.add(f"{_HOST}:{free_port(_HOST)}")
    return list(found)


def ranks(workers: int) -> list[Variables]:
    """The variables that torchrun sets, with a thread for each of a worker's cores."""
    job = {"MASTER_ADDR": _HOST, "MASTER_PORT": str(free_port(_HOST)), "WORLD_SIZE": str(workers)}
    return [
        {**job, "RANK": str(rank), "OMP_NUM_THREADS": str(len(cores) or 1), "GLOO_SOCKET_IFNAME": "lo"}
        | ({"CUDA_VISIBLE_DEVICES": gpus[0]} if gpus else {})
        for rank, (cores, gpus) in enumerate(zip(share_cores(workers), share_gpus(workers), strict=True))
    ]


def _apart(workers: int) -> list[Variables]:
    """With the allocator that `instep launch` would give them."""
    return [own | allocator_settings(int(own["OMP_NUM_THREADS"])) for own in ranks(workers)]


def _launched(workers: int) -> list[Variables]:
    """One process, with the allocator that `instep launch --workers 1` would give it."""
    return [allocator_settings(len(usable_cores()))]


def _tensorflow(workers: int) -> list[Variables]:
    cluster = {"worker": free_addresses(workers)}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(workers)]
    return [{"TF_CONFIG": json.dumps(config), "TF_USE_LEGACY_KERAS": "1"} for config in configs]


def _release(workers: int) -> list[Variables]:
    """The source of the last release, from the repository's history, in place of the installed one."""
    if not (folder := HERE / ".envs" / RELEASE).is_dir():
        archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=HERE.parent, capture_output=True, check=True)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
            source.extractall(folder, filter="data")
        compileall.compile_dir(folder, quiet=1)
    return [{"PYTHONPATH": str(folder / "src")}]


_SAME_KERAS = [f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "keras", "scipy")]
_SAME_KERAS += ["jax[cuda12]"] * bool(usable_gpus())
CONTENDERS = {
    "instep": Contender("with_instep.py", arguments=["replica", "none"]),
    "instep-again": Contender("with_instep.py", arguments=["replica", "none"], runs=2),
    "instep-apart": Contender("alone.py", processes=_apart, arguments=["instep", "share"]),
    "instep-alone": Contender("alone.py", arguments=["instep", "whole"]),
    "instep-launched": Contender("alone.py", processes=_launched, arguments=["instep", "whole"]),
    "instep-bfloat16": Contender("with_instep.py", arguments=["replica", "none", "bfloat16"]),
    "keras": Contender("alone.py", arguments=["keras", "whole"]),
    "instep-global": Contender("with_instep.py", arguments=["global", "none"]),
    "instep-optimizer": Contender("with_instep.py", arguments=["replica", "optimizer"]),
    "instep-parameters": Contender("with_instep.py", arguments=["replica", "parameters"]),
    "instep-pipeline": Contender("with_instep.py", arguments=["pipeline=2"]),
    "instep-auto": Contender("with_instep.py", arguments=['parallel="auto"']),
    "instep-one": Contender("alone.py", arguments=["instep", "whole"], is_one_worker=True),
    "instep-one-in-slices": Contender("alone.py", arguments=["instep", "whole", "micro_batch=4"], is_one_worker=True),
    "instep-mesh": Contender("with_instep.py", arguments=["mesh"]),
    "instep-loop": Contender("with_instep_loop.py", arguments=["global"]),
    "instep-run": Contender("with_instep_loop.py", arguments=["run"]),
    "release": Contender("with_instep.py", processes=_release, arguments=["replica", "none"]),
    "release-parameters": Contender("with_instep.py", processes=_release, arguments=["replica", "parameters"]),
    "release-run": Contender("with_instep_loop.py", processes=_release, arguments=["run"]),
    "ddp": Contender("with_ddp.py", ["torch==2.13.0", "numpy"], ranks, ["ddp"]),
    "ddp-compiled": Contender("with_ddp.py", ["torch==2.13.0", "numpy"], ranks, ["compiled"]),
    "ddp-global": Contender("with_ddp.py", ["torch==2.13.0", "numpy"], ranks, ["global"]),
    "fsdp": Contender("with_ddp.py", ["torch==2.13.0", "numpy"], ranks, ["fsdp"]),
    "pipelining": Contender("with_pipelining.py", ["torch==2.13.0", "numpy"], ranks),
    "tensorflow": Contender("with_tensorflow.py", ["tensorflow==2.22.*", "tf_keras==2.22.*"], _tensorflow),
    "keras-distribution": Contender("with_keras_distribution.py", _SAME_KERAS, ranks),
}
TRANSFORMERS = Contender("with_transformers.py", ["torch==2.13.0", "transformers==5.*"], ranks)
