"""Read text files and JSON Lines, one document at a time."""

import functools
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from instep.base import storage
from instep.base.errors import InputError
from instep.base.storage import AnyPath

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TEXT = (".txt", ".text", ".md")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_ANSWERERS = ("assistant", "gpt", "bot", "model", "ai")  # Under another name, an answer would not be learned.
_FORMS = 'Give "text", or "prompt" and "completion", or "messages".'
Messages = list[dict[str, Any]]


class Document(NamedTuple):
    """Plain text has no prompt. A chat has only `messages`, and is learned from its `first_learned` message on."""

    place: str  # its file and line
    text: str = ""
    prompt: str | None = None
    messages: Messages | None = None
    first_learned: int = 0
    tools: Any = None


def list_files(paths: Sequence[str], name: str, say: Callable[[str], None]) -> list[AnyPath]:
    """The files in the order given, with a folder's in its place. `name` is the flag."""
    files = []
    for path in map(storage.as_path, paths):
        if not path.exists():
            raise InputError(f"{name} {path} does not exist. Give text files or JSON Lines, or folders of them.")
        if not path.is_dir() and not path.is_file():
            raise InputError(f"{name} {path} is no ordinary file, so it cannot be read again. Save it as one.")
        found = [path] if path.is_file() else sorted(_files_below(path))
        known = [own for own in found if own == path or _suffix(own) in _JSON_LINES + _TEXT]
        if not known:
            raise InputError(f"{name} {path} holds no files named like a.txt or b.jsonl. Name the files themselves.")
        if others := [own for own in found if own not in known]:
            say(f"{len(others):,} file(s) such as {others[0]} are left out for their names. To use them, name them.")
        files += known
    return files


def read(path: AnyPath, unit: str | None) -> Iterator[Document]:
    """`unit` is what a document is in a text file: "line", "paragraph", "file", or None to go by blank lines."""
    if _suffix(path) in _TABLES:
        raise InputError(f"{path} is a table. Save it as JSON Lines, with an object on each line. {_FORMS}")
    unit = unit_of(path, unit)
    if unit == "object":
        return (_parsed(place, value) for place, value in objects(path))
    return _texts(path, unit)


def unit_of(path: AnyPath, unit: str | None = None) -> str:
    """What the file's documents are. In JSON Lines that is "object"."""
    first = next((line for _, line in lines(path) if line.strip()), None)
    if first is None:
        raise InputError(f"{path} is empty. Fill it, or leave it out.")
    if _suffix(path) in _JSON_LINES or (unit is None and _is_a_record(first)):
        return "object"
    if unit is not None:
        return unit
    blocks = (is_text for is_text, _ in itertools.groupby(bool(line.strip()) for _, line in lines(path)))
    return "paragraph" if len(list(itertools.islice(filter(None, blocks), 2))) > 1 else "line"


def lines(path: AnyPath) -> Iterator[tuple[int, str]]:
    """Each with its number, and without its end."""
    opener: Any = functools.partial(gzip.open, mode="rt") if path.suffix.lower() == ".gz" else io.TextIOWrapper
    try:
        with path.open("rb") as raw, opener(raw, encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if not is_unicode(line):
                    raise InputError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8.")
                if "\0" in line:
                    raise InputError(f"{path}, line {number} has a NUL byte. Remove it, or save the file as UTF-8.")
                yield number, line.removesuffix("\n")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. Put a sound file in its place.") from None


def objects(path: AnyPath) -> Iterator[tuple[str, dict[str, Any]]]:
    """Those of a file of JSON Lines, each with its place."""
    for number, line in lines(path):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        if line.lstrip().startswith("["):
            raise InputError(f"{place} begins a JSON list. Put an object on each line, as jq -c '.[]' does.")
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{place} is not JSON ({cause}). Put one whole object on each line.") from None
        if not isinstance(value, dict):
            raise InputError(f"{place} holds no JSON object. Put one on each line. {_FORMS}")
        if "\\ud" in line.lower() and not is_unicode(json.dumps(value, ensure_ascii=False)):
            raise InputError(f"{place} has half of a character, as an escape from \\ud800 to \\udfff. Remove it.")
        yield place, value


def messages_of(place: str, key: str, value: Any) -> Messages:
    """A chat, checked."""
    if not isinstance(value, list) or not value:
        raise InputError(f'{place} has a "{key}" that is no list of messages. Give [{{"role": ..., "content": ...}}].')
    for number, message in enumerate(value, 1):
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not has_role or not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise InputError(f'{place}: message {number} needs a "role" and a "content", both of them text.')
        if message["role"] != "assistant" and message["role"].strip().lower() in _ANSWERERS:
            raise InputError(f'{place}: message {number} has the role "{message["role"]}". Call it "assistant".')
    return value


def _parsed(place: str, given: dict[str, Any]) -> Document:
    value = {key: own for key, own in given.items() if own is not None}
    forms = [key for key in ("text", "completion", "messages") if key in value]
    if len(forms) > 1:
        raise InputError(f'{place} has both "{forms[0]}" and "{forms[1]}", so it is unclear what to learn. Keep one.')
    if not forms or (forms == ["completion"] and "prompt" not in value):
        if nulls := [key for key in ("text", "prompt", "completion", "messages") if given.get(key, "") is None]:
            raise InputError(f'{place} has null as its "{nulls[0]}". Fill it in, or remove the line.')
        raise InputError(f"{place} has the keys {json.dumps(list(value)[:8], ensure_ascii=False)}. {_FORMS}")
    if forms == ["messages"] or isinstance(value.get("completion"), list):
        before = [] if "messages" in value else messages_of(place, "prompt", value["prompt"])
        after = messages_of(place, forms[0], value[forms[0]])
        if not any(message["role"] == "assistant" for message in after):
            raise InputError(f'{place} has no message with the role "assistant", so nothing to learn. Add one.')
        return Document(place, messages=before + after, first_learned=len(before), tools=value.get("tools"))
    if forms == ["text"] and "prompt" in value:
        raise InputError(f'{place} has both "prompt" and "text". If that text is the answer, call it "completion".')
    for key in ("prompt", *forms):
        if not isinstance(value.get(key, ""), str):
            raise InputError(f'{place} has a "{key}" that is not text. Put it in quotes.')
    return Document(place, value[forms[0]], value.get("prompt"))


def _texts(path: AnyPath, unit: str) -> Iterator[Document]:
    def block_of(numbered: tuple[int, str]) -> Any:
        return {"line": numbered[0], "paragraph": bool(numbered[1].strip()), "file": None}[unit]

    for _, members in itertools.groupby(lines(path), block_of):
        numbers, texts = zip(*members, strict=True)
        if (text := "\n".join(texts)).strip():
            yield Document(f"{path}, line {numbers[0]}", text)


def _files_below(folder: AnyPath) -> Iterator[AnyPath]:
    for entry in storage.scan(folder):
        if entry.name and not entry.name.startswith("."):
            yield from _files_below(folder / entry.name) if entry.is_dir() else [folder / entry.name]


def _suffix(path: AnyPath) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_a_record(line: str) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and bool(value.keys() & {"text", "prompt", "messages"})


def is_unicode(text: str) -> bool:
    """Whether it has only whole characters."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
