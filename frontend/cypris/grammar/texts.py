"""From a client's regular expression, list of choices or grammar to a constraint."""

import re

from cypris.errors import BadRequestError
from cypris.grammar.constraint import Constraint, lark, literal
from cypris.grammar.gbnf import gbnf_as_lark, is_gbnf

# llguidance takes these options of a rule, but they need a sampler that it steers, or they forbid rolling back.
_RULE_OPTION = re.compile(r"^[ \t]*+[?!]?[\w-]++[ \t]*+\[[^\]\n]*?\b(max_tokens|stop|temperature)[ \t]*=", re.MULTILINE)


def regex(pattern: str, field: str) -> Constraint:
    from llguidance import regex_to_lark  # Most servers never need it, and it takes a while to load.

    return lark(f"start: /{regex_to_lark(pattern, 'd')}/", field)  # \d is only 0 to 9.


def choice(options: list[str], field: str) -> Constraint:
    """As one terminal, in which an option may be the start of another."""
    return lark(f"start: OPTION\nOPTION: {' | '.join(map(literal, options))}", field)


def grammar(source: str, field: str) -> Constraint:
    """In Lark or GBNF."""
    if is_gbnf(source):
        return lark(gbnf_as_lark(source, field), field)
    if option := _RULE_OPTION.search(source):
        raise BadRequestError(field, f"a rule's option {option[1]}= is not supported; lazy and suffix= are")
    return lark(source, field)
