"""Token ids for the words in a request's settings. Clients send the same ones each time, so the last are kept."""

import functools

from cypris.text.phrases import BannedPhrases
from cypris.text.prompt_builder import PromptBuilder

KEPT_LISTS = 16
_ANCHOR = "a"  # A breaker is encoded after it, as in the middle of a text.


class Lexicon:
    """The caches do not refer to it: a cycle would keep a replaced model's tokenizer alive after `gc.freeze`."""

    def __init__(self, prompts: PromptBuilder) -> None:
        self.breakers = functools.lru_cache(KEPT_LISTS)(functools.partial(_breakers, prompts))
        self.phrases = functools.lru_cache(KEPT_LISTS)(functools.partial(_phrases, prompts))


def _breakers(prompts: PromptBuilder, texts: tuple[str, ...]) -> list[int]:
    return sorted({token for text in texts if text for token in prompts.from_text(_ANCHOR + text, add_bos=False)[-1:]})


def _phrases(prompts: PromptBuilder, strings: tuple[str, ...], words: tuple[str, ...]) -> BannedPhrases:
    phrases = BannedPhrases(prompts.vocabulary, strings, words)
    spellings = (prompts.from_text(space + phrase, add_bos=False) for phrase in strings + words for space in ("", " "))
    for tokens in dict.fromkeys(map(tuple, spellings)):
        phrases.add_spelling(tokens)
    phrases.tokens = {token for token in phrases.tokens if token < prompts.vocab_size}
    return phrases
