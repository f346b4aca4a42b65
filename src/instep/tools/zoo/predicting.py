"""Classify image files, and write a row of CSV for each."""

import os
import sys
from collections.abc import Iterator, Sequence

from instep.base.errors import InputError
from instep.base.storage import as_path
from instep.tools.zoo import outputs, results
from instep.tools.zoo.bar import Bar, ScoringBar
from instep.tools.zoo.loaders import UNREADABLE, Loading, RowLoader
from instep.tools.zoo.pretrained import Pretrained
from instep.tools.zoo.readers import decoding
from instep.tools.zoo.readers.folders import Files, images_below, is_image_name
from instep.tools.zoo.scoring import Scorer
from instep.training.strategies.base import workers_of
from instep.training.strategies.factory import create_strategy

COLUMNS = ("file", "class_index", "label", "probability")


def classify(paths: Sequence[str], output: str, model_dir: str | None, pretrained: str | None, batch_size: int) -> None:
    """The work of `instep predict`. An unreadable image is an InputError, once the others have been written."""
    strategy = create_strategy()
    workers, faults = workers_of(strategy), dict[int, str]()
    with decoding.quietly(), workers.joint_work():
        files, target = list(dict.fromkeys(_listed(paths))), as_path(output)
        if is_image_name(target.name):
            raise InputError(f"--output {target} is named like an image. Give a CSV file, such as predictions.csv.")
        results.reach(target)
        if workers.is_chief:
            outputs.check(target, "predictions.csv")
        with strategy.scope():
            if pretrained:
                source = Pretrained(pretrained)
                model, view, classes = source.model(source.classes), source.view, source.classes
            else:
                model, view, classes = results.load(as_path(model_dir or ""))
        loading = Loading(batch_size, view.shape, view.middle, on_unreadable=faults.__setitem__)
        batches = RowLoader(Files(files, [0] * len(files)), loading)
        bar = ScoringBar(Bar(workers.is_chief), "Classifying", batches.batch_size)
        scores = Scorer(model, strategy, batches).scores([bar])
        faults = {
            row: cause for own in workers.gather("the unreadable images", list(faults.items())) for row, cause in own
        }
        if workers.is_chief:
            rows = zip(files, scores.label.tolist(), scores.guess.tolist(), scores.confidence.tolist(), strict=True)
            outputs.write_csv(
                target,
                COLUMNS,
                (
                    (outputs.as_text(file, "./"), guess, outputs.as_text(classes[guess], "'"), f"{confidence:.6f}")
                    for file, label, guess, confidence in rows
                    if label != UNREADABLE
                ),
            )
            for row, cause in sorted(faults.items()):
                print(f"instep: {files[row]} cannot be read: {cause}.", file=sys.stderr)
            if not outputs.is_device(target):
                print(f"Classified {len(files) - len(faults):,} image(s) in {target}")
        workers.gather("the writing of the predictions")
    if faults:
        raise InputError(f"{len(faults):,} of {len(files):,} image(s) could not be read, and have no row in {target}.")


def _listed(paths: Sequence[str]) -> Iterator[str]:
    """The paths in the order given, with a folder's images in its place."""
    for path in map(os.path.expanduser, paths):
        if not (place := as_path(path)).exists():
            raise InputError(f"{path} does not exist. Give image files, or folders of them.")
        found = [os.path.join(path, name) for name in images_below(path)] if place.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no files named like images, such as a.jpg or b.png. Give another folder.")
        yield from found
