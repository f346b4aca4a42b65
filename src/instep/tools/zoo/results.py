"""The model folder. A run that fails leaves the earlier run's files as they were."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from instep.base import storage
from instep.base.errors import InputError
from instep.base.storage import AnyPath, BucketPath
from instep.cluster import progress
from instep.tools.zoo.views import INTERPOLATIONS, View

import keras

MODEL, INPUT, RESULT, REPORT = _FILES = ("model.keras", "model.json", "result.json", "report.html")
FORMAT = 1  # of model.json


def reach(folder: AnyPath) -> None:
    """Find out on this worker whether the bucket is there, if it is in one."""
    if isinstance(folder, BucketPath):
        folder.mkdir()


def prepare(folder: AnyPath, files: Sequence[str] = _FILES) -> None:
    """Make the folder, and find out before training whether it can be written."""
    repair = "Choose another --model-dir"
    with storage.explained(f"The model folder {folder} cannot be written", repair, repair):
        storage.check_writable(folder)
    for name in files:
        if (folder / name).parent.is_file():
            raise InputError(f"{(folder / name).parent} is a file, and no folder. Move it, or change --model-dir.")
        if (folder / name).is_dir():
            raise InputError(f"{folder / name} is a folder, so it cannot be written. Move it, or change --model-dir.")


def as_json(value: Any) -> str:
    """The text of a file."""
    return json.dumps(value, indent=2) + "\n"


def describe_input(view: View, classes: Sequence[str]) -> str:
    """The text of model.json."""
    return as_json({"format": FORMAT, "view": dataclasses.asdict(view), "classes": list(classes)})


def save(folder: AnyPath, save_model: Callable[[Path], None], texts: Mapping[str, str]) -> None:
    """A classifier's files."""
    with staged(folder) as staging, progress.slow_work():
        save_model(staging / MODEL)
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def staged(folder: AnyPath, outdated: Sequence[str] = ()) -> Iterator[Path]:
    """A folder whose files move into the model folder once all are complete. `outdated` files then go, if not new."""
    try:
        if isinstance(folder, BucketPath):
            with contextlib.closing(storage.Mirror(folder)) as mirror:
                yield mirror.path
                mirror.push_in_turn(is_last=lambda file: file.parent == mirror.path and file.suffix == ".json")
                for gone in (own for own in outdated if not (mirror.path / own).exists()):
                    (folder / gone).unlink(missing_ok=True)
            return
        for killed in folder.glob(".partial-results-*"):
            shutil.rmtree(killed, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-results-") as staging:
            yield Path(staging)
            written = sorted(path.relative_to(staging) for path in Path(staging).rglob("*") if path.is_file())
            for name in written:
                with Path(staging, name).open("rb") as file:
                    os.fsync(file.fileno())
            for name in written:
                (folder / name).parent.mkdir(exist_ok=True)
                Path(staging, name).replace(folder / name)
            for name in set(map(Path, outdated)).difference(written):
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"The results cannot be saved in {folder}: {error}. Free some space, or use another."
        ) from None


def load(folder: AnyPath) -> tuple[keras.Model, View, list[str]]:
    """A finished run's model, what it takes, and its classes."""
    if missing := [name for name in (MODEL, INPUT) if not (folder / name).is_file()]:
        raise InputError(
            f"--model-dir {folder} has no {' and no '.join(missing)}. Give the folder of a run of instep train that "
            "has finished."
        )
    view, classes = _read_input(folder / INPUT)
    local = storage.local_copy(folder / MODEL)
    try:
        if not zipfile.is_zipfile(local):  # Keras would try its older format, which is not safe.
            raise ValueError("it is truncated, or no .keras file")
        model = keras.models.load_model(local, compile=False, safe_mode=True)
    except Exception as error:  # Keras, h5py and zipfile each have their own.
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"{folder / MODEL} cannot be loaded: {cause}. Run instep train again to write it.") from None
    if (model.input_shape[1:], model.output_shape[1:]) != (view.shape, (len(classes),)):
        raise InputError(f"{folder / MODEL} does not fit the images and classes of {INPUT}. Use the two of one run.")
    return model, view, classes


def _read_input(path: AnyPath) -> tuple[View, list[str]]:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise InputError(f"{path} has format {content['format']}, and this instep reads {FORMAT}. Upgrade instep.")
        view = View(**content["view"])
        if view.interpolation not in INTERPOLATIONS or not view.side <= view.shorter_side <= 10 * view.side:
            raise ValueError("its view is out of range")
        return view, list(map(str, content["classes"]))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Run instep train again to write it.") from None
