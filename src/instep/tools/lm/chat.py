"""Render a chat with a model's template, in a sandbox, and find the answers in the result."""

import datetime
import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from instep.base.errors import InputError
from instep.tools.lm.documents import Document, Messages

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

# For a model that has no template. The export then has this one.
PLAIN = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content + (eos_token if message.role == 'assistant' else '') }}"
    "{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)


class _Generation(jinja2.ext.Extension):
    """Some templates put this tag around the answers. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Template:
    """It gets the names that transformers gives it. `today` is the date that it may write."""

    def __init__(self, text: str, special_tokens: Mapping[str, str], today: datetime.date) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        sandbox.filters["tojson"] = _to_json
        names = {**special_tokens, "raise_exception": _refuse, "strftime_now": today.strftime, "documents": None}
        try:
            self._template = sandbox.from_string(text, names)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is no Jinja template, at its line {error.lineno}: {error}. Give --chat-template."
            ) from None

    def render(self, place: str, messages: Messages, asks: bool, tools: Any = None) -> str:
        """If it `asks`, the text ends where the next answer begins."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=asks, tools=tools)
        except Exception as error:  # A template may raise anything.
            raise InputError(
                f"{place} does not suit the chat template ({error}). Change the messages, or give --chat-template."
            ) from None

    def answers(self, document: Document, text: str, stops: list[str]) -> Iterator[tuple[int, int]]:
        """Where each answer lies in the rendered `text`, with the token that ends it."""
        messages, end = document.messages or [], 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index < document.first_learned:
                continue
            question = self.render(document.place, messages[:index], True, document.tools) if index else None
            whole = self.render(document.place, messages[: index + 1], False, document.tools)
            content = (message.get("content") or "").strip()
            if question is not None and text.startswith(question):
                start = len(question)
            else:  # The template writes a question otherwise once it has an answer.
                start = (whole.rfind(content) if text.startswith(whole) else text.find(content, end)) if content else -1
            after = max(text.find(content, start), start) + len(content) * (content in text[start:])
            ends = [found + len(stop) for stop in stops if (found := text.find(stop, after)) >= 0]
            end = len(whole.rstrip()) if text.startswith(whole) else min(ends, default=-1)
            if not 0 <= start < end:
                raise InputError(
                    f"{document.place}: the answer in message {index + 1} cannot be found in what the chat template "
                    "makes of it. Give a --chat-template that writes each message after the one before."
                )
            yield start, end
