"""Where one row is in its grammar, and which tokens may come next."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from cypris_proto.grammars import fault_of
from cypris_proto.sampling import INVALID_TOKEN, Grammar
from cypris_workers.grammars.lanes import SECONDS_PER_MASK, Lane

_NO_TOKEN = "NoExtensionBias"
_OWN_FAULTS = (_NO_TOKEN, "parser error")  # These leave the lexer as it was.
_FULL_LEXER = "too many states"  # All of the lane's rows have added to them.


class Mask(NamedTuple):
    octets: memoryview
    address: int  # Of the same bytes.


def _allows(mask: Mask, token: int) -> bool:
    return 0 <= token < 8 * len(mask.octets) and bool(mask.octets[token // 8] >> token % 8 & 1)


class Matcher:
    """Steps under way sample past a request's end. The tokens from there on are not followed."""

    def __init__(self, grammar: Grammar, lane: Lane, vocab_size: int) -> None:
        self.lane, self._grammar, self._vocab_size = lane, grammar, vocab_size
        self._last_tokens = {*grammar.end_tokens, INVALID_TOKEN}
        self._output: list[int] = []
        self._ended = False
        self._fault: str | None = None
        self._parser: LLMatcher  # From its first mask on.
        self._source: LLMatcher | None = None  # What that is a copy of,
        self._followed = 0  # and how much of the output it has seen.

    def advance(self, tokens: list[int]) -> None:
        for token in tokens:
            self._ended |= token in self._last_tokens
            if not self._ended:
                self._output.append(token)

    def fill(self, masks: Sequence[Mask], drafts: list[int]) -> tuple[int, str] | None:
        """A mask, and one after each draft. Returns the one that a fault leaves without a token, and that fault."""
        if fault := self._fill(*masks[0]):
            return 0, fault
        if not (drafts and _allows(masks[0], drafts[0])):
            return None
        with self._trying():
            for index, draft in enumerate(drafts, 1):
                if not _allows(masks[index - 1], draft):
                    break
                self.advance([draft])
                if self._ended:
                    masks[index].octets[:] = masks[index - 1].octets
                elif fault := self._fill(*masks[index]):
                    return index, fault
        return None

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        """On a copy of the parser. llguidance cannot roll back after an error, or in a grammar with stop strings."""
        length, state = len(self._output), (self._ended, self._source, self._parser, self._followed)
        self._parser = self._parser.deep_copy()
        yield
        del self._output[length:]
        self._fault, (self._ended, self._source, self._parser, self._followed) = None, state

    def _fill(self, mask: memoryview, address: int) -> str | None:
        self._fault = self._fault or self._compute(address, len(mask))
        if self._fault:
            mask[:] = bytes(len(mask))
            if self._fault == _NO_TOKEN:
                return f"no token can continue the grammar at output position {len(self._output)}"
            where = f"at output position {len(self._output)}"
            return f"the grammar is too costly to follow {where}; simplify it ({self._fault})"
        if self._parser.is_accepting():  # The request's end tokens take the place of llguidance's own.
            mask[self._vocab_size // 8] &= (1 << self._vocab_size % 8) - 1
            if len(self._output) >= self._grammar.min_tokens or not np.asarray(mask).any():
                for token in self._grammar.end_tokens:
                    mask[token // 8] |= 1 << token % 8
        return None

    def _compute(self, address: int, size: int, *, again: bool = False) -> str | None:
        if not (source := self.lane.parser):
            return "another output has just overrun its lexer"
        began = time.thread_time()
        if source is not self._source:
            self._source, self._parser, self._followed = source, source.deep_copy(), 0
        for token in (unseen := self._output[self._followed :]):
            self._parser.consume_token(token)
        self._followed = len(self._output)
        self._parser.unsafe_compute_mask_ptr(address, size)
        seconds = (time.thread_time() - began) / max(len(unseen), 1)  # A preempted row brings all its output.
        affordable, fault = self.lane.affords(seconds), fault_of(self._parser)
        if fault and not fault.startswith(_OWN_FAULTS):
            self.lane.spoil()
            if _FULL_LEXER in fault and not again:
                return self._compute(address, size, again=True)
        return fault or (None if affordable else f"its masks keep taking over {1000 * SECONDS_PER_MASK:g} ms each")
