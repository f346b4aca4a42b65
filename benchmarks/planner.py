"""Hold the planner's memory, step time and choice against real steps on worker processes. See docs/plan.md."""

import ctypes
import dataclasses
import json
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import instep
from instep.state.parallelism import Parallelism

import click
import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "contenders"))

FULL, OPTIMIZER = {"shard": "parameters"}, {"shard": "optimizer"}
# For each model: the workers, the batch size and the settings.
MAIN = {
    "transformer": (2, 8, [{}, FULL, {"tensor": 2}, {**OPTIMIZER, "micro_batch": 1}]),
    "llama": (2, 8, [{}, OPTIMIZER, {**FULL, "remat": True}, {**FULL, "micro_batch": 2, "remat": True}]),
    "resnet20": (2, 256, [{}, FULL, {"remat": True}, {**OPTIMIZER, "remat": True}]),
}
# These were first run when the planner's rules were finished.
FURTHER = {
    "gpt2": (2, 8, [{}, {**FULL, "micro_batch": 2}]),
    "qwen with LoRA": (2, 4, [FULL, {"tensor": 2, "remat": True}]),
    "mlp": (1, 2048, [{}, {"micro_batch": 512}]),
}
_ROTARY = {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
CONFIGS = {
    "llama": {"model_type": "llama", "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
    | {"vocab_size": 8000, **_ROTARY},
    "gpt2": {"model_type": "gpt2", "n_embd": 320, "n_head": 5, "n_layer": 4, "vocab_size": 20_001},
    "qwen with LoRA": {"model_type": "qwen2", "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 4}
    | {"vocab_size": 12_000, **_ROTARY},
}
LENGTH, STEPS = 256, 5


@click.command()
@click.option("--further", is_flag=True, help="Measure the further configurations, and not the twelve.")
@click.option("--model", "models", multiple=True, help="Only this model.")
@click.option("--worker", hidden=True)
def main(further: bool, models: tuple[str, ...], worker: str | None) -> None:
    """Each configuration runs in fresh processes. So does the planner's own choice, if it is not among them."""
    if worker:
        return _as_a_worker(*json.loads(worker))
    print(
        f"{'':62}{'MiB on a worker':^27}{'ms a step':^27}\n{'':62}" + f"{'planned':>9}{'measured':>9}{'error':>9}" * 2
    )
    for name, (workers, rows, listed) in (FURTHER if further else MAIN).items():
        if models and name not in models:
            continue
        plan = _launch(workers, name, rows, None)
        chosen, seconds = plan["recommended"]["settings"], []
        for settings in [*listed, *[chosen] * (chosen not in listed)]:
            found = _launch(workers, name, rows, settings)
            option = found["planned"]
            pairs = [(option["total_bytes"], found["bytes"], 2**-20), (option["step_seconds"], found["seconds"], 1000)]
            figures = "".join(f"{a * unit:9.0f}{b * unit:9.0f}{a / b - 1:+9.0%}" for a, b, unit in pairs)
            print(f"{name + ', ' + option['name']:62}{figures}", flush=True)
            seconds.append((found["seconds"], settings == chosen))
        slower = next(own for own, is_chosen in seconds if is_chosen) / min(seconds)[0] - 1
        print(f"  It chose {plan['recommended']['name']}, which took {slower:.0%} longer than the fastest.")


def _launch(workers: int, *arguments: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        command = ["launch", "--workers", str(workers), __file__, "--worker", json.dumps([folder, *arguments])]
        subprocess.run([sys.executable, "-m", "instep", *command], check=True, stdout=sys.stderr)
        found = [json.loads(path.read_text()) for path in Path(folder).glob("worker-*")]
        return max(found, key=lambda own: own.get("bytes", 0))


def _as_a_worker(folder: str, name: str, rows: int, settings: dict[str, Any] | None) -> None:
    strategy = None if settings is None else instep.create_strategy(**settings)
    source, options, build, batch = _workload(name, rows, Path(tempfile.mkdtemp(dir=folder)))
    if strategy is None:
        found = instep.plan(source, rows, **options).as_dict()
    else:
        with strategy.scope():
            model = build()
        model.train_on_batch(*batch)
        # The plan is made just before the steps, since a shared machine's speed drifts.
        planned = instep.plan(source, rows, **options, **dataclasses.asdict(Parallelism(**settings))).options[0]
        found = _measure(model, batch) | {"planned": planned.as_dict()}
    with tempfile.NamedTemporaryFile("w", prefix="worker-", dir=folder, delete=False) as file:
        json.dump(found, file)


def _workload(name: str, rows: int, folder: Path) -> tuple[Any, dict[str, Any], Any, Any]:
    """What the planner gets, its further arguments, a function that builds the model, and a batch."""
    import keras
    import keras_models

    random = np.random.default_rng(0)
    tokens = random.integers(0, 8000, (rows, LENGTH), "int32")
    if name in CONFIGS:
        from instep.tools.hub.language_model import build_model
        from instep.tools.hub.source import Source

        (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
        rank = 8 if "LoRA" in name else None
        batch = {"token_ids": tokens, "positions": np.tile(np.arange(LENGTH, dtype="int32"), (rows, 1))}, tokens
        options = {"sequence_length": LENGTH, "lora_rank": rank}
        return folder, options, lambda: build_model(Source(folder), "fp32", rank), batch

    def build() -> keras.Model:
        if name == "transformer":
            make = runpy.run_path(str(HERE.parent / "examples" / "language_model.py"))["make_model"]
            return make(LENGTH, width=512, heads=8, blocks=4, vocabulary=8000)
        if name == "resnet20":
            return keras_models.build(keras, name)
        hidden = [keras.layers.Dense(2048, "relu") for _ in range(4)]
        model = keras.Sequential([keras.Input((1024,)), *hidden, keras.layers.Dense(10)])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    if name == "transformer":
        return build, {}, build, (tokens, tokens)
    shape = (32, 32, 3) if name == "resnet20" else (1024,)
    return build, {}, build, (random.random((rows, *shape), "float32"), random.integers(0, 10, rows, "int32"))


def _measure(model: Any, batch: Any) -> dict[str, float]:
    """The most resident memory during the steps, less what stays once the arrays are gone, and the median step."""
    import jax

    trim = ctypes.CDLL(None).malloc_trim
    trim(0)  # The compiler's memory is no part of a step's.
    Path("/proc/self/clear_refs").write_text("5")
    times = []
    for _ in range(1 + STEPS):
        start = time.perf_counter()
        model.train_on_batch(*batch)
        jax.block_until_ready(jax.live_arrays())
        times.append(time.perf_counter() - start)
    peak, shared = _bytes("status", "VmHWM"), _bytes("smaps_rollup", "Pss_Shmem")
    for array in jax.live_arrays():
        array.delete()
    trim(0)
    return {"bytes": peak - _bytes("status", "VmRSS") + shared, "seconds": statistics.median(times[1:])}


def _bytes(file: str, name: str) -> int:
    return 1024 * int(re.findall(rf"^{name}:\s+(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[0])


if __name__ == "__main__":
    main()
