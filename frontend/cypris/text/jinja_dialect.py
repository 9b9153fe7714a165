"""Jinja's sandbox, with the names, tags and filters that transformers gives chat templates."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.visitor
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _WithoutConstants(jinja2.visitor.NodeTransformer):
    def visit(self, node: jinja2.nodes.Node, *args: Any, **kwargs: Any) -> jinja2.nodes.Node:
        if isinstance(node, jinja2.nodes.Literal) and not any(node.iter_child_nodes()):
            return jinja2.nodes.Name("unknown", "load", lineno=node.lineno, environment=node.environment)
        return self.generic_visit(node)


def check_template(source: str) -> None:
    """Raises what compiling would. That works out constants such as `9 ** 9 ** 9`, so they become variables first."""
    tree = SANDBOX.parse(source)
    _WithoutConstants().visit(tree)
    SANDBOX.compile(tree, raw=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(layout: str) -> str:
    """To the hour, so that a conversation's prompts keep their start and hit the prefix cache."""
    return datetime.now().replace(minute=0, second=0, microsecond=0).strftime(layout)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)  # Jinja's own filter escapes for HTML.


SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals.update(raise_exception=_refuse, strftime_now=_format_now)
