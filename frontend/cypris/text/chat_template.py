"""Renders chat templates in processes of their own, so that one that runs away fails only its request."""

import logging
from functools import partial
from typing import Any

import jinja2

from cypris.errors import ApiError, BadRequestError
from cypris.sandbox import Sandbox, StoppedError
from cypris.text import template_process
from cypris.text.content import ContentForms, Message
from cypris.text.jinja_dialect import check_template

log = logging.getLogger(__name__)


class TemplateRefusalError(BadRequestError):
    """The template raised an error of its own."""


class ChatTemplate:
    def __init__(
        self,
        source: str | None,
        special_tokens: dict[str, str],
        tool_source: str | None = None,
        placeholder: str | None = None,
        written: str = "{}",
    ) -> None:
        """`tool_source` takes its place where there are tools. The last two are for images, as in `ContentForms`."""
        self.source = source
        self._for_tools = ChatTemplate(tool_source, special_tokens, None, placeholder, written) if tool_source else None
        self._knows_developer = "developer" in (source or "")
        self._fault = _find_fault(source)
        self._sandbox = Sandbox(template_process.__name__, lambda: source)
        self._forms = ContentForms(partial(_run, self._sandbox, special_tokens), source or "", placeholder, written)

    @property
    def usable(self) -> bool:
        return self._fault is None

    def prepare(self) -> None:
        """Starts the first process, which the first request would otherwise wait for."""
        if self.usable:
            self._sandbox.prepare()

    def close(self) -> None:
        """Ends the idle processes. Rendering would start another."""
        if self._for_tools:
            self._for_tools.close()
        self._sandbox.close()

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if self._for_tools and variables.get("tools"):
            return self._for_tools.render(messages, variables)
        if self._fault:
            raise BadRequestError("messages", self._fault)
        if not self._knows_developer:
            messages = [{**turn, "role": "system"} if turn["role"] == "developer" else turn for turn in messages]
        return self._forms.render(messages, variables)


def _run(sandbox: Sandbox, special_tokens: dict[str, str], messages: list[Message], variables: dict[str, Any]) -> str:
    try:
        text, fault = sandbox.ask({"tools": None, **variables, **special_tokens, "messages": messages})
    except (TypeError, ValueError) as error:
        raise BadRequestError("messages", f"a chat template takes only what JSON can hold: {error}") from None
    except StoppedError as error:
        if error.timed_out:
            problem = "the chat template ran over its time limit on them, and was stopped"
            raise BadRequestError("messages", problem) from None
        raise ApiError(500, f"the chat template's process ended with status {error.status}") from None
    if fault is not None:
        raise TemplateRefusalError("messages", f"the chat template refused them: {fault}")
    return str(text)


def _find_fault(source: str | None) -> str | None:
    if not source:
        return "this model has no chat template: start the server with --chat-template, or use /v1/completions"
    try:
        check_template(source)
    except jinja2.TemplateSyntaxError as error:
        fault = f"the chat template has an error on line {error.lineno}: {error.message}"
    except (RecursionError, ValueError):
        fault = "the chat template is nested too deeply, or has too long a number"
    else:
        return None
    log.warning("Chat requests will be refused: %s", fault)
    return fault
