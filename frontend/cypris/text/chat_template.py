"""Renders chat templates in a sandbox, with the names and filters that transformers gives them."""

import json
import logging
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cypris.errors import BadRequestError

log = logging.getLogger(__name__)


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)  # Jinja's own filter escapes for HTML.


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: dict[str, str]) -> None:
        self._special_tokens = special_tokens
        self._knows_developer = "developer" in (source or "")
        self._template: jinja2.Template | None = None
        self._fault = "this model has no chat template: start the server with --chat-template, or use /v1/completions"
        try:
            self._template = _SANDBOX.from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            self._fault = f"the chat template has an error on line {error.lineno}: {error.message}"
            log.warning("Chat requests will be refused: %s", self._fault)

    @property
    def usable(self) -> bool:
        return self._template is not None

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if self._template is None:
            raise BadRequestError("messages", self._fault)
        if not self._knows_developer:
            messages = [{**turn, "role": "system"} if turn["role"] == "developer" else turn for turn in messages]
        try:
            return self._template.render({"tools": None, **variables, **self._special_tokens, "messages": messages})
        except Exception as error:  # A template is a program, and can fail in any way on what it is given.
            raise BadRequestError("messages", f"the chat template refused them: {error}") from None
