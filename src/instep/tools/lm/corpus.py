"""Turn the data's files into packed rows in the model folder, once, and check every document on the way."""

import collections
import contextlib
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from instep.base import storage
from instep.base.errors import InputError
from instep.base.storage import AnyPath
from instep.cluster import progress
from instep.tools.hub.families import Architecture
from instep.tools.lm import documents
from instep.tools.lm.config import Config
from instep.tools.lm.documents import Document
from instep.tools.lm.packing import Packer
from instep.tools.lm.tokenizer import Tokenizer, Tokens

FOLDER, TRAIN, HELD_OUT, _FACTS = "tokens", "train.bin", "held_out.bin", "facts.json"
_FORMAT = 2
_USUAL_SHARE, _MOST_HELD_OUT_BYTES = 0.05, 2**21
_DOCUMENTS_AT_ONCE = 256


class Corpus:
    """The work of the chief. `say` gets what the user should know of the data."""

    def __init__(
        self, config: Config, architecture: Architecture, tokenizer: Tokenizer, length: int, say: Callable[[str], None]
    ) -> None:
        self._config, self._architecture, self._tokenizer, self._length = config, architecture, tokenizer, length
        self._files = documents.list_files(config.data, "--data", say)
        self._held_out = documents.list_files(config.eval_data, "--eval-data", say)
        if both := {str(own.resolve()) for own in self._files} & {str(own.resolve()) for own in self._held_out}:
            say(f"{min(both)} is in both --data and --eval-data, so its perplexity is not that of held-out text.")
        self._say = say
        self._seen: collections.Counter[str] = collections.Counter()
        self._first: dict[str, str] = {}

    def prepare(self) -> dict[str, Any]:
        """The counts of "train" and "held_out", whether there are "chats", and the "identity" of the training rows."""
        folder, key = self._config.model_folder / FOLDER, self._key()
        try:
            facts = json.loads((folder / _FACTS).read_bytes())
            sizes = [(folder / name).stat().st_size for name in (TRAIN, HELD_OUT)]
            if facts["key"] != key or sizes != [4 * self._length * facts[own]["rows"] for own in ("train", "held_out")]:
                raise ValueError
        except (OSError, ValueError, KeyError, TypeError):
            try:
                folder.mkdir(exist_ok=True)
                (folder / _FACTS).unlink(missing_ok=True)
                with contextlib.closing(storage.Mirror(folder)) as mirror:
                    facts = self._write(mirror.path, key)
                    with progress.slow_work():
                        mirror.push_in_turn(is_last=lambda file: file.name == _FACTS)
            except OSError as error:
                raise InputError(f"The tokens cannot be saved in {folder}: {error}. Free some space.") from None
        for notice in facts["notices"]:
            self._say(notice)
        return dict(facts)

    def _key(self) -> str:
        config = self._config
        settings = [self._length, config.documents, config.split_long, config.eval_share, len(self._files), _FORMAT]
        files = [(str(path), _digest(path)) for path in self._files + self._held_out]
        everything = [settings, files, self._tokenizer.describe(), self._architecture.config["vocab_size"]]
        return hashlib.sha256(json.dumps(everything).encode()).hexdigest()

    def _write(self, folder: Path, key: str) -> dict[str, Any]:
        share = self._share()
        with (folder / TRAIN).open("wb") as first, (folder / HELD_OUT).open("wb") as second:
            train, held_out = Packer(first, self._length), Packer(second, self._length)
            for number, tokens in enumerate(self._pieces(self._files)):
                is_held_out = math.floor((number + 1) * share + 0.5) > math.floor(number * share + 0.5)
                (held_out if is_held_out and number else train).add(*tokens)
            for tokens in self._pieces(self._held_out):
                held_out.add(*tokens)
            for packer, file in ((train, first), (held_out, second)):
                packer.flush()
                file.flush()
                os.fsync(file.fileno())
        facts = {
            "key": key,
            "identity": _digest(folder / TRAIN),
            "held_out_identity": _digest(folder / HELD_OUT),
            "chats": bool(self._seen["chats"]),
            "train": train.counts,
            "held_out": held_out.counts,
            "notices": list(self._notices(is_held_out=bool(held_out.counts["rows"]) or not share)),
        }
        (folder / _FACTS).write_text(json.dumps(facts))
        return facts

    def _share(self) -> float:
        if self._config.eval_share is not None or self._held_out:
            return self._config.eval_share or 0.0
        return min(_USUAL_SHARE, _MOST_HELD_OUT_BYTES / max(sum(path.stat().st_size for path in self._files), 1))

    def _pieces(self, files: Sequence[AnyPath]) -> Iterator[Tokens]:
        for path in files:
            unit, is_empty = documents.unit_of(path, self._config.documents), True
            self._note(unit, str(path))
            texts = self._with_text(documents.read(path, self._config.documents))
            while some := list(itertools.islice(texts, _DOCUMENTS_AT_ONCE)):
                for document, tokens in zip(some, self._tokenizer.encode(some), strict=True):
                    yield from self._fitted(document, tokens, unit)
                is_empty = False
                progress.report_progress()
            if is_empty:
                raise InputError(f"{path} has only empty texts. Fill them, or leave it out.")

    def _with_text(self, found: Iterable[Document]) -> Iterator[Document]:
        for document in found:
            if document.messages:
                self._note("chats", document.place)
            if document.messages or document.prompt or document.text.strip():
                yield document
            else:
                self._note("empty", document.place)

    def _fitted(self, document: Document, tokens: Tokens, unit: str) -> Iterator[Tokens]:
        (ids, learned), length, words = tokens, self._length, self._architecture.config["vocab_size"]
        if not learned[1:].any():
            raise InputError(f"{document.place} has no token to learn after its first. Remove it.")
        if ids.max() >= words:
            raise InputError(
                f"{document.place} has the token {self._tokenizer.library.id_to_token(int(ids.max()))!r}, whose id "
                f"{ids.max()} is beyond the model's {words:,} words. Use the tokenizer that belongs to the model."
            )
        is_text = document.messages is None and document.prompt is None
        if len(ids) > length and not (is_text and self._config.split_long):
            context = self._architecture.context
            limit = f"--sequence-length is {length:,}" if length < context else f"the model's context is {context:,}"
            repairs = [f"Shorten it, or give --sequence-length {len(ids)}." if len(ids) <= context else "Shorten it."]
            repairs += ["--split-long cuts a long text into pieces that fit."] * is_text
            repairs += ["If each line is a document, give --documents line."] * (unit == "paragraph")
            raise InputError(
                f"{document.place} is a document of {len(ids):,} tokens with its end, and {limit}. {' '.join(repairs)}"
            )
        if len(ids) > length:
            self._note("split", document.place)
        for start in range(0, len(ids) - 1, length - 1):  # Each begins with the last token of the one before.
            yield ids[start : start + length], learned[start : start + length]

    def _note(self, what: str, place: str) -> None:
        self._seen[what] += 1
        self._first.setdefault(what, place)

    def _notices(self, is_held_out: bool) -> Iterator[str]:
        seen, first = self._seen, self._first
        for unit in ("line", "paragraph") if self._config.documents is None else ():
            if seen[unit]:
                more = f" and {seen[unit] - 1:,} more file(s)" * (seen[unit] > 1)
                yield f"Each {unit} of {first[unit]}{more} is a document. --documents changes that."
        if self._config.documents and not seen[self._config.documents]:
            yield "--documents has no effect on JSON Lines."
        if seen["empty"]:
            yield f"{seen['empty']:,} empty text(s) are left out, the first at {first['empty']}."
        if seen["split"]:
            yield f"{seen['split']:,} long document(s) are cut into pieces, the first at {first['split']}."
        if seen["chats"] and self._tokenizer.own_template is None:
            yield "The model has no chat template, so it gets a plain one, also in its export. See --chat-template."
        if not is_held_out:
            yield "There are too few documents to hold any out, so there is no perplexity. Give --eval-data."


def _digest(path: AnyPath) -> str:
    try:
        with path.open("rb") as file, progress.slow_work():
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give a file that can.") from None
