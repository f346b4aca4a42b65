"""Plan Llama 3 for H100s, and lower the chosen step for CUDA on logical CPUs, without its weights. See docs/plan.md."""

import collections
import contextlib
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import instep

import click
import numpy as np

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
# The width, the hidden width, the heads and the layers; then the devices and the batch size.
SIZES = {"8b": (4096, 14_336, 32, 32, 8, 64), "70b": (8192, 28_672, 64, 80, 256, 512)}
LENGTH = 2048


class Lowered(BaseException):
    """It carries the program out of `fit`, before any weight is made."""


@click.command()
@click.argument("size", type=click.Choice(list(SIZES)))
@click.option("--layers", type=click.IntRange(1), help="Lower only so many. The plan is that of the whole model.")
def main(size: str, layers: int | None) -> None:
    """Nothing is compiled, since that needs a GPU."""
    *sizes, devices, rows = SIZES[size]
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    instep.set_logical_cpus(devices)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_LLAMA | dict(zip(names, sizes, strict=True))))
        started = time.perf_counter()
        plan = instep.plan(folder, rows, devices, accelerator="h100", sequence_length=LENGTH)
        print(f"{plan}\n\nPlanned in {time.perf_counter() - started:.1f} s")
        started = time.perf_counter()
        text, held = _lowered(plan, folder, rows, layers or sizes[-1])
    counts = collections.Counter(re.findall(r"stablehlo\.(all_\w+|reduce_scatter)", text))
    counts["fused attention"] = text.count("@CustomSPMDPartitioning")  # cuDNN's, before XLA has divided it
    calls = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
    print(f"Lowered in {time.perf_counter() - started:.0f} s, with {calls}")
    print(f"Its state takes {held / 2**30:.2f} GiB of a device")
    kib = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])  # getrusage counts the parent.
    print(f"This process took at most {kib / 2**20:.1f} GiB")


def _lowered(plan: Any, folder: str, rows: int, layers: int) -> tuple[str, int]:
    """The program, and the bytes of its variables on one device."""
    from instep.engine.executor import Executor
    from instep.state.sharding.padding import stored_shape
    from instep.state.sharding.policy import loading
    from instep.tools.hub.language_model import build_model
    from instep.tools.hub.source import Source

    import jax

    def lower(executor: Executor, steps: Any, programs: Any = ()) -> None:
        graph = executor._graph
        state = [
            jax.ShapeDtypeStruct(stored_shape(slot.shape, own), slot.dtype, sharding=own)
            for slot in graph.variables
            for own in [graph.shardings.get(slot, mesh.replicated)]
        ]
        count = len(graph.written)
        traced = executor.executable.jitted.trace(state[:count], state[count:], steps[0])
        held = sum(np.prod(own.sharding.shard_shape(own.shape)) * own.dtype.itemsize for own in state)
        raise Lowered(traced.lower(lowering_platforms=("cuda",)).as_text(), held)

    strategy, tokens = plan.strategy(), np.zeros((rows, LENGTH), "int32")
    mesh = strategy._group.mesh
    mesh.platform = mesh.shard_group.platform = "gpu"  # so that the step takes the path that it would there
    try:
        with mock.patch.object(Executor, "__call__", lower), _with_cudnn(), loading(), strategy.scope():
            model = build_model(Source(folder), "bf16", num_layers=layers)
            model.train_on_batch({"token_ids": tokens, "positions": tokens}, tokens)
    except Lowered as done:
        return done.args
    raise RuntimeError("The step was not lowered.")


def _with_cudnn() -> contextlib.AbstractContextManager[Any]:
    """Keras asks JAX whether the GPU has fused attention."""
    return mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo",
        check_cudnn_version=lambda: 91_000,
        check_compute_capability=lambda least: float(least) <= 9,
        is_cuda_compute_capability_equal=lambda own: float(own) == 9,
    )


if __name__ == "__main__":
    main()
