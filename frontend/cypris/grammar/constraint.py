"""A constraint is a value that stands for a rule, so that grammars are built from one another:

    arguments = json_schema(schema, "tools[0].function.parameters")
    call = lark(f"start: {token(opener)} {literal(name)} {arguments} {token(closer)}", "tools", arguments)

The syntax is llguidance's Lark. Text (literals, regular expressions, JSON) is matched by ordinary tokens, in any
spelling. It is never matched by a control token: one that is special, an end token, or an added token in angle
brackets, such as Qwen's <think>. Only `token` matches those, in a rule and not in a TERMINAL.

A grammar need not name the end tokens: they are allowed wherever it is complete. It may name one that it requires.
"""

import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Literal

import msgspec


@dataclass(frozen=True)
class Constraint:
    kind: Literal["lark_grammar", "json_schema"]  # By llguidance's names.
    source: str  # Lark with a `start` rule, or JSON.
    field: str  # What errors call it.
    parts: tuple["Constraint", ...] = ()  # Those that the source refers to.

    def __str__(self) -> str:
        """Its name in another's rules."""
        return f"@{self.name}"

    @functools.cached_property
    def name(self) -> str:
        return "g" + hashlib.blake2b(f"{self.kind} {self.source}".encode(), digest_size=12).hexdigest()

    def closure(self) -> dict[str, "Constraint"]:
        """It and all that it refers to, by name, each after its parts."""
        return {name: one for part in self.parts for name, one in part.closure().items()} | {self.name: self}

    def definition(self) -> str:
        """In llguidance's format. Without forcing, a mask holds every spelling, so a ban on one leaves the others."""
        grammars = [{"lark_grammar": f'%llguidance {{"no_forcing": true}}\nstart: {self}'}] + [
            {"name": name, one.kind: msgspec.Raw(one.source) if one.kind == "json_schema" else one.source}
            for name, one in self.closure().items()
        ]
        return msgspec.json.encode({"grammars": grammars}).decode()


def lark(source: str, field: str, *parts: Constraint) -> Constraint:
    """The source has a `start` rule, and names of its own. It refers to each of the parts as f"{part}"."""
    return Constraint("lark_grammar", source, field, parts)


def literal(text: str) -> str:
    """Lark for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def token(*ids: int) -> str:
    """Lark for one token, which is any of these."""
    return f"<[{','.join(map(str, ids))}]>"
