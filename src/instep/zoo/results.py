"""The model folder. A run that fails leaves the earlier run's files as they were."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instep.errors import InputError

import keras

_FILES = ("model.keras", "result.json")


def prepare(folder: Path) -> None:
    """Make the folder, and find out before training whether it can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as staging:
            Path(staging, "probe").write_bytes(b"probe")
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"The model folder {folder} cannot be written: {cause}. Choose another --model-dir.") from None
    for name in _FILES:
        if (folder / name).is_dir():
            raise InputError(f"{folder / name} is a folder, so it cannot be written. Move it, or change --model-dir.")


def save(folder: Path, model: keras.Model, result: Mapping[str, Any]) -> None:
    """Write both files beside their places, and move them in only when both are complete."""
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as staging:
            model.save(Path(staging, "model.keras"))
            Path(staging, "result.json").write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
            for name in _FILES:
                with Path(staging, name).open("rb") as file:
                    os.fsync(file.fileno())
            for name in _FILES:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise InputError(
            f"The results cannot be saved in {folder}: {error}. Free some space, or use another."
        ) from None
