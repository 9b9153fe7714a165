"""How a grammar is compiled: by a frontend that checks it, and by the worker that follows it."""

import re
from types import SimpleNamespace
from typing import cast

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

LONGEST_FAULT, LONGEST_WORD = 400, 80  # A fault quotes the grammar.
_CONTROL = b"\xff"  # No UTF-8 text has it.

# A mask takes a whole class of tokens at once where it can. Those of few characters serve the end of a bounded string.
_IN_A_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[ \t\n\r]+", *(_IN_A_STRING + count for count in ("{1,5}", "{1,10}", "{1,16}", "{1,30}", "+"))]

# They count work and not time, so a grammar fares the same on every machine.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=1_000_000,
    max_grammar_size=500_000,
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_items_in_row=2000,
    max_lexer_states=250_000,
    verbose_errors=False,
)


def grammar_vocabulary(spellings: list[bytes], controls: list[tuple[int, str]]) -> LLTokenizer:
    """llguidance's own end token is one more, after the last: which tokens end a grammar is each request's choice."""
    tokens = [*spellings, _CONTROL + b"end"]
    for token, name in controls:
        tokens[token] = _CONTROL + name.encode()
    # It lacks an encoder, which only forcing would call.
    source = SimpleNamespace(
        is_tokenizer_wrapper=True, tokens=tokens, eos_token_id=len(spellings), bos_token_id=None, special_token_ids=[]
    )
    return LLTokenizer(cast(TokenizerWrapper, source), slices=_SLICES)


def compile_grammar(vocabulary: LLTokenizer, definition: str) -> LLMatcher:
    """It releases the GIL. A failure leaves the matcher with a fault."""
    return LLMatcher(vocabulary, definition, log_level=0, limits=_LIMITS)


def fault_of(matcher: LLMatcher) -> str | None:
    """On one line, without the carets that point into others."""
    if not matcher.is_error():
        return None
    words = re.split("<non-verbose/>|<backtrace>", matcher.get_error())[0].split()
    return " ".join(word[:LONGEST_WORD] for word in words if word.strip("^"))[:LONGEST_FAULT]
