"""Find a model's files, in a folder or on Hugging Face. This module loads neither JAX nor Keras."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from instep.base.errors import InputError
from instep.base.storage import as_path, local_copy
from instep.tools.hub.downloads import download, is_hub_name

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_EXAMPLE = "distilbert/distilgpt2"


class Source:
    """A model in the format of transformers. Each file is fetched when it is first asked for.

    `name` is "org/name", "hf://org/name", a folder, also in a bucket, or the JSON file of a config.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self._found: dict[str, Path | None] = {}
        self._hub_name = self.name.removeprefix("hf://")
        path = as_path(name) if self._hub_name == self.name else Path(name)
        self.folder = path if path.is_dir() else path.parent if path.is_file() else None
        if path.is_file() and path.suffix == ".json":
            self._found[CONFIG] = local_copy(path)
        elif path.is_file():
            raise InputError(f"{name} is a file, and no {CONFIG}. Give the model's folder.")
        elif self.folder is None and (path.suffix == ".json" or not is_hub_name(self._hub_name)):
            raise InputError(f"{name} does not exist. Give a folder, or a name on Hugging Face such as {_EXAMPLE}.")
        self.config = self.read_json(CONFIG)
        if not self.config:
            found = "has no" if self.folder else "is no folder, and Hugging Face has no model of that name with a"
            raise InputError(f"{name} {found} {CONFIG}. Give a transformers model, such as {_EXAMPLE}.")

    def find(self, file: str) -> Path | None:
        """The file on this machine. None if the model has no such file."""
        if file not in self._found and self.folder is None:
            self._found[file] = download(self._hub_name, file, "Or give a folder with the model's files.")
        elif file not in self._found and self.folder is not None:
            self._found[file] = local_copy(self.folder / file) if (self.folder / file).is_file() else None
        return self._found[file]

    def read_json(self, file: str) -> dict[str, Any]:
        """The file's object, which is empty if there is no file."""
        if (path := self.find(file)) is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be read as JSON: {error}. Repair it, or download it again.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} holds no JSON object. Repair it, or download it again.")
        return content

    def config_for(self, dtype: str) -> dict[str, Any]:
        """That of an export with other weights, of this type. It names no code, since it brings none."""
        config = {key: value for key, value in self.config.items() if key != "auto_map"}
        return config | dict.fromkeys(("dtype", "torch_dtype"), dtype)

    @functools.cached_property
    def weight_files(self) -> list[Path]:
        """All its safetensors files."""
        if (single := self.find(WEIGHTS)) is not None:
            return [single]
        places = self.read_json(INDEX).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise InputError(
                f"{self.name} has neither {WEIGHTS} nor an {INDEX} that lists its weights. A .bin, .pt or .pth file is "
                "never loaded, since a pickle can run code. Use a copy of the model that is saved as safetensors."
            )
        files = []
        for file in sorted(set(map(str, places.values()))):
            is_plain = file.endswith(".safetensors") and Path(file).name == file
            if (path := self.find(file) if is_plain else None) is None:
                raise InputError(
                    f"The {INDEX} of {self.name} lists {file}, which is not a safetensors file beside it. Download the "
                    "model again."
                )
            files.append(path)
        return files
