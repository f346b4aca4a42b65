"""The `instep` command. It imports JAX and Keras only in a process that needs them."""

import dataclasses
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import instep
from instep import __version__
from instep.base.errors import ClusterError, InputError, Preempted
from instep.tools.cli import lm
from instep.tools.cli.launching import JOB_FLAGS, WORKERS, job_flags, print_manifests, start
from instep.tools.cli.plan import plan
from instep.tools.cli.status import status
from instep.tools.lm.config import Config as LanguageConfig
from instep.tools.verification import runs
from instep.tools.zoo import flags as zoo_flags
from instep.tools.zoo.config import RECIPES, flag

import click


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
@click.option(
    "--workers",
    type=WORKERS,
    metavar="N",
    help="The processes on this machine, on Ray or on Kubernetes. [default: its share of --max-workers]",
)
@job_flags
@click.option("--kubernetes", is_flag=True, help="Run nothing, and print the manifests of a job with a pod a worker.")
@click.option("--image", metavar="IMAGE", help="The pods'. SCRIPT is a path in it.")
@click.option("--name", metavar="NAME", help="That of the Job, its Service and its Secret. [default: instep]")
@click.option("--claim", metavar="NAME", help="A PersistentVolumeClaim that all pods mount at /shared.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def launch_command(workers: int | None, kubernetes: bool, script: str, args: tuple[str, ...], **flags: Any) -> None:
    """Run a Python script as N workers on this machine, on several, or on a Ray cluster.

    Each worker gets its own cores and GPUs, and a TF_CONFIG. Everything after SCRIPT goes to the script. If one worker
    fails or stalls, the job goes on without it, or restarts, or else ends with that worker's error and exit code.
    """
    if workers is None and flags["max_workers"] is None:
        raise click.UsageError("Missing option '--workers'. It goes before the script, which gets all that follows it.")
    pods = {name: value for name in ("image", "name", "claim") if (value := flags.pop(name)) is not None}
    if kubernetes:
        return print_manifests([script, *args], workers, flags, pods)
    if pods:
        raise InputError(f"--{next(iter(pods))} is for --kubernetes. Add that, or leave it out.")
    start(_program("launch", script, args), workers, flags)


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
@click.option("--workers", type=WORKERS, metavar="N", help="Train in N processes. [default: 1, or 2 beside servers]")
@job_flags
def train(recipe: str, workers: int | None, **settings: Any) -> None:
    """Train a ready-made image classifier, and score it on the test split.

    digits ships with instep. mnist takes any set in MNIST's format, and cifar10 the binary files. imagenet takes
    TFRecord shards, or your own folder for each class. lm fine-tunes a language model, and has flags of its own: see
    instep train lm --help.

    The Model Garden's spellings work too: -num_gpus 2, --num_gpus=2, -enable_xla true, --noenable_xla.
    """
    if recipe == "lm":
        raise InputError("lm has flags of its own. Put it first, as in: instep train lm --pretrained NAME --data FILE")
    flags = {name: settings.pop(name) for name in JOB_FLAGS}
    config = zoo_flags.to_config(recipe, settings)
    if config.num_gpus == 0 and not config.tpu and config.distribution_strategy != "tpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # Otherwise JAX would take the GPUs' memory, and the launcher share them.
    is_launched = workers is not None or any(value is not None for value in flags.values())
    has_servers = flags["ps"] is not None or (config.distribution_strategy == "parameter_server" and is_launched)
    if has_servers and config.distribution_strategy not in ("auto", "parameter_server"):
        raise InputError(
            f"--ps does not go with --distribution-strategy {config.distribution_strategy}. Use parameter_server."
        )
    workers = workers or (None if flags["max_workers"] else 1 + has_servers)
    flags["ps"] = flags["ps"] or (1 if has_servers else None)
    if workers == 1 and all(value is None for value in flags.values()):
        instep.zoo.run(config)
    elif config.worker_hosts:
        raise InputError(
            "--worker-hosts is for workers that you start yourself, so it does not go with --workers or the launcher's "
            "other flags. Use --hosts with those."
        )
    elif workers == 1 or has_servers or config.distribution_strategy in ("auto", "multi_worker_mirrored"):
        start(["-m", "instep.tools.cli.zoo_worker", "train", json.dumps(dataclasses.asdict(config))], workers, flags)
    else:
        raise InputError(
            f"--distribution-strategy {config.distribution_strategy} trains in one process, not several. "
            "Use multi_worker_mirrored, or leave out --workers."
        )


@click.command(cls=zoo_flags.Command, params=lm.options(lm.TRAINING))
@click.option("--workers", type=WORKERS, metavar="N", help="Train in N processes. [default: 1]")
@job_flags
@click.argument("more_data", metavar="", nargs=-1)
def train_lm(workers: int | None, more_data: tuple[str, ...], **settings: Any) -> None:
    """Fine-tune a published language model, and export it for transformers.

    Each line of JSON Lines has "text", or "prompt" and "completion", or "messages". Only the answers of the last two
    are learned. Documents are packed into rows, and none attends to another.
    """
    flags = {name: settings.pop(name) for name in JOB_FLAGS}
    if flags["ps"] is not None:
        raise InputError("lm trains synchronously, so it does not go with --ps. Use --workers alone.")
    if more_data and settings["eval_data"]:
        raise InputError(f"It is unclear whether {more_data[0]} is held out. Put --data or --eval-data before it.")
    settings = lm.given(settings | {"data": settings["data"] + more_data, "lora_rank": settings["lora_rank"] or None})
    LanguageConfig(**settings)
    if workers in (None, 1) and not lm.given(flags):
        lm.work("train", settings)
    else:
        start(["-m", "instep.tools.cli.lm", "train", json.dumps(settings)], workers, flags)


@main.command(
    short_help="Classify image files, or continue prompts.", cls=zoo_flags.Command, params=lm.options(lm.PREDICTING)
)
@click.option("--model-dir", metavar="DIR", help="The folder of a finished run of instep train.")
@click.option("--pretrained", metavar="NAME", help="A timm ResNet or a language model on Hugging Face, or its folder.")
@click.option("--workers", type=WORKERS, metavar="N", default=1, help="Work in N processes on this machine.")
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
            start(["-m", "instep.tools.cli.lm", "predict", json.dumps(own)], workers, {})
        return lm.work("predict", own)
    if own:
        raise InputError(
            f"{flag(min(own))} is for a language model, and {settings['model_dir'] or settings['pretrained']} has "
            "none. Give the folder of a finished run of instep train lm."
        )
    if not paths or not settings["output"]:
        raise click.UsageError("Missing option '--output'." if paths else "Missing argument 'PATH...'.")
    if workers > 1:
        start(["-m", "instep.tools.cli.zoo_worker", "predict", json.dumps(settings), *paths], workers, {})
    from instep.tools.zoo.predicting import classify

    classify(paths, **settings)


@main.command(short_help="Check the versions, the devices and the cluster.")
@click.option("--workers", type=WORKERS, metavar="N", help="Start N processes on this machine, and check those.")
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
        start(["-m", "instep.tools.cli.doctor", str(timeout)], workers, {})
    from instep.tools.cli.doctor import examine

    sys.exit(examine(timeout))


main.add_command(plan)
main.add_command(status)
