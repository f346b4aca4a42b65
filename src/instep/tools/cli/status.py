"""`instep status`."""

import json
import time

from instep.base import storage
from instep.base.errors import InputError
from instep.cluster.launch.group import STATUS
from instep.cluster.launch.job_folder import RECORD
from instep.cluster.launch.record import Record
from instep.cluster.nameless import all_with_label

import click

_EVENTS = 8
_STALE_SECONDS = 30.0
_ATTEMPTS = 5  # to read a record that is being written


@click.command(short_help="Show the workers, the step and the speed of running jobs.")
@click.option("--json", "as_json", is_flag=True, help="Print a list with an object for each job.")
@click.argument("job_dir", required=False)
def status(job_dir: str | None, as_json: bool) -> None:
    """Show each job that has a launcher of yours on this machine, or the elastic job whose --job-dir is JOB_DIR.

    Exit codes: 0 if there is a job, 1 if there is none.
    """
    records = _running() if job_dir is None else [_in_folder(job_dir)]
    if as_json:
        click.echo(json.dumps(list(map(_facts, records)), indent=2))
    elif records:
        click.echo("\n\n".join(map(_describe, records)))
    else:
        click.echo("instep: no job of yours is running here. For one elsewhere, give its --job-dir.", err=True)
    raise SystemExit(not records)


def _running() -> list[Record]:
    found = sorted(filter(None, map(_read, all_with_label(STATUS))), key=lambda record: record.updated)
    return list({record.launch: record for record in found}.values())


def _in_folder(name: str) -> Record:
    if (record := _read(storage.as_path(name) / RECORD)) is None:
        raise InputError(f"{name} holds no {RECORD} of an elastic job on several hosts. Give that job's --job-dir.")
    return record


def _read(path: storage.AnyPath) -> Record | None:
    for _ in range(_ATTEMPTS):
        try:
            if record := Record.parse(path.read_bytes()):
                return record
        except OSError:
            return None
        time.sleep(0.02)
    return None


def _state(record: Record) -> str:
    if record.code is not None:
        return f"ended with exit code {record.code}"
    if (age := time.time() - record.updated) > _STALE_SECONDS:
        return f"silent for {age:.0f} s"
    if not record.workers:
        return "waiting for hosts"
    return "starting" if all(doing == "starting" for *_, doing in record.workers) else "running"


def _facts(record: Record) -> dict[str, object]:
    return {
        "program": record.program,
        "state": _state(record),
        "step": record.step,
        "steps_per_second": record.speed,
        "useful_share": record.useful_share,
        "starts": record.starts,
        "workers": [dict(zip(("host", "step", "doing"), own, strict=True)) for own in record.workers],
        "events": [dict(zip(("time", "step", "kind", "workers", "text"), own, strict=True)) for own in record.events],
    }


def _describe(record: Record) -> str:
    facts = [f"{len(record.workers)} worker(s)", f"step {record.step:,}"]
    facts += [f"{record.speed:.3g} steps a second"] * bool(record.speed)
    facts += [] if record.useful_share is None else [f"{record.useful_share:.1%} useful time"]
    lines = [f"{record.program}: {_state(record)}. {', '.join(facts)}."]
    lines += [f"  worker {n} on {host}: {doing}, step {step:,}" for n, (host, step, doing) in enumerate(record.workers)]
    lines += [f"  {time.strftime('%H:%M:%S', time.localtime(own[0]))}  {own[4]}" for own in record.events[-_EVENTS:]]
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
