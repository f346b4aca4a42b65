"""`instep plan`."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import instep
from instep.base.errors import InputError
from instep.cluster.launch.environment import MAX_WORKERS
from instep.cluster.launch.supervision import Supervision
from instep.cluster.launch.supervisor import launch
from instep.cluster.resources import usable_gpus

import click

_COUNT = click.IntRange(1)
_MOST_LOGICAL_CPUS = 16


@click.command(short_help="Find the fastest settings that fit a model on some devices.")
@click.argument("model")
@click.option("--batch-size", type=_COUNT, metavar="N", required=True, help="Rows a step, on all devices.")
@click.option("--devices", type=_COUNT, metavar="N", help="The devices, on all workers. [default: this machine's]")
@click.option("--memory", metavar="SIZE", help="What one device can spare, such as 16GiB.")
@click.option("--accelerator", metavar="NAME", help="Such as h100 or tpu-v5e, or local to measure this machine.")
@click.option("--link", metavar="NAME", help="nvlink or pcie; infiniband, ethernet or such as 200gbit; or both.")
@click.option("--devices-per-host", type=_COUNT, metavar="N", help="Those that share the faster link.")
@click.option("--workers", type=click.IntRange(1, MAX_WORKERS), metavar="N", help="Measure N workers on this machine.")
@click.option("--input-shape", metavar="N,N...", help="The shape of one row, if the model does not fix it.")
@click.option("--sequence-length", type=_COUNT, metavar="N", help="The tokens in a row of a language model.")
@click.option("--lora-rank", type=_COUNT, metavar="N", help="Train a published model with LoRA.")
@click.option("--dtype", metavar="NAME", help="fp32 or bf16, for a published model. [default: bf16 on accelerators]")
@click.option("--shard", metavar="WHAT", help="Keep this setting: none, optimizer or parameters.")
@click.option("--tensor", type=_COUNT, metavar="N", help="Keep this setting.")
@click.option("--pipeline", type=_COUNT, metavar="N", help="Keep this setting.")
@click.option("--context", type=_COUNT, metavar="N", help="Keep this setting.")
@click.option("--expert", type=_COUNT, metavar="N", help="Keep this setting.")
@click.option("--shard-group", type=_COUNT, metavar="N", help="Keep this setting.")
@click.option("--micro-batch", type=_COUNT, metavar="N", help="Keep this setting.")
@click.option("--remat/--no-remat", default=None, help="Keep this setting.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def plan(workers: int | None, input_shape: str | None, **arguments: Any) -> None:
    """Find the fastest settings of create_strategy that fit, without the weights or the devices.

    MODEL is a language model's name on Hugging Face, its folder or its config.json; a .keras file; or module:function
    or file.py:function for a function that returns the model.
    """
    sizes = None if input_shape is None else input_shape.strip("(), ").replace("x", ",").split(",")
    if sizes is not None and not all(size.strip().isdecimal() for size in sizes):
        raise InputError(f"--input-shape is {input_shape!r}. Give whole numbers, as in --input-shape 224,224,3.")
    arguments["input_shape"] = sizes and list(map(int, sizes))
    given = {name: value for name, value in arguments.items() if value is not None}
    is_local = given.get("accelerator", "named" if {"devices", "memory"} <= given.keys() and not workers else "local")
    if workers and is_local != "local":
        raise InputError("--workers measures this machine, so it does not go with --accelerator. Use --devices.")
    if workers:
        with tempfile.TemporaryDirectory() as folder:  # The launcher would label each line that a worker prints.
            output = Path(folder, "plan")
            program = ["-m", "instep.tools.cli.plan", json.dumps(given | {"accelerator": "local"}), str(output)]
            if code := launch(program, workers, Supervision()):
                sys.exit(code)
            click.echo(output.read_text("utf-8"))
        return
    if is_local == "local" and 1 < given.get("devices", 1) <= _MOST_LOGICAL_CPUS and not usable_gpus():
        instep.set_logical_cpus(given["devices"])
    click.echo(_plan_as_text(**given))


def _plan_as_text(as_json: bool, **arguments: Any) -> str:
    with contextlib.redirect_stdout(sys.stderr):  # The user's code may print.
        found = instep.plan(**arguments)
    return json.dumps(found.as_dict(), indent=2) if as_json else str(found)


def _as_a_worker(arguments: str, output: str) -> None:
    from instep.cluster import job

    try:
        text = _plan_as_text(**json.loads(arguments))
    except InputError as error:
        click.echo(f"instep: {error}", err=True)
        sys.exit(2)
    if job.workers().is_chief:
        Path(output).write_text(text, "utf-8")


if __name__ == "__main__":
    _as_a_worker(*sys.argv[1:])
