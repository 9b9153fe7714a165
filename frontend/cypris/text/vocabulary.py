"""What each token spells, in bytes."""

import functools
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import tokenizers

from cypris_proto.spelling import ANCHOR, decode_pieces, spell

_GAP = b"\xff"  # No UTF-8 text has it.


class Vocabulary(dict[int, bytes]):
    """Maps a token to the bytes that it adds in the middle of a text. Entries are made on first use."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        super().__init__({token: entry.content.encode() for token, entry in added.items()})
        self.added = {entry.content: token for token, entry in added.items()}
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        # SentencePiece puts a space before the first word, and takes it off again when decoding.
        self.strips_first_space = decode_pieces(tokenizer, ["▁" + ANCHOR]) == ANCHOR

    def __missing__(self, token: int) -> bytes:
        self[token] = spelling = spell(self._tokenizer, token)
        return spelling

    def spelled(self, text: bytes) -> Iterator[int]:
        return self._find(_GAP + text + _GAP)

    def starting(self, text: bytes) -> Iterator[int]:
        return (token for token in self._find(_GAP + text) if token not in self.special)

    def containing(self, text: bytes) -> Iterator[int]:
        """A special token counts only if it is the whole text: "end" is no reason to ban <|im_end|>."""
        return (token for token in self._find(text) if token not in self.special or self[token] == text)

    def _find(self, pattern: bytes) -> Iterator[int]:
        joined, starts = self._joined
        at = 0
        while (at := joined.find(pattern, at)) >= 0:
            yield (token := bisect_right(starts, at) - 1)
            at = starts[token + 1]

    @functools.cached_property
    def _joined(self) -> tuple[bytes, list[int]]:
        """All spellings, each after a gap, and where those gaps are."""
        count = max(self._tokenizer.get_vocab().values()) + 1
        entries = [_GAP + self[token].replace(_GAP, b"\xfe") for token in range(count)]
        return b"".join(entries) + _GAP, [0, *accumulate(map(len, entries))]
