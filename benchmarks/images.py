"""The speed of decoding and augmenting, against tf.data and PyTorch's DataLoader, and memory as images grow."""

import functools
import importlib.metadata
import io
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image
from starts import HERE, ON_CPU, Contender, ranks, run_processes

_PILLOW = ["numpy", f"pillow=={importlib.metadata.version('pillow')}"]
_LOADER = functools.partial(Contender, "with_dataloader.py", ["torch==2.13.0", *_PILLOW], ranks)
_TF_DATA = functools.partial(Contender, "with_tf_data.py", ["tensorflow==2.22.*", *_PILLOW], ranks)
CONTENDERS = {
    "instep, the recipe": Contender("with_instep_input.py", arguments=["recipe"]),
    "instep, the DataLoader's rows": Contender("with_instep_input.py", arguments=["source"]),
    "tf.data, with antialiasing as in all the others": _TF_DATA(["antialias"]),
    "tf.data, without": _TF_DATA(["plain"]),
    "DataLoader without processes": _LOADER(["0"]),
    "DataLoader with one": _LOADER(["1"]),
}
_PHOTOS = click.option(
    "--photos", type=click.Path(exists=True, file_okay=False, path_type=Path), help="JPEG files. [default: made up]"
)


@click.group()
def main() -> None:
    """Measure the imagenet recipe's input."""


@main.command()
@_PHOTOS
@click.option("--images", default=3200, show_default=True, help="In an epoch. The photos repeat.")
@click.option("--workers", type=click.IntRange(1), default=2, show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--peer-python", metavar="FILE", help="One that has PyTorch and TensorFlow. [default: install them]")
def speed(photos: Path | None, images: int, workers: int, rounds: int, peer_python: str | None) -> None:
    """Images a second over all workers, each of which has cores of its own."""

    def rate(contender: Contender) -> float:
        python = (peer_python or contender.python()) if contender.requirements else sys.executable
        launcher = () if contender.requirements else ("-m", "instep", "launch", "--workers", str(workers))
        command = [python, *launcher, HERE / "contenders" / contender.script, folder, *contender.arguments]
        run_processes(command, [own | ON_CPU for own in contender.processes(workers)], Path(folder, ".log"))
        times = list(Path(folder).glob(".seconds-*"))
        slowest = max(float(path.read_text()) for path in times)
        for path in times:
            path.unlink()
        return images / slowest

    with tempfile.TemporaryDirectory() as folder:
        _fill(Path(folder), photos, images)
        runs = [{name: rate(own) for name, own in CONTENDERS.items()} for _ in range(rounds)]
    print("| | Images a second (range) | The recipe over this |\n|---|---|---|")
    for name in CONTENDERS:
        own, ratio = [run[name] for run in runs], statistics.median(next(iter(r.values())) / r[name] for r in runs)
        print(f"| {name} | {statistics.median(own):.0f} ({min(own):.0f} to {max(own):.0f}) | {ratio:.2f} |")


@main.command()
@_PHOTOS
@click.option("--images", default=2000, show_default=True, help="In the smaller set.")
def memory(photos: Path | None, images: int) -> None:
    """The peak memory of two epochs of input, and the same with ten times the images."""
    for count in (images, 10 * images):
        with tempfile.TemporaryDirectory() as folder:
            _fill(Path(folder), photos, count)
            print(f"{count:,} images: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "epoch", folder], check=True)


@main.command(hidden=True)
@click.argument("folder")
def epoch(folder: str) -> None:
    """Print the peak memory of two passes."""
    from instep.tools.zoo.loaders import Loading, RowLoader
    from instep.tools.zoo.recipes import recipe_for
    from instep.zoo import Config

    config = Config("imagenet", folder, skip_eval=True)
    recipe = recipe_for(config)
    augment = functools.partial(recipe.augment, recipe.view)
    batches = RowLoader(recipe.load(config).train, Loading(32, recipe.view.shape, augment, 0))
    for _ in range(2):
        sum(1 for _ in batches.dataset)
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


def _fill(folder: Path, photos: Path | None, count: int) -> None:
    """Two class folders of links."""
    if photos is None:
        (photos := folder / ".photos").mkdir()
        for number in range(40):
            (photos / f"{number}.jpg").write_bytes(_made_up(number))
    paths = sorted(path.resolve() for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    paths = [path for path in paths if path.read_bytes().startswith(b"\xff\xd8")]  # tf.data takes no misnamed PNG.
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
