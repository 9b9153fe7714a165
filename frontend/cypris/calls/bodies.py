"""Reads one call, from after its form's head to before its tail.

A reader returns False, having written nothing, unless it finds an allowed tool's name and the start of its arguments.
From there on the call is being streamed, and one that goes wrong is left unfinished.
"""

import json
import re
from typing import Any

from cypris.calls import xml_values
from cypris.calls.formats import Form
from cypris.calls.scanner import Scanner, Sink, Wait
from cypris.calls.tools import Layout
from cypris.calls.writer import Writer
from cypris.calls.xml_values import strict_json

NAME_CHARACTERS = r"\w.:/@+-"
_AFTER_NAME = re.compile(f"[^{NAME_CHARACTERS}]")
_ARGUMENT_KEYS = ("arguments", "parameters")
_CLOSING_LINE, _FUNCTION_END = "\n" + xml_values.CLOSER, "</function>"


class CallReader:
    def __init__(self, scanner: Scanner, writer: Writer, layout: Layout) -> None:
        self._scan, self._out, self._tools = scanner, writer, layout.tools.allowed
        self._closers = (_CLOSING_LINE,) if layout.has_grammar else (_CLOSING_LINE, xml_values.CLOSER)

    def read(self, form: Form) -> Wait[bool]:
        if form.body == "object":
            return (yield from self._object(is_marked=bool(form.opener)))
        name, written_id = (yield from self._name()), ""
        if form.id_marker and (yield from self._scan.accept(form.id_marker)):
            written_id = yield from self._name()
        if name not in self._tools or not (yield from self._scan.accept(form.middle)):
            return False
        return (yield from (self._xml(name) if form.body == "xml" else self.json_arguments(name, written_id)))

    def json_arguments(self, name: str, written_id: str = "") -> Wait[bool]:
        if name not in self._tools or (yield from self._scan.peek()) != "{":
            return False
        self._out.start_call(name, written_id)
        yield from self._scan.json(self._out.argue)
        self._out.end_call()
        return True

    def _name(self) -> Wait[str]:
        parts: list[str] = []
        while (yield from self._scan.before(_AFTER_NAME, parts.append)).isspace() and not any(parts):
            self._scan.take(1)
        return "".join(parts)

    def _object(self, *, is_marked: bool) -> Wait[bool]:
        """Its members come in any order. The arguments are streamed if the name is known by then."""
        scan, name, separator = self._scan, "", "{"
        arguments: Any = {} if is_marked else None
        while (yield from scan.accept(separator)):
            key, separator = (yield from self._value()), ","
            if key not in ("name", "type", "id", *_ARGUMENT_KEYS) or not (yield from scan.accept(":")):
                return False
            if key in _ARGUMENT_KEYS and (yield from self.json_arguments(name)):
                yield from self._rest_of_object()
                return True
            value = yield from self._value()
            if key == "name":
                if not isinstance(name := value, str) or name not in self._tools:
                    return False
            elif key in _ARGUMENT_KEYS:
                arguments = _decode(value) if isinstance(value, str) else value
        if not name or not isinstance(arguments, dict) or not (yield from scan.accept("}")):
            return False
        self._out.start_call(name)
        self._out.argue(json.dumps(arguments, ensure_ascii=False))
        self._out.end_call()
        return True

    def _rest_of_object(self) -> Wait[None]:
        """A type may come last. So does the id of Mistral's older models, when the call is known by another."""
        while (yield from self._scan.accept(', "id":')) or (yield from self._scan.accept(', "type":')):
            yield from self._value()
        yield from self._scan.accept("}")

    def _value(self) -> Wait[Any]:
        """A string or an object, or else None."""
        if (yield from self._scan.peek()) not in ('"', "{"):
            return None
        parts: list[str] = []
        yield from self._scan.json(parts.append)
        return _decode("".join(parts))

    def _xml(self, name: str) -> Wait[bool]:
        scan, out = self._scan, self._out
        parameters, separator = self._tools[name].parameters, ""
        out.start_call(name)
        out.argue("{")
        while (yield from scan.accept(xml_values.OPENER)):
            parts: list[str] = []
            scan.take(len((yield from scan.until((">",), parts.append))))
            key = "".join(parts).strip()
            out.argue(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            options = xml_values.branches(xml_values.property_of(parameters, key), parameters)
            if not (yield from self._xml_value(options)):
                return True
            separator = ", "
        if (yield from scan.comes(_FUNCTION_END)):  # It belongs to the tail.
            out.argue("}")
            out.end_call()
        return True

    def _xml_value(self, options: list[xml_values.Schema]) -> Wait[bool]:
        """A value that can only be text is streamed."""
        scan, out, parts = self._scan, self._out, list[str]()
        while not (scan.text or scan.ended):
            yield
        scan.take(scan.text.startswith("\n"))
        streams = all(map(xml_values.is_text, options))
        out.argue('"' * streams)
        sink = (lambda text: out.argue(json.dumps(text, ensure_ascii=False)[1:-1])) if streams else parts.append
        if not (is_closed := (yield from self._until_closer(sink))):
            out.argue("".join(parts))
        else:
            out.argue(
                '"' if streams else json.dumps(xml_values.read_value("".join(parts), options), ensure_ascii=False)
            )
        return is_closed

    def _until_closer(self, sink: Sink) -> Wait[bool]:
        """Within a line, the tag is part of the value, as in a file of XML, unless the call goes on from it."""
        scan = self._scan
        while closer := scan.take(len((yield from scan.until(self._closers, sink)))):
            if closer == _CLOSING_LINE:
                return True
            for follower in (xml_values.OPENER, _FUNCTION_END, "</tool_call>"):
                if (yield from scan.comes(follower)):
                    return True
            sink(closer)
        return False


def _decode(text: str) -> Any:
    try:
        return strict_json(text)
    except ValueError:
        return None
