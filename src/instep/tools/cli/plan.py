"""`instep plan`."""

import contextlib
import json
import sys

import instep
from instep.base.errors import InputError

import click


@click.command(short_help="Find the cheapest way to fit a model on some devices.")
@click.argument("model")
@click.option("--batch-size", type=click.IntRange(1), metavar="N", required=True, help="Rows a step, on all devices.")
@click.option("--devices", type=click.IntRange(1), metavar="N", required=True, help="The devices, on all workers.")
@click.option("--memory", metavar="SIZE", required=True, help="What one device can spare, such as 16GiB.")
@click.option("--input-shape", metavar="N,N...", help="The shape of one row, if the model does not fix it.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def plan(model: str, batch_size: int, devices: int, memory: str, input_shape: str | None, as_json: bool) -> None:
    """Find the cheapest way to fit a model on some devices, without the devices.

    MODEL is a .keras file, or module:function or file.py:function for a function that returns the model.
    """
    sizes = None if input_shape is None else input_shape.strip("(), ").replace("x", ",").split(",")
    if sizes is not None and not all(size.strip().isdecimal() for size in sizes):
        raise InputError(f"--input-shape is {input_shape!r}. Give whole numbers, as in --input-shape 224,224,3.")
    with contextlib.redirect_stdout(sys.stderr):  # The user's code may print.
        found = instep.plan(model, batch_size, devices, memory, input_shape=sizes and tuple(map(int, sizes)))
    click.echo(json.dumps(found.as_dict(), indent=2) if as_json else str(found))
