"""The folder that transformers loads: the source's config and tokenizer, with the trained weights."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from instep.tools.hub.source import CONFIG, WEIGHTS, Source
from instep.tools.hub.tensors import Wanted, write_tensors
from instep.tools.lm import chat, tokenizer
from instep.tools.lm.tokenizer import Tokenizer
from instep.tools.zoo.results import as_json

FOLDER, RESULTS = "export", "results.json"
TYPES = {"fp32": "float32", "bf16": "bfloat16"}
FILES = (CONFIG, WEIGHTS, *tokenizer.FILES, tokenizer.TEMPLATE, tokenizer.GENERATION)


def files_to_copy(source: Source) -> list[Path]:
    """They are fetched before training, so that a network's failure cannot spoil its end."""
    return [path for name in (*tokenizer.FILES, tokenizer.GENERATION) if (path := source.find(name)) is not None]


def write(
    folder: Path, source: Source, tensors: Mapping[str, Wanted], words: Tokenizer, dtype: str, has_chats: bool
) -> None:
    """No more than one tensor is in memory at a time."""
    folder.mkdir()
    for path in files_to_copy(source):
        shutil.copyfile(path, folder / path.name)
    (folder / CONFIG).write_text(as_json(source.config_for(TYPES[dtype])))
    if template := words.own_template or (chat.PLAIN if has_chats else None):
        (folder / tokenizer.TEMPLATE).write_text(template, encoding="utf-8")
        if "chat_template" in words.settings:
            (folder / tokenizer.SETTINGS).write_text(as_json(words.settings | {"chat_template": template}))
    write_tensors(folder / WEIGHTS, tensors)
