"""A process of matchers for each tokenizer in use, so that indexing an adapter's stalls no other's masks."""

import functools
from collections.abc import Callable

from cypris_proto.description import TextInterface
from cypris_proto.worker_messages import MATCHERS_LOST, Prepare, Prepared
from cypris_workers.grammars.messages import Bits, Line
from cypris_workers.grammars.remote import RemoteMatchers, lost_masks

MODELS_TEXT = ""  # In place of an adapter's key.


class MatcherPool:
    def __init__(self, lines: int) -> None:
        self._lines = lines
        self._by_text: dict[str, RemoteMatchers] = {}  # Texts that spell their tokens alike share them.
        self._by_grammar: dict[str, RemoteMatchers] = {}

    def prepare(self, order: Prepare, report: Callable[[Prepared], None]) -> None:
        """Returns at once. Another thread reports each grammar."""
        self._forget(order.forgotten, order.forgotten_texts)
        for key, text in (({MODELS_TEXT: order.text} if order.text else {}) | order.adapter_texts).items():
            alike = (each for each in self._by_text.values() if _spelling(each.text) == _spelling(text))
            self._by_text[key] = next(alike, None) or RemoteMatchers(text, self._lines)
        for grammar in order.grammars:
            if matchers := self._by_text.get(grammar.text_key):
                self._by_grammar[grammar.name] = matchers
                matchers.compile(grammar, functools.partial(self._report, report))
            else:
                report(Prepared(grammar.name, MATCHERS_LOST))

    def fill(self, text_key: str, lines: list[Line]) -> tuple[Bits, dict[int, str]]:
        """The masks are only as wide as that text's vocabulary."""
        matchers = self._by_text.get(text_key)
        return matchers.fill(lines) if matchers else lost_masks(lines)

    def _report(self, report: Callable[[Prepared], None], prepared: Prepared) -> None:
        if prepared.fault:  # The core will never tell us to forget it.
            self._by_grammar.pop(prepared.name, None)
        report(prepared)

    def _forget(self, names: list[str], text_keys: list[str]) -> None:
        unused = {self._by_text.pop(key) for key in text_keys if key in self._by_text}
        for matchers in unused.difference(self._by_text.values()):
            matchers.close()
        for name in names:
            if (owner := self._by_grammar.pop(name, None)) and owner in self._by_text.values():
                owner.forget([name])


def _spelling(text: TextInterface) -> tuple[object, ...]:
    return text.vocab_size, text.end_tokens, text.tokenizer.definition
