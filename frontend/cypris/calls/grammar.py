"""The grammar of a whole reply: free thinking, then calls in the model's own format or the answer."""

import contextlib
import json
import re
from collections.abc import Callable

from cypris.calls import xml_values
from cypris.calls.formats import Form, Thinking
from cypris.calls.schemas import READINGS, closed
from cypris.calls.tools import SHORT_ID, Layout, Tool
from cypris.calls.xml_values import Schema
from cypris.errors import BadRequestError
from cypris.grammar import Checker, Constraint, json_schema, lark, literal, token
from cypris.text.markers import TAG

MOST_WRITTEN = 2**22  # Characters, with repeats: between tags, each argument brings its own copy of what it refers to.

_ANY = "/(?s:.*)/"
_ID = f"/{SHORT_ID}/"
_NAME = "\0"
_JSON_LEXEME = re.compile(r'"[^"]*"|.')
_DEFINITIONS = ("$defs", "definitions")
_XML_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *xml_values.ANNOTATIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


def reply_grammar(
    layout: Layout, controls: dict[str, int], checker: Checker, answer: Constraint | None
) -> Constraint | None:
    """None if the reply is free. `controls` are the markers that are tokens of their own."""
    tools = layout.tools
    if not tools.allowed and (answer is None or layout.thinking is None):
        return answer
    if answer is None and not tools.enforced:
        return None
    for reading in READINGS[:-1] if not all(tool.strict for tool in tools.allowed.values()) else ():
        with contextlib.suppress(BadRequestError):
            checker.grammar(whole := _Builder(layout, controls, reading).reply(answer))
            return whole
    return _Builder(layout, controls, READINGS[-1]).reply(answer)


class _Builder:
    """Methods return Lark expressions. The lexer is greedy and never goes back, so free text includes what ends it."""

    def __init__(self, layout: Layout, controls: dict[str, int], reading: Callable[[Schema], Schema]) -> None:
        self._layout, self._controls, self._reading = layout, controls, reading
        self._names: dict[str, str] = {}  # Of rules and terminals, by their definitions.
        self._parts: list[Constraint] = []
        self._written = 0

    def reply(self, answer: Constraint | None) -> Constraint:
        layout, thinking = self._layout, self._layout.thinking
        forms = layout.calls.forms if layout.tools.allowed else ()
        channel = thinking.answer if thinking else ""
        openers = [] if channel else [form.opener for form in forms]
        text = None if answer or layout.tools.required else _without(openers)
        options = [self._calls(form, None if channel else text) for form in forms]
        if not layout.tools.required:
            opening = self._spell(channel) if layout.opening != "answer" else ""
            options.append(f"{opening} {self._part(answer) if answer else self._terminal(text or _ANY)}")
        start = f"start: {self._thinking(thinking) if thinking else ''} ({' | '.join(options)})"
        source = "\n".join([start, *(f"{name}: {definition}" for definition, name in self._names.items())])
        return lark(source, answer.field if answer and not forms else "tools", *self._parts)

    def _thinking(self, thinking: Thinking) -> str:
        if self._layout.opening == "answer":
            return ""
        thought = self._after_text(_without(TAG.findall(thinking.closer)), thinking.closer)
        thought += "" if thinking.answer else r" /\n{1,2}/?"
        return thought if self._layout.opening == "thinking" else f"({self._spell(thinking.opener)} {thought})?"

    def _calls(self, form: Form, text: str | None) -> str:
        """`text` may come before them."""
        spell, head = self._spell, form.around(_NAME)[0].partition(_NAME)[0]
        if form.opener:
            first = self._after_text(text, form.begin + head, form.opener) if text else spell(form.begin + head)
        else:  # A JSON answer can start alike, so both are cut into the same lexemes.
            first = _lexemes(head := head.removesuffix('"'))
        call = self._rule(" | ".join(self._call(form, tool) for tool in self._layout.tools.allowed.values()))
        most = 1 if self._layout.calls.channels else self._layout.most_calls
        more = "" if most == 1 else f"({spell(form.between + head)} {call})" + (f"{{0,{most - 1}}}" if most else "*")
        # Some models end each call with the line break, which must not commit them to another.
        end = r'"\n"?' if form.between == "\n" and not form.end else spell(form.end)
        return f"{first} {call} {more} {end}"

    def _call(self, form: Form, tool: Tool) -> str:
        """From its name on."""
        spell, (before, after) = self._spell, form.around(_NAME)
        middle, arguments = before.partition(_NAME)[2], self._arguments(form, tool)
        if form.id_marker:
            return f"{spell(tool.name)} ({spell(form.id_marker)} {_ID})? {spell(middle)} {arguments} {spell(after)}"
        if self._layout.calls.short_ids:
            arguments += f""" ({literal(', "id": "')} {_ID} {literal('"')})?"""
        name = spell(tool.name + middle) if form.opener else _lexemes(f'"{tool.name}{middle}')
        return f"{name} {arguments} {spell(after)}"

    def _arguments(self, form: Form, tool: Tool) -> str:
        schema = closed(tool.parameters) if tool.strict else self._reading(tool.parameters)
        if form.body == "xml":
            return self._rule(self._xml_arguments(schema, tool.field) or '""')
        return self._part(json_schema(schema, tool.field))

    def _xml_arguments(self, schema: Schema, field: str) -> str:
        named, required = schema.get("properties", {}), schema.get("required", [])
        if other := sorted(schema.keys() - _XML_KEYWORDS):
            raise BadRequestError(field, f"in this model's format, {other[0]} cannot be enforced at the top level")
        if _OTHER_REFERENCE.search(json.dumps(schema)):
            raise BadRequestError(field, "in this model's format, a $ref must point into $defs")
        if not isinstance(named, dict) or not isinstance(required, list) or any(str(n) not in named for n in required):
            raise BadRequestError(field, "its properties must be an object that has all the required names")
        if not named and schema.get("additionalProperties") is not False:
            return f"({literal(xml_values.OPENER)} /[^<>\\s]+>\\n/ {self._xml_text(_ANY)})*"
        members, required = [], set(map(str, required))
        for name, one in named.items():
            if ">" in name or name != name.strip():
                raise BadRequestError(field, f"in this model's format, {name[:64]!r} cannot name an argument")
            opener = literal(f"{xml_values.OPENER}{name}>\n")
            members.append(f"({opener} ({self._xml_value(one, schema, field)})){'' if name in required else '?'}")
        return " ".join(members)

    def _xml_value(self, schema: object, root: Schema, field: str) -> str:
        options, closer = [], literal(f"\n{xml_values.CLOSER}\n")
        definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        for branch in xml_values.branches(schema, root):
            if xml_values.is_text(branch):
                options.append(self._xml_text(_text_values(branch, field)))
                continue
            whole = definitions | branch if '"$ref"' in json.dumps(branch) else branch
            options.append(f"{self._part(json_schema(whole, field))} {closer}")
            if words := {"boolean": '("True" | "False")', "null": '"None"'}.get(str(branch.get("type"))):
                options += [f"{words} {closer}"] * (len(branch) == 1)
        return " | ".join(options)

    def _xml_text(self, values: str) -> str:
        closer = literal(f"\n{xml_values.CLOSER}\n")
        return self._terminal(f"(({values}) & {_without([xml_values.CLOSER])}) {closer}")

    def _after_text(self, text: str, ending: str, marker: str = "") -> str:
        """Free text, and then the ending, which starts with a marker that the text lacks."""
        marker = marker or TAG.findall(ending)[0]
        if marker in self._controls:
            return f"{self._terminal(text)} {self._spell(ending)}"
        return f"{self._terminal(f'({text}) {literal(marker)}')} {self._spell(ending.removeprefix(marker))}"

    def _spell(self, text: str) -> str:
        spelled, plain = [], ""
        for piece in TAG.split(text):
            if piece in self._controls:
                spelled += [literal(plain)] * bool(plain) + [token(self._controls[piece])]
                plain = ""
            else:
                plain += piece
        return " ".join(spelled + [literal(plain)] * bool(plain))

    def _part(self, part: Constraint) -> str:
        self._count(part.source, part.field)
        self._parts.append(part)
        return str(part)

    def _rule(self, definition: str) -> str:
        self._count(definition)
        return self._names.setdefault(definition, f"rule_{len(self._names)}")

    def _terminal(self, definition: str) -> str:
        self._count(definition)
        return self._names.setdefault(definition, f"TEXT_{len(self._names)}")

    def _count(self, text: str, field: str = "tools") -> None:
        self._written += len(text)
        if self._written > MOST_WRITTEN:
            raise BadRequestError(
                field, f"it takes the grammar over the limit of {MOST_WRITTEN} characters; simplify it"
            )


def _without(markers: list[str]) -> str:
    """Any text that has none of them. The empty marker is that of calls that are bare JSON."""
    barred = [f"{_ANY} {literal(marker)}" if marker else r"/\s*\{/" for marker in dict.fromkeys(markers)]
    return " & ".join([_ANY, *(f"~({one} {_ANY})" for one in barred)])


def _lexemes(text: str) -> str:
    """A space is optional, since a JSON answer's grammar may skip it."""
    return " ".join(literal(one) + "?" * (one == " ") for one in _JSON_LEXEME.findall(text))


def _text_values(branch: Schema, field: str) -> str:
    if listed := xml_values.choices(branch):
        return " | ".join(map(literal, listed))
    if "enum" in branch:
        raise BadRequestError(field, "an enum must be a list that is not empty")
    least, most = int(branch.get("minLength", 0)), int(branch["maxLength"]) if "maxLength" in branch else ""
    return f"/(?s:.{{{least},{most}}})/"
