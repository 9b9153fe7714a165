"""Turns tokens into text one at a time. Streamed and unstreamed replies both come from here."""

import codecs
from collections.abc import Sequence

from cypris.text.vocabulary import Vocabulary

LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, context: Sequence[int] = (), *, skip_special: bool) -> None:
        """`context` is the tokens that came before, whose own text is not wanted."""
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special if skip_special else frozenset()
        self._strip_space = vocabulary.strips_first_space and all(token in vocabulary.special for token in context)
        self._partial = b""  # The start of a character that a later token completes.
        self.length = 0  # Characters so far.
        for token in context[1 - LONGEST_CHARACTER :]:
            self.push(token)
        self.length = 0

    def keep(self, tokens: frozenset[int]) -> None:
        """From now on these are spelled out, even if they are special."""
        self._skipped -= tokens

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        spelling = self._partial + self._vocabulary[token]
        if self._strip_space and token not in self._vocabulary.special:
            spelling, self._strip_space = spelling.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(spelling, "replace", False)
        self._partial = spelling[used:]
        self.length += len(text)
        return text

    def flush(self) -> str:
        text, self._partial = self._partial.decode(errors="replace"), b""
        return text


def detokenize(vocabulary: Vocabulary, tokens: Sequence[int]) -> str:
    detokenizer = Detokenizer(vocabulary, skip_special=False)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
