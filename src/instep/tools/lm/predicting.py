"""Continue prompts with a language model."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from instep.base.adapters import hub_models
from instep.base.errors import InputError
from instep.base.storage import AnyPath, as_path, in_bucket
from instep.tools.hub.backbones import load_backbone
from instep.tools.hub.families import architecture_of
from instep.tools.hub.source import Source
from instep.tools.lm import documents, export
from instep.tools.lm.tokenizer import Tokenizer
from instep.tools.zoo import outputs
from instep.tools.zoo.bar import Bar
from instep.training.strategies.base import mesh_of, workers_of
from instep.training.strategies.factory import create_strategy

import keras
import numpy as np

_LENGTH_STEP = 32  # Several batches share a few lengths, since each is compiled.


@dataclass(frozen=True)
class Request:
    """The flags of `instep predict` for a language model."""

    model: str  # a name for `Source`
    paths: Sequence[str] = ()
    prompt: Sequence[str] = ()
    output: str | None = None
    batch_size: int = 32
    max_new_tokens: int = 64
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    chat: bool | None = None


class _Prompt(NamedTuple):
    place: str
    given: str | documents.Messages
    tools: Any = None


def continue_prompts(request: Request) -> None:
    """The work of `instep predict`, on each worker."""
    strategy = create_strategy()
    workers, bar = workers_of(strategy), Bar(strategy.is_chief and bool(request.output))
    target = as_path(request.output) if request.output else None
    with workers.joint_work():
        prompts = list(_prompts(request))
        if target and workers.is_chief:
            outputs.check(target, "continuations.jsonl", filter(None, map(_file_of, request.paths)))
        source = Source(request.model)
        architecture, words = architecture_of(source), Tokenizer(source)
        is_chat = _was_trained_on_chats(source) if request.chat is None else request.chat
        ids = [_encoded(prompt, words, is_chat, architecture.context) for prompt in prompts]
        if mesh_of(strategy).replicas > 1:
            strategy = create_strategy(shard="parameters")
        keras.utils.set_random_seed(request.seed)
        with strategy.scope():
            model = hub_models.causal_lm(load_backbone(source, architecture)[0])
            model.compile(sampler=_sampler(request))
        order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
        size, rows = min(request.batch_size, len(ids)), {}
        for start in range(0, len(order), size):
            bar.draw("Generating", start, len(order), [])
            batch = order[start : start + size]
            own = [ids[row] for row in batch + batch[-1:] * (size - len(batch))]
            length = len(own[-1]) + request.max_new_tokens
            length = min(length + -length % (_LENGTH_STEP if size < len(ids) else 1), architecture.context)
            for row, made in zip(batch, _generate(model, own, length, words.stops), strict=False):
                rows[row] = _row(prompts[row], ids[row], made[: request.max_new_tokens], words)
        bar.clear()
        if workers.is_chief:
            _write([rows[row] for row in range(len(ids))], target, is_chat)
        workers.gather("the writing of the continuations")


def _prompts(request: Request) -> Iterator[_Prompt]:
    for number, text in enumerate([*request.prompt, *request.paths], 1):
        if number <= len(request.prompt) or (path := _file_of(text)) is None:
            yield _Prompt(f"Prompt {number}", text)
        elif not path.is_file():
            raise InputError(f"{text} is no file of prompts. If it is a prompt itself, give it with --prompt.")
        elif documents.unit_of(path) != "object":
            yield from (_Prompt(f"{path}, line {own}", line) for own, line in documents.lines(path) if line.strip())
        else:
            yield from (_from_object(*found) for found in documents.objects(path))


def _file_of(text: str) -> AnyPath | None:
    """An argument that is no prompt names one."""
    path = in_bucket(text) or Path(os.path.expanduser(text))
    return path if in_bucket(text) or os.path.exists(path) or re.fullmatch(r"\S+\.(txt|jsonl?|gz)", text) else None


def _from_object(place: str, value: dict[str, Any]) -> _Prompt:
    """A line of training data will do, and its last answer is then left for the model to give."""
    key = next((own for own in ("messages", "prompt", "text") if value.get(own) is not None), None)
    if key is None:
        raise InputError(f'{place} has no "prompt", "messages" or "text". Give one.')
    if key != "messages" and isinstance(value[key], str):
        return _Prompt(place, value[key])
    messages = documents.messages_of(place, key, value[key])
    return _Prompt(place, messages[: -1 if messages[-1]["role"] == "assistant" else None], value.get("tools"))


def _was_trained_on_chats(source: Source) -> bool:
    try:
        return source.folder is not None and json.loads((source.folder / ".." / export.RESULTS).read_bytes())["chat"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _encoded(prompt: _Prompt, words: Tokenizer, is_chat: bool, context: int) -> list[int]:
    given = prompt.given
    if not documents.is_unicode(json.dumps(given, ensure_ascii=False)):
        raise InputError(f"{prompt.place} is not UTF-8 text. Give it as that.")
    if isinstance(given, str) and not is_chat:
        ids = words.opening(words.library.encode(given))
    elif words.own_template is None:
        raise InputError(
            f"{prompt.place} is a chat, and the model has no chat template. Give plain text, without --chat."
        )
    else:
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        text = words.template.render(prompt.place, messages, True, prompt.tools)
        ids = words.library.encode(text, add_special_tokens=False).ids
    if not ids:
        raise InputError(f"{prompt.place} is empty, so there is nothing to continue. Give some text.")
    if len(ids) >= context:
        raise InputError(f"{prompt.place} has {len(ids):,} tokens, and the model's context is {context:,}. Shorten it.")
    return ids


def _sampler(request: Request) -> Any:
    samplers, random = hub_models.keras_hub().samplers, {"seed": request.seed, "temperature": request.temperature}
    if not request.temperature:
        return samplers.GreedySampler()
    return samplers.RandomSampler(**random) if request.top_p == 1 else samplers.TopPSampler(request.top_p, **random)


def _generate(model: keras.Model, prompts: list[list[int]], length: int, stops: list[int]) -> list[list[int]]:
    blank = min(set(range(len(stops) + 1)) - set(stops))  # KerasHub would take a stop for the end, in any place.
    ids = np.array([own + [blank] * (length - len(own)) for own in prompts], "int32")
    mask = np.arange(length) < np.array(list(map(len, prompts)))[:, None]
    made = model.generate({"token_ids": ids, "padding_mask": mask}, stop_token_ids=tuple(stops))
    return [
        row[len(prompt) : kept.sum()].tolist()
        for prompt, row, kept in zip(prompts, made["token_ids"], made["padding_mask"], strict=True)
    ]


def _row(prompt: _Prompt, asked: list[int], made: list[int], words: Tokenizer) -> dict[str, Any]:
    has_ended = bool(made) and made[-1] in words.stops
    answer = made[: len(made) - has_ended]
    # Some tokenizers drop the space that a text begins with, so the answer is decoded in its place.
    before, whole = (words.library.decode(own, skip_special_tokens=False) for own in (asked, asked + answer))
    text = whole[len(before) :] if whole.startswith(before) else words.library.decode(answer, skip_special_tokens=False)
    return {"prompt": prompt.given, "completion": text, "tokens": len(made), "finish": "end" if has_ended else "length"}


def _write(rows: list[dict[str, Any]], target: AnyPath | None, is_chat: bool) -> None:
    def as_text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    if target is None:
        for number, row in enumerate(rows):
            opening = row["prompt"] if isinstance(row["prompt"], str) and not is_chat else ""
            # A model may write a terminal's control characters.
            print("\n" * bool(number) + re.sub(r"[\0-\b\x0b-\x1f\x7f-\x9f]", "\ufffd", opening + row["completion"]))
    elif target.suffix.lower() == ".csv":
        outputs.write_csv(target, list(rows[0]), ([outputs.as_text(as_text(v), "'") for v in r.values()] for r in rows))
    else:
        outputs.write(target, lambda file: file.writelines(f"{as_text(row)}\n" for row in rows))
    if target is not None and not outputs.is_device(target):
        print(f"Continued {len(rows):,} prompt(s) in {target}")
