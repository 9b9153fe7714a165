"""A chat has only functions, in one list. Namespaces and custom tools are mapped onto them, and calls back."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from cypris.bodies.decoding import Json
from cypris.errors import BadRequestError
from cypris.grammar.lark_regex import as_regex
from cypris.openai.messages import CUSTOM_ARGUMENT
from cypris.openai.tools import without_hosted
from cypris.translation.chat import Chat, named_choice

_INPUT_OPENS = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r"""(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))+"""
)


@dataclass(frozen=True)
class Tool:
    """As the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False

    @property
    def function_name(self) -> str:
        if self.namespace in (None, "", "functions"):
            return self.name
        return f"{self.namespace}".removesuffix("__") + f"__{self.name}"


def named_tool(reference: Json) -> Tool:
    """The one that a call or a choice names."""
    namespace = reference.get("namespace")
    return Tool(reference["name"], namespace if isinstance(namespace, str) else None)


class Toolbox:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._tools: dict[str, Tool] = {}  # By their functions' names.
        self._first_named: dict[str, str] = {}  # A function's name, by its tool's without the namespace.

    def __getitem__(self, function_name: str) -> Tool:
        return self._tools[function_name]

    def add(self, tools: list[Any], where: str, namespace: str | None = None, preface: Any = None) -> None:
        """The `preface` is the namespace's description, which opens its first tool's."""
        for index, tool in enumerate(tools):
            match tool:
                case {"type": "function" | "custom", "name": str()}:
                    self._offer(tool, f"{where}[{index}]", namespace, None if index else preface)
                case {"type": "namespace", "name": str(name), "tools": list(members)} if namespace is None:
                    self.add(members, f"{where}[{index}].tools", name, tool.get("description"))
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    self._chat.ignore(f"tools.{kind}")  # OpenAI runs it, or only its models know its schema.
                case _:
                    problem = "a tool has its name beside its type, and a namespace also has tools, but no namespaces"
                    raise BadRequestError(f"{where}[{index}]", problem)

    def choice(self, choice: str | Json) -> str | Json:
        match choice:
            case str():
                return choice
            case {"type": "allowed_tools", "tools": list(tools)}:
                allowed = {"mode": choice.get("mode", "auto"), "tools": list(map(self._chosen, without_hosted(tools)))}
                return {"type": "allowed_tools", "allowed_tools": allowed}
        return self._chosen(choice)

    def _chosen(self, reference: Any) -> Json:
        match reference:
            case {"type": "function" | "custom", "name": str(name)}:
                exact = named_tool(reference).function_name
                if function := exact if exact in self._tools else self._first_named.get(name):
                    return named_choice(function)
        raise BadRequestError("tool_choice", "it must name one of the function or custom tools")

    def _offer(self, definition: Json, where: str, namespace: str | None, preface: Any) -> None:
        tool = Tool(definition["name"], namespace, definition["type"] == "custom")
        if self._tools.setdefault(tool.function_name, tool) != tool:
            raise BadRequestError(f"{where}.name", f"another tool is also known to the model as {tool.function_name!r}")
        self._first_named.setdefault(tool.name, tool.function_name)
        texts = [preface, definition.get("description")]
        description = "\n".join(text for text in texts if text and isinstance(text, str))
        function: Json = {"name": tool.function_name, "description": description}
        if tool.custom:
            text = {CUSTOM_ARGUMENT: self._input_schema(definition.get("format"), where)}
            function |= {"parameters": {"type": "object", "properties": text, "required": [*text]}, "strict": True}
        else:
            function |= {"parameters": definition.get("parameters"), "strict": definition.get("strict")}
        self._chat.offer(function, where, "format" if tool.custom else "parameters")

    def _input_schema(self, shape: Any, where: str) -> Json:
        match shape:
            case None | {"type": "text"}:
                return {"type": "string"}
            case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
                return {"type": "string", "pattern": f"^(?:{pattern})$"}
            case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
                schema = {"type": "string", "description": f"Text that follows this Lark grammar:\n{grammar}"}
                if (regex := as_regex(grammar)) is not None:
                    return schema | {"pattern": f"^(?:{regex})$"}
                self._chat.ignore("tools.format")
                return schema
        raise BadRequestError(f"{where}.format", "it must be text, or a grammar with a lark or regex definition")


def custom_arguments(text: str) -> str:
    return msgspec.json.encode({CUSTOM_ARGUMENT: text}).decode()


class InputReader:
    """Gives a custom tool's input as its function's arguments come."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._held, self._inside = "", False

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def push(self, arguments: str) -> str:
        self._held += arguments
        if not self._inside and (opening := _INPUT_OPENS.match(self._held)):
            self._held, self._inside = self._held[opening.end() :], True
        if not self._inside or not (ready := _WHOLE_CHARACTERS.match(self._held)):
            return ""
        self._held = self._held[ready.end() :]
        self._parts.append(msgspec.json.decode(f'"{ready[0]}"', type=str))
        return self._parts[-1]
