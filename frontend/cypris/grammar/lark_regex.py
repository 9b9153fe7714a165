"""Restates a Lark grammar as a regular expression, which a JSON schema can put on a string."""

import re

LONGEST_PATTERN = 2**14
DEEPEST_RULES = 64

_TOKEN = re.compile(
    r"""(?P<blank>\s+|(?://|\#).*|->\s*\w+)
    |(?P<range>"[^"\\]"\s*\.\.\s*"[^"\\]")
    |(?P<string>"(?:[^"\\\n]|\\.)*"i?)
    |(?P<regex>/(?:[^/\\\n]|\\.)+/[is]*)
    |(?P<count>~\s*\d+(?:\s*\.\.\s*\d+)?|\{\d+(?:,\d*)?\})
    |(?P<name>\w+)
    |(?P<other>.)""",
    re.VERBOSE,
)
_RULE = re.compile(r"^[ \t]*[?!]?(\w+)(?:\.\d+)?[ \t]*:(.*(?:\s*\n[ \t]*\|.*)*)", re.MULTILINE)
_IGNORE = re.compile(r"^[ \t]*%ignore", re.MULTILINE)
_OPERATORS = {"(": "(?:", ")": ")", "[": "(?:", "]": ")?", "|": "|", "?": "?", "*": "*", "+": "+"}
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
}


class _IrregularError(Exception):
    pass


def as_regex(grammar: str) -> str | None:
    """None if its rules are recursive or too large, or if it has %ignore or anything else that is not known here."""
    if len(grammar) > LONGEST_PATTERN or _IGNORE.search(grammar):
        return None
    rules, patterns = dict(_RULE.findall(grammar)), dict[str, str]()

    def expand(name: str, depth: int) -> str:
        if name not in rules and name in _COMMON:
            return _COMMON[name]
        if name not in rules or depth > DEEPEST_RULES:
            raise _IrregularError
        if name not in patterns:
            pattern = ""
            for token in _TOKEN.finditer(rules[name]):
                pattern += f"(?:{expand(token[0], depth + 1)})" if token["name"] else _restate(token)
                if len(pattern) > LONGEST_PATTERN:
                    raise _IrregularError
            patterns[name] = pattern
        return patterns[name]

    try:
        return expand("start", 0)
    except _IrregularError:
        return None


def _restate(token: re.Match[str]) -> str:
    text = token[0]
    match token.lastgroup:
        case "blank":
            return ""
        case "range":
            return f"[{re.escape(text[1])}-{re.escape(text[-2])}]"
        case "string":  # Its escapes mean the same in a regular expression.
            content, _, flags = text[1:].rpartition('"')
            escaped = re.sub(r"\\.|[.+*?()|\[\]{}^$]", lambda found: found[0].rjust(2, "\\"), content)
            return f"(?{flags}:{escaped})"
        case "regex":
            content, _, flags = text[1:].rpartition("/")
            return f"(?{flags}:{content})"
        case "count":
            return text if text.startswith("{") else "{" + ",".join(re.findall(r"\d+", text)) + "}"
    if text not in _OPERATORS:
        raise _IrregularError
    return _OPERATORS[text]
