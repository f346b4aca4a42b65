"""A model's tokenizer, and the tokens of a document that are to be learned."""

import datetime
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.base.storage import as_path
from instep.tools.hub.source import Source
from instep.tools.lm import chat
from instep.tools.lm.documents import Document

import numpy as np
import tokenizers

SETTINGS, TEMPLATE, GENERATION = "tokenizer_config.json", "chat_template.jinja", "generation_config.json"
FILES = (
    *("tokenizer.json", SETTINGS, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
)
Tokens = tuple[np.ndarray, np.ndarray]  # a document's ids, and whether each is learned


class Tokenizer:
    """It gives the ids that transformers does. `template` is a file in place of the model's own chat template."""

    def __init__(self, source: Source, template: str | None = None) -> None:
        self._source, self.today = source, datetime.date.today()
        self.settings = source.read_json(SETTINGS)
        self.library = _read(source)
        self.library.no_truncation()
        self.library.no_padding()
        named = source.read_json("special_tokens_map.json") | {k: v for k, v in self.settings.items() if v is not None}
        named = {key: own.get("content") if isinstance(own, dict) else own for key, own in named.items()}
        self.special = {key: own for key, own in named.items() if key.endswith("_token") and isinstance(own, str)}
        ends = [source.read_json(GENERATION).get("eos_token_id"), source.config.get("eos_token_id")]
        ends = [own for given in ends for own in (given if isinstance(given, list) else [given])]
        ends = [self.library.token_to_id(self.special.get("eos_token", "")), *ends]
        ends.append(self.library.token_to_id("<|endoftext|>") if source.config["model_type"] == "gpt2" else None)
        known = (own for own in ends if type(own) is int and own >= 0 and self.library.id_to_token(own) is not None)
        self.stops = list(dict.fromkeys(known))  # The first ends a document.
        if not self.stops:
            raise InputError(f"{source.name} has no token that ends a text. Name one as eos_token in its {SETTINGS}.")
        self.special.setdefault("eos_token", self.library.id_to_token(self.stops[0]))
        self.own_template = self._find_template(template)

    @functools.cached_property
    def template(self) -> chat.Template:
        """The model's own, or else a plain one."""
        return chat.Template(self.own_template or chat.PLAIN, self.special, self.today)

    def describe(self) -> str:
        """All that decides the ids."""
        return json.dumps([self.library.to_str(), self.special, self.stops, self.own_template])

    def encode(self, documents: Sequence[Document]) -> Iterator[Tokens]:
        """Text and completions get the token that ends a text, and a chat what its template writes."""
        texts = [own for own in documents if own.messages is None]
        joined = iter(self.library.encode_batch_fast([(own.prompt or "") + own.text for own in texts]))
        prompts = iter(self.library.encode_batch_fast([own.prompt for own in texts if own.prompt is not None]))
        rendered = [self.template.render(o.place, o.messages, False, o.tools) for o in documents if o.messages]
        chats = zip(rendered, self.library.encode_batch(rendered, add_special_tokens=False), strict=True)
        for document in documents:
            if document.messages:
                yield self._chat(document, *next(chats))
                continue
            ids, asked = next(joined).ids, [] if document.prompt is None else self.opening(next(prompts))
            if ids[: len(asked)] != asked:  # A token spans both. The model will get the prompt's own tokens.
                ids = asked + self.library.encode(document.text, add_special_tokens=False).ids
            ids += [self.stops[0]] * (ids[len(asked) :][-1:] != self.stops[:1])
            yield np.array(ids, "uint32"), np.arange(len(ids)) >= len(asked)

    def opening(self, encoding: Any) -> list[int]:
        """A prompt's ids, without an end that the tokenizer has added."""
        has_end = bool(encoding.ids) and encoding.ids[-1] in self.stops and encoding.sequence_ids[-1] is None
        return list(encoding.ids[: -1 if has_end and len(encoding.ids) > 1 else None])

    def _chat(self, document: Document, text: str, encoding: Any) -> Tokens:
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        learned = np.zeros(len(starts), bool)
        for start, end in self.template.answers(document, text, list(map(self.library.id_to_token, self.stops))):
            learned |= (ends > start) & (starts < end)
        return np.array(encoding.ids, "uint32"), learned

    def _find_template(self, given: str | None) -> str | None:
        path = as_path(given) if given else self._source.find(TEMPLATE)
        if path is not None:
            try:
                return path.read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise InputError(f"The chat template {path} cannot be read: {error}. Give a Jinja file.") from None
        found = self.settings.get("chat_template")
        if isinstance(found, list):
            found = next((own.get("template") for own in found if own.get("name") == "default"), None)
        return found if isinstance(found, str) else None


def _read(source: Source) -> Any:
    path = source.find("tokenizer.json")
    older = [] if path or source.config["model_type"] != "gpt2" else [*map(source.find, ("vocab.json", "merges.txt"))]
    if path is None and not (older and all(older)):
        raise InputError(
            f"{source.name} has no tokenizer.json. Write one with transformers, as in "
            "AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
        )
    try:
        if path is not None:
            return tokenizers.Tokenizer.from_file(str(path))
        made = tokenizers.ByteLevelBPETokenizer(*map(str, older))
        made.add_special_tokens(["<|endoftext|>"])
        return tokenizers.Tokenizer.from_str(made.to_str())
    except Exception as error:  # The library raises no class of its own.
        raise InputError(f"The tokenizer of {source.name} cannot be read: {error}. Download it again.") from None
