"""Classify image files, and write a row of CSV for each."""

import csv
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from instep.base.errors import InputError
from instep.tools.zoo import results
from instep.tools.zoo.bar import Bar, ScoringBar
from instep.tools.zoo.loaders import UNREADABLE, Loading, RowLoader
from instep.tools.zoo.pretrained import Pretrained
from instep.tools.zoo.readers import decoding
from instep.tools.zoo.readers.folders import Files, images_below, is_image_name
from instep.tools.zoo.scoring import Scorer
from instep.training.strategies.base import mesh_of, workers_of
from instep.training.strategies.factory import create_strategy

COLUMNS = ("file", "class_index", "label", "probability")
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")  # A spreadsheet runs a cell that starts with one.


def classify(paths: Sequence[str], output: str, model_dir: str | None, pretrained: str | None, batch_size: int) -> None:
    """The work of `instep predict`. An unreadable image is an InputError, once the others have been written."""
    strategy = create_strategy()
    workers, faults = workers_of(strategy), dict[int, str]()
    with decoding.quietly(), workers.joint_work():
        files, target = list(dict.fromkeys(_listed(paths))), Path(os.path.expanduser(output))
        if workers.is_chief:
            _check_output(target)
        with strategy.scope():
            if pretrained:
                source = Pretrained(pretrained)
                model, view, classes = source.model(source.classes), source.view, source.classes
            else:
                model, view, classes = results.load(Path(os.path.expanduser(model_dir or "")))
        mesh = mesh_of(strategy)
        loading = Loading(
            batch_size,
            view.shape,
            view.middle,
            mesh.own_rows,
            on_unreadable=faults.__setitem__,
        )
        batches = RowLoader(Files(files, [0] * len(files)), loading)
        bar = ScoringBar(Bar(workers.is_chief), "Classifying", batches.batch_size)
        scores = Scorer(model, strategy, batches).scores([bar])
        faults = {
            row: cause for own in workers.gather("the unreadable images", list(faults.items())) for row, cause in own
        }
        if workers.is_chief:
            rows = zip(files, scores.label.tolist(), scores.guess.tolist(), scores.confidence.tolist(), strict=True)
            _write(
                target,
                (
                    (_as_text(file, "./"), guess, _as_text(classes[guess], "'"), f"{confidence:.6f}")
                    for file, label, guess, confidence in rows
                    if label != UNREADABLE
                ),
            )
            for row, cause in sorted(faults.items()):
                print(f"instep: {files[row]} cannot be read: {cause}.", file=sys.stderr)
            if not _is_device(target):
                print(f"Classified {len(files) - len(faults):,} image(s) in {target}")
        workers.gather("the writing of the predictions")
    if faults:
        raise InputError(f"{len(faults):,} of {len(files):,} image(s) could not be read, and have no row in {target}.")


def _listed(paths: Sequence[str]) -> Iterator[str]:
    """The paths in the order given, with a folder's images in its place."""
    for path in map(os.path.expanduser, paths):
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist. Give image files, or folders of them.")
        found = [os.path.join(path, name) for name in images_below(path)] if os.path.isdir(path) else [path]
        if not found:
            raise InputError(f"{path} holds no files named like images, such as a.jpg or b.png. Give another folder.")
        yield from found


def _check_output(target: Path) -> None:
    if target.is_dir() or is_image_name(target.name):
        kind = "a folder" if target.is_dir() else "named like an image"
        raise InputError(f"--output {target} is {kind}. Give the name of a CSV file, such as predictions.csv.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not _is_device(target):
            tempfile.TemporaryFile(dir=target.resolve().parent).close()
    except OSError as error:
        raise InputError(f"--output {target} cannot be written: {error.strerror}. Choose another.") from None


def _is_device(target: Path) -> bool:
    """Such as /dev/stdout, which must not be replaced."""
    return (target.exists() and not target.is_file()) or str(target).startswith(("/dev/std", "/dev/fd/"))


def _as_text(cell: str, guard: str) -> str:
    return guard + cell if cell.lstrip(" ").startswith(_FORMULA) else cell


def _write(target: Path, rows: Iterable[Sequence[Any]]) -> None:
    def write_to(path: Path) -> None:
        with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *rows])

    try:
        if _is_device(target):
            write_to(target)
            return
        with tempfile.TemporaryDirectory(dir=target.resolve().parent, prefix=".partial-") as staging:
            write_to(Path(staging, "rows"))
            Path(staging, "rows").replace(target.resolve())
    except OSError as error:
        raise InputError(f"--output {target} cannot be written: {error.strerror}. Choose another.") from None
