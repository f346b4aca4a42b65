"""The speed of decoding and augmenting, against PyTorch's DataLoader, and memory as the images grow in number."""

import functools
import importlib.metadata
import io
import itertools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from instep.cluster.resources import usable_cores

import click
import numpy as np
from PIL import Image
from starts import HERE, Contender

PEER = Contender("with_dataloader.py", ["torch==2.13.0", "numpy", f"pillow=={importlib.metadata.version('pillow')}"])
_PHOTOS = click.option(
    "--photos", type=click.Path(exists=True, file_okay=False, path_type=Path), help="JPEG files. [default: made up]"
)


@click.group()
def main() -> None:
    """Measure the imagenet recipe's input."""


@main.command()
@_PHOTOS
@click.option("--images", default=1600, show_default=True, help="In an epoch. The photos repeat.")
@click.option("--rounds", default=5, show_default=True)
def speed(photos: Path | None, images: int, rounds: int) -> None:
    """Images a second for each core, on one core and on all. The peer gets its best number of processes."""
    with tempfile.TemporaryDirectory() as folder:
        _fill(Path(folder), photos, images)
        for cores in sorted({1, len(usable_cores())}):
            commands = {"instep": [sys.executable, __file__, "epoch", folder]}
            for workers in {0, cores} if cores == 1 else {cores}:
                commands[f"DataLoader, {workers} workers"] = [
                    PEER.python(),
                    HERE / "contenders" / PEER.script,
                    folder,
                    workers,
                ]
            runs = [
                {name: _output(command, cores)[0] / cores for name, command in commands.items()} for _ in range(rounds)
            ]
            for name in commands:
                own, ratios = [run[name] for run in runs], [run["instep"] / run[name] for run in runs]
                print(
                    f"{cores} core(s), {name}: {statistics.median(own):.0f} ({min(own):.0f} to {max(own):.0f}) "
                    f"images/s a core; instep over this: {statistics.median(ratios):.2f}"
                )


@main.command()
@_PHOTOS
@click.option("--images", default=2000, show_default=True, help="In the smaller set.")
def memory(photos: Path | None, images: int) -> None:
    """The peak memory of two epochs of input, and the same with ten times the images."""
    for count in (images, 10 * images):
        with tempfile.TemporaryDirectory() as folder:
            _fill(Path(folder), photos, count)
            print(f"{count:,} images: {_output([sys.executable, __file__, 'epoch', folder], None)[1]:.0f} MiB")


@main.command(hidden=True)
@click.argument("folder")
def epoch(folder: str) -> None:
    """Print the images a second in the second pass, and the peak memory."""
    from instep.tools.zoo.loaders import Loading, RowLoader
    from instep.tools.zoo.recipes import recipe_for
    from instep.zoo import Config

    config = Config("imagenet", folder, skip_eval=True)
    recipe = recipe_for(config)
    augment = functools.partial(recipe.augment, recipe.view)
    batches = RowLoader(recipe.load(config).train, Loading(32, recipe.view.shape, augment, 0))
    for _ in range(2):
        started = time.perf_counter()
        rows = sum(len(labels) for _, labels in batches.dataset)
    print(rows / (time.perf_counter() - started), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def _output(command: list[object], cores: int | None) -> list[float]:
    pin = functools.partial(os.sched_setaffinity, 0, usable_cores()[:cores])
    done = subprocess.run(list(map(str, command)), preexec_fn=pin, stdout=subprocess.PIPE, check=True)
    return list(map(float, done.stdout.split()))


def _fill(folder: Path, photos: Path | None, count: int) -> None:
    """Two class folders of links."""
    if photos is None:
        (photos := folder / ".photos").mkdir()
        for number in range(40):
            (photos / f"{number}.jpg").write_bytes(_made_up(number))
    paths = sorted(path.resolve() for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    for name in "ab":
        (folder / name).mkdir()
    for number, path in zip(range(count), itertools.cycle(paths)):
        (folder / "ab"[number % 2] / f"{number}.jpg").symlink_to(path)


def _made_up(seed: int) -> bytes:
    """Of ImageNet's most common size, and with about as many bytes as such a photo."""
    noise = np.random.default_rng(seed).integers(256, size=(94, 125, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


if __name__ == "__main__":
    main()
