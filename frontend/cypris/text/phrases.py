"""Finds banned phrases in tokens as they come, by their bytes, so that no spelling gets through.

A banned string may not appear anywhere. A bad word may be part of a longer word, or of one longer token.
"""

from bisect import bisect_left
from typing import NamedTuple

from cypris.text.vocabulary import Vocabulary

Begun = tuple[bytes, ...]  # Endings of the text so far that a phrase starts with.


class Progress(NamedTuple):
    strings: Begun = ()
    words: Begun = ()


class Hit(NamedTuple):
    phrase: str
    start: bytes | None = None  # Any token that starts so would complete it too.


class _Phrases:
    def __init__(self, phrases: tuple[str, ...]) -> None:
        self.texts = {phrase.encode(): phrase for phrase in phrases}
        self._sorted = sorted(self.texts)

    def follow(self, begun: Begun, byte: bytes) -> Begun:
        longer = [start + byte for start in begun]
        return tuple([start for start in longer if self._begins_one(start)])

    def completed(self, begun: Begun) -> str | None:
        return next((self.texts[start] for start in begun if start in self.texts), None) if begun else None

    def _begins_one(self, start: bytes) -> bool:
        index = bisect_left(self._sorted, start)
        return index < len(self._sorted) and self._sorted[index].startswith(start)


class BannedPhrases:
    def __init__(self, vocabulary: Vocabulary, strings: tuple[str, ...], words: tuple[str, ...]) -> None:
        self._vocabulary, self._strings, self._words = vocabulary, _Phrases(strings), _Phrases(words)
        self.tokens: set[int] = set()  # That are banned wherever they stand.
        self.spellings: list[tuple[int, ...]] = []  # Longer ones, whose last token is banned after the others.
        self._starting: dict[bytes, list[int]] = {}
        for string in self._strings.texts:
            self.tokens.update(vocabulary.containing(string))
        for word in self._words.texts:
            self.tokens.update(vocabulary.spelled(word), vocabulary.spelled(b" " + word))

    def add_spelling(self, tokens: tuple[int, ...]) -> None:
        """Notes the tokens as far as they complete a phrase, if they do."""
        progress = Progress()
        for count, token in enumerate(tokens, 1):
            if isinstance(outcome := self.step(progress, token, skip_special=False), Hit):
                if count > 1:
                    self.spellings.append(tokens[:count])
                return
            progress = outcome

    def step(self, progress: Progress, token: int, *, skip_special: bool) -> Progress | Hit:
        if skip_special and token in self._vocabulary.special:
            return progress
        spelling = self._vocabulary[token]
        if isinstance(strings := self._step_strings(progress.strings, spelling), Hit):
            return strings
        if isinstance(words := self._step_words(progress.words, spelling), Hit):
            return words
        return Progress(strings, words)

    def alike(self, hit: Hit) -> list[int]:
        """The tokens that would complete the phrase in the same way. Half of all tokens may start with a space."""
        if hit.start is None:
            return []
        if hit.start not in self._starting:
            self._starting[hit.start] = list(self._vocabulary.starting(hit.start))
        return self._starting[hit.start]

    def _step_strings(self, begun: Begun, spelling: bytes) -> Begun | Hit:
        strings = self._strings
        for at in range(len(spelling) if strings.texts else 0):
            begun = strings.follow((*begun, b""), spelling[at : at + 1])
            if phrase := strings.completed(begun):
                return Hit(phrase, spelling[: at + 1])
        return begun

    def _step_words(self, earlier: Begun, spelling: bytes) -> Begun | Hit:
        """A word starts and ends with a token, or beside a byte that no word has. Single tokens are in `tokens`."""
        words = self._words
        fresh: Begun = ()
        for at in range(len(spelling) if words.texts else 0):
            before, byte, after = spelling[max(0, at - 1) : at], spelling[at : at + 1], spelling[at + 1 : at + 2]
            earlier, fresh = (
                words.follow(earlier, byte),
                words.follow(fresh if _in_word(before) else (*fresh, b""), byte),
            )
            if not _in_word(after) and (phrase := words.completed(earlier)):
                return Hit(phrase)
        return earlier + fresh


def _in_word(byte: bytes) -> bool:
    return byte.isalnum() or not byte.isascii()
