"""The compiled grammars of one tokenizer and their rows' matchers, which fill a step's masks on several threads."""

import functools
import os
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tokenizers import Tokenizer

from cypris_proto.description import TextInterface
from cypris_proto.grammars import compile_grammar, grammar_vocabulary
from cypris_proto.sampling import Grammar
from cypris_proto.spelling import control_tokens, spell
from cypris_proto.worker_messages import MATCHERS_LOST
from cypris_workers.grammars.lanes import Lane, make_lanes
from cypris_workers.grammars.matcher import Mask, Matcher
from cypris_workers.grammars.messages import Bits, Compile, Line

MOST_THREADS = 8
MASKS_PER_THREAD = 4  # Fewer are done before another thread has woken.


class _Job(NamedTuple):
    matcher: Matcher
    drafts: list[int]
    masks: range


class Matchers:
    """One thread may compile while another fills."""

    def __init__(self, text: TextInterface) -> None:
        self._vocab_size = text.vocab_size
        self._vocabulary = grammar_vocabulary(_spellings(text), control_tokens(text))
        self._threads = min(MOST_THREADS, len(os.sched_getaffinity(0)))
        self._helpers = ThreadPoolExecutor(self._threads)
        self._compiled: dict[str, list[Lane]] = {}  # The core bounds them.
        self._rows: dict[int, Matcher] = {}

    def compile(self, order: Compile) -> str | None:
        for name in order.forgotten:
            self._compiled.pop(name, None)
        return self._lanes(order.grammar)[0].fault if order.grammar else None

    def fill(self, lines: list[Line], masks: Bits) -> dict[int, str]:
        faults: dict[int, str] = {}
        by_lane: defaultdict[Lane, list[_Job]] = defaultdict(list)
        end = 0
        for line in lines:
            own = range(end, end := end + 1 + len(line.drafts))
            if line.grammar:
                lanes = self._lanes(line.grammar)
                self._rows[line.row] = Matcher(line.grammar, lanes[line.row % len(lanes)], self._vocab_size)
            if matcher := self._rows.get(line.row):
                matcher.advance(line.tokens)
                by_lane[matcher.lane].append(_Job(matcher, line.drafts, own))
            else:
                masks[own.start], faults[own.start] = 0, MATCHERS_LOST
        work = functools.partial(_fill_lanes, deque(by_lane.values()), masks, faults)
        threads = min(self._threads, len(by_lane), end // MASKS_PER_THREAD)
        helping = [self._helpers.submit(work) for _ in range(threads - 1)]
        work()
        for helper in helping:
            if not helper.cancel():
                helper.result()
        return faults

    def _lanes(self, grammar: Grammar) -> list[Lane]:
        """A step finds them compiled, unless this process has replaced another."""
        build = functools.partial(compile_grammar, self._vocabulary, grammar.definition)
        lanes = self._compiled.get(grammar.name) or make_lanes(build, self._threads)
        if not lanes[0].fault:
            self._compiled[grammar.name] = lanes
        return lanes


def _fill_lanes(pending: deque[list[_Job]], masks: Bits, faults: dict[int, str]) -> None:
    """Takes one lane's jobs after another. Several threads may."""
    octets, address, size = masks.data.cast("B"), masks.ctypes.data, masks.strides[0]
    while True:
        try:
            jobs = pending.popleft()
        except IndexError:
            return
        for matcher, drafts, indices in jobs:
            own = [Mask(octets[index * size : (index + 1) * size], address + index * size) for index in indices]
            if fault := matcher.fill(own, drafts):
                faults[indices[fault[0]]] = fault[1]


def _spellings(text: TextInterface) -> list[bytes]:
    tokenizer = Tokenizer.from_buffer(text.tokenizer.definition)
    added = {token: entry.content.encode() for token, entry in tokenizer.get_added_tokens_decoder().items()}
    return [added.get(token) or spell(tokenizer, token) for token in range(text.vocab_size)]
