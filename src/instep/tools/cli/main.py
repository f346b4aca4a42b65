"""The `instep` command. It imports JAX and Keras only in a process that needs them."""

import dataclasses
import json
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import instep
from instep import __version__
from instep.base.errors import ClusterError, InputError, Preempted
from instep.cluster.launch.environment import MAX_WORKERS
from instep.cluster.launch.hosts import Hosts
from instep.cluster.launch.ray_hosts import RayPlacement
from instep.cluster.launch.supervision import Supervision
from instep.cluster.launch.supervisor import launch, launch_coordinator, launch_on_ray
from instep.tools.cli import lm
from instep.tools.cli.plan import plan
from instep.tools.lm.config import Config as LanguageConfig
from instep.tools.verification import runs
from instep.tools.zoo import flags as zoo_flags
from instep.tools.zoo.config import RECIPES, flag

import click

_WORKERS = click.IntRange(1, MAX_WORKERS)
_SECONDS = click.FloatRange(0, 10**9)
# The flags of `launch` that `train` takes too.
_JOB_FLAGS: dict[str, tuple[Any, str, str]] = {
    "max_restarts": (
        click.IntRange(0),
        "N",
        "Replace a failed worker up to N times. [default: 0; with --max-workers, any]",
    ),
    "stall_timeout": (_SECONDS, "SECONDS", "No progress for so long is a failure. 0 is never. [default: 1800]"),
    "min_workers": (click.IntRange(1), "N", "Be elastic: go on as long as N workers are left, on all hosts together."),
    "max_workers": (click.IntRange(1), "N", "Be elastic: take in hosts as they come, up to N workers."),
    "snapshot_every": (click.IntRange(0), "STEPS", "Copy the state to memory. 0 is never. [default: by its cost]"),
    "job_dir": (str, "DIR", "A folder or bucket that an elastic job's hosts share. [default: under ./.instep]"),
    "host_timeout": (_SECONDS, "SECONDS", "A host that is silent for so long is lost. [default: 15]"),
    "hosts": (str, "A,B...", "The job's machines. Run the same command on each. The first may have a :PORT."),
    "host_index": (click.IntRange(0), "N", "This machine's place in --hosts. [default: found by its address]"),
    "join_timeout": (_SECONDS, "SECONDS", "How long to wait for the other hosts' launchers. [default: 120]"),
    "ps": (_WORKERS, "N", "Train asynchronously, with N parameter servers. The program runs once. It needs Ray."),
    "ray": (str, "ADDRESS", "Place the job on this Ray cluster: its head's HOST:PORT, or auto."),
    "cpus_per_worker": (click.IntRange(1), "N", "What a synchronous worker reserves on Ray. [default: 1]"),
    "gpus_per_worker": (click.IntRange(0), "N", "Likewise. [default: 1 if the cluster has GPUs]"),
}
# What each flag does not go with.
_EXCLUDES = {
    "ps": tuple(name for name in _JOB_FLAGS if name not in ("max_restarts", "stall_timeout", "ps", "ray")),
    "ray": ("hosts", "host_index", "job_dir"),
}


def _job_flags(command: Callable[..., None]) -> Callable[..., None]:
    for name, (kind, metavar, text) in reversed(_JOB_FLAGS.items()):
        command = click.option(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=text)(command)
    return command


def _launch(program: list[str], workers: int, flags: dict[str, Any]) -> None:
    given = {name: value for name, value in flags.items() if value is not None}
    for name, others in _EXCLUDES.items():
        if name in given and (other := next((own for own in others if own in given), None)):
            raise InputError(f"--{other.replace('_', '-')} does not go with --{name}. Leave one of them out.")
    sizes = {name: given[f"{name}_per_worker"] for name in ("cpus", "gpus") if f"{name}_per_worker" in given}
    if sizes and "ray" not in given:
        raise InputError(f"--{next(iter(sizes))}-per-worker is for a Ray cluster. Add --ray ADDRESS, or leave it out.")
    if given.get("ray") in ("", "local"):
        raise InputError("--ray needs a cluster that exists. Give its head's HOST:PORT, or leave --ray out.")
    supervision = Supervision(**{f.name: given[f.name] for f in dataclasses.fields(Supervision) if f.name in given})
    if "ps" in given:
        sys.exit(launch_coordinator(program, workers, given["ps"], supervision, given.get("ray")))
    if "ray" in given:
        sys.exit(launch_on_ray(program, workers, supervision, RayPlacement(given["ray"], **sizes)))
    sys.exit(launch(program, workers, supervision, Hosts.find(given.get("hosts"), given.get("host_index"))))


def _program(command: str, script: str, args: tuple[str, ...]) -> list[str]:
    if not Path(script).is_file():
        found = "is a folder" if Path(script).is_dir() else "does not exist"
        raise InputError(
            f"The script {script} {found}. Give a Python file, as in: instep {command} --workers 2 train.py"
        )
    if script.endswith(".ipynb"):
        raise InputError(
            f"{script} is a notebook. Export it first: jupyter nbconvert --to script {shlex.quote(script)}"
        )
    return [script if script != "-m" else "./-m", *args]


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """The recipe lm has flags of its own."""
        for place in range(1, len(args) if args[0] == "train" else 0):
            if args[place] in ("lm", *RECIPES) and ("=" in args[place - 1] or not args[place - 1].startswith("-")):
                if args[place] != "lm":
                    break
                return "train lm", train_lm, args[1:place] + args[place + 1 :]
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, ClusterError) as error:
            click.echo(f"instep: {error}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except Preempted as stop:
            click.echo(f"instep: the job {stop}", err=True)
            raise
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="instep")
def main() -> None:
    """Train on one device, many devices or many processes, and get the same numbers.

    Exit codes: 0 for success, 2 for bad usage or input, 1 for a run that failed.
    """


@main.command(
    "launch", short_help="Run a script as several workers.", context_settings={"allow_interspersed_args": False}
)
@click.option("--workers", type=_WORKERS, metavar="N", help="The processes on this machine, or on Ray. [required]")
@_job_flags
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def launch_command(workers: int | None, script: str, args: tuple[str, ...], **flags: Any) -> None:
    """Run a Python script as N workers on this machine, or on a Ray cluster.

    Each worker gets its own cores and GPUs, and a TF_CONFIG. Everything after SCRIPT goes to the script. If one worker
    fails or stalls, the job restarts, or else ends with that worker's error and exit code.
    """
    if workers is None:
        raise click.UsageError("Missing option '--workers'. It goes before the script, which gets all that follows it.")
    _launch(_program("launch", script, args), workers, flags)


@main.command(
    short_help="Check that a script trains as it does on one device.",
    context_settings={"allow_interspersed_args": False},
)
@click.option("--replicas", type=int, metavar="N", help="Compare with N logical CPUs in one process. [default: 2]")
@click.option("--workers", type=int, metavar="N", help="Compare with N processes.")
@click.option("--steps", default=runs.STEPS, metavar="N", help="Batches from each dataset's first pass. [default: 3]")
@click.option("--tolerance", default=runs.TOLERANCE, metavar="X", help="A loss's relative gap. [default: 5e-5]")
@click.option("--seed", default=0, metavar="N", help="Unless the script sets its own. [default: 0]")
@click.option("--timeout", default=runs.TIMEOUT_SECONDS, metavar="SECONDS", help="For each run. [default: 1800]")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def verify(script: str, args: tuple[str, ...], timeout: float, **settings: Any) -> None:
    """Check that a script trains on several replicas as it does on one device.

    It runs the script twice for a few steps, on the CPU, and compares batches, losses, gradients, weights and metrics.
    What the script writes is thrown away. Everything after SCRIPT goes to the script.

    Exit codes: 0 if the runs agree, 1 if they differ, 2 if there was nothing to compare.
    """
    misplaced = {own.partition("=")[0] for own in args} & {"--workers", "--replicas"}
    if misplaced and settings["workers"] is None and settings["replicas"] is None:
        click.echo(f"instep: {min(misplaced)} goes to the script. If it is for verify, put it before.", err=True)
    report = runs.compare(runs.settings_for(_program("verify", script, args), **settings), timeout)
    click.echo(report)
    sys.exit(int(bool(report.differences)))


@main.command(
    short_help="Train an image classifier, or fine-tune a language model.",
    cls=zoo_flags.Command,
    params=zoo_flags.options(),
)
@click.argument("recipe", type=click.Choice([*RECIPES, "lm"]))
@click.option("--workers", type=_WORKERS, metavar="N", help="Train in N processes. [default: 1, or 2 beside servers]")
@_job_flags
def train(recipe: str, workers: int | None, **settings: Any) -> None:
    """Train a ready-made image classifier, and score it on the test split.

    digits ships with instep. mnist takes any set in MNIST's format, and cifar10 the binary files. imagenet takes
    TFRecord shards, or your own folder for each class. lm fine-tunes a language model, and has flags of its own: see
    instep train lm --help.

    The Model Garden's spellings work too: -num_gpus 2, --num_gpus=2, -enable_xla true, --noenable_xla.
    """
    if recipe == "lm":
        raise InputError("lm has flags of its own. Put it first, as in: instep train lm --pretrained NAME --data FILE")
    flags = {name: settings.pop(name) for name in _JOB_FLAGS}
    config = zoo_flags.to_config(recipe, settings)
    if config.num_gpus == 0 and not config.tpu and config.distribution_strategy != "tpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # Otherwise JAX would take the GPUs' memory, and the launcher share them.
    is_launched = workers is not None or any(value is not None for value in flags.values())
    has_servers = flags["ps"] is not None or (config.distribution_strategy == "parameter_server" and is_launched)
    if has_servers and config.distribution_strategy not in ("auto", "parameter_server"):
        raise InputError(
            f"--ps does not go with --distribution-strategy {config.distribution_strategy}. Use parameter_server."
        )
    workers, flags["ps"] = workers or 1 + has_servers, flags["ps"] or (1 if has_servers else None)
    if workers == 1 and all(value is None for value in flags.values()):
        instep.zoo.run(config)
    elif config.worker_hosts:
        raise InputError(
            "--worker-hosts is for workers that you start yourself, so it does not go with --workers or the launcher's "
            "other flags. Use --hosts with those."
        )
    elif workers == 1 or has_servers or config.distribution_strategy in ("auto", "multi_worker_mirrored"):
        _launch(["-m", "instep.tools.cli.zoo_worker", "train", json.dumps(dataclasses.asdict(config))], workers, flags)
    else:
        raise InputError(
            f"--distribution-strategy {config.distribution_strategy} trains in one process, not {workers}. "
            "Use multi_worker_mirrored, or leave out --workers."
        )


@click.command(cls=zoo_flags.Command, params=lm.options(lm.TRAINING))
@click.option("--workers", type=_WORKERS, metavar="N", default=1, help="Train in N processes. [default: 1]")
@_job_flags
@click.argument("more_data", metavar="", nargs=-1)
def train_lm(workers: int, more_data: tuple[str, ...], **settings: Any) -> None:
    """Fine-tune a published language model, and export it for transformers.

    Each line of JSON Lines has "text", or "prompt" and "completion", or "messages". Only the answers of the last two
    are learned. Documents are packed into rows, and none attends to another.
    """
    flags = {name: settings.pop(name) for name in _JOB_FLAGS}
    if flags["ps"] is not None:
        raise InputError("lm trains synchronously, so it does not go with --ps. Use --workers alone.")
    if more_data and settings["eval_data"]:
        raise InputError(f"It is unclear whether {more_data[0]} is held out. Put --data or --eval-data before it.")
    settings = lm.given(settings | {"data": settings["data"] + more_data, "lora_rank": settings["lora_rank"] or None})
    LanguageConfig(**settings)
    if workers == 1 and not lm.given(flags):
        lm.work("train", settings)
    else:
        _launch(["-m", "instep.tools.cli.lm", "train", json.dumps(settings)], workers, flags)


@main.command(
    short_help="Classify image files, or continue prompts.", cls=zoo_flags.Command, params=lm.options(lm.PREDICTING)
)
@click.option("--model-dir", metavar="DIR", help="The folder of a finished run of instep train.")
@click.option("--pretrained", metavar="NAME", help="A timm ResNet or a language model on Hugging Face, or its folder.")
@click.option("--workers", type=_WORKERS, metavar="N", default=1, help="Work in N processes on this machine.")
@click.option("--batch-size", type=click.IntRange(1), metavar="N", default=32, help="Rows a step. [default: 32]")
@click.option(
    "--output", metavar="FILE", help="Images need a CSV file. Prompts take CSV or JSON Lines, or are printed."
)
@click.argument("paths", metavar="[PATH|PROMPT]...", nargs=-1)
def predict(workers: int, paths: tuple[str, ...], **settings: Any) -> None:
    """Classify image files, and the images in folders at any depth. Or, with a language model, continue prompts.

    An image that cannot be read is named and left out, and the command then exits 2.

    A file of prompts has one on each line, or is JSON Lines with "prompt" or "messages".
    """
    if bool(settings["model_dir"]) == bool(settings["pretrained"]):
        raise InputError("Give one of --model-dir and --pretrained, such as --pretrained timm/resnet50.a1_in1k.")
    own = lm.given({name: settings.pop(name) for name in lm.PREDICTING})
    if model := lm.model_to_prompt(settings["model_dir"], settings["pretrained"]):
        if not paths and "prompt" not in own:
            raise InputError('There is no prompt to continue. Give --prompt "Some text", or a file of prompts.')
        if idle := own.keys() & {"top_p", "seed"} if not own.get("temperature") else None:
            raise InputError(f"{flag(min(idle))} is for sampling. Give --temperature too, such as 0.8.")
        own |= {"model": model, "paths": paths, "output": settings["output"], "batch_size": settings["batch_size"]}
        if workers > 1:
            _launch(["-m", "instep.tools.cli.lm", "predict", json.dumps(own)], workers, {})
        return lm.work("predict", own)
    if own:
        raise InputError(
            f"{flag(min(own))} is for a language model, and {settings['model_dir'] or settings['pretrained']} has "
            "none. Give the folder of a finished run of instep train lm."
        )
    if not paths or not settings["output"]:
        raise click.UsageError("Missing option '--output'." if paths else "Missing argument 'PATH...'.")
    if workers > 1:
        _launch(["-m", "instep.tools.cli.zoo_worker", "predict", json.dumps(settings), *paths], workers, {})
    from instep.tools.zoo.predicting import classify

    classify(paths, **settings)


@main.command(short_help="Check the versions, the devices and the cluster.")
@click.option("--workers", type=_WORKERS, metavar="N", help="Start N processes on this machine, and check those.")
@click.option(
    "--timeout",
    type=click.FloatRange(1, 10**6),
    metavar="SECONDS",
    default=60,
    help="How long to wait for the other workers. [default: 60]",
)
def doctor(workers: int | None, timeout: float) -> None:
    """Check the versions, the devices and the cluster, and time an all-reduce.

    In a cluster, start it as you would start your script: on every task at once.
    """
    if workers is not None:
        _launch(["-m", "instep.tools.cli.doctor", str(timeout)], workers, {})
    from instep.tools.cli.doctor import examine

    sys.exit(examine(timeout))


main.add_command(plan)
