"""Keeps control markers that a user merely quotes, such as <|im_end|>, from acting as control tokens.

Before a chat template runs, each quoted marker is swapped for an alias that nobody can guess. In the
rendered text the two then trade places, and a second tokenizer reads aliases as the control tokens
and markers as plain text. The text is still encoded in one piece, so spacing rules apply as usual.

Markers are the special tokens, and the tags: added tokens that the template writes, such as Qwen's <tool_call>.
A model that takes images has `controls` too: the tokens in and around their places.
"""

import functools
import re
import secrets
from collections.abc import Callable, Iterable

import tokenizers

from cypris.text.sharing import build_like

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
GAP = -1  # In encoded text, the place of a run of features.
_NO_TOKEN = 2**32


class Markers:
    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        definition: bytes,
        template: str,
        controls: Iterable[str] = (),
        words: Iterable[str] = (),
    ) -> None:
        """Beside a gap, `words` are read whole, if the vocabulary has them."""
        self._tokenizer, self._definition, self._words = tokenizer, definition, words
        self._nonce = secrets.token_hex(16)
        added, tags = tokenizer.get_added_tokens_decoder(), set(TAG.findall(template))
        self._entries = {token: entry for token, entry in added.items() if entry.special or entry.content in tags}
        known = {token: text for text in controls if (token := tokenizer.token_to_id(text)) is not None}
        for token, text in known.items():
            self._entries[token] = added.get(token) or tokenizers.AddedToken(text, normalized=False)
        self._swaps = {entry.content: self._alias(token) for token, entry in self._entries.items()}
        self._marker = _any_of(self._swaps)
        self._special = _any_of([*known.values(), *(entry.content for entry in added.values() if entry.special)])
        self._fence = self._alias(_NO_TOKEN)  # It stands for no text.
        self.gap = self._alias(_NO_TOKEN + 1)
        self._swaps |= {alias: marker for marker, alias in self._swaps.items()} | {self._fence: ""}

    def disguise(self, quoted: str) -> str:
        return self._swap(self._marker, quoted)

    def disguise_name(self, quoted: str) -> str:
        """Templates put names in angle brackets, as in <parameter=NAME>, which would make a marker of most of one."""
        name = self.disguise(quoted)
        if name.isidentifier() or not re.search(self._marker, f"<{name}></{name}>"):
            return name
        return self._fence + name + self._fence

    def disguise_special(self, quoted: str) -> str:
        """Leaves the tags, for text that may hold them on purpose."""
        return self._swap(self._special, quoted)

    def encoder_for(self, rendered: str) -> Callable[[str], list[int]]:
        """For that text, or for stretches of it."""
        return self._encode_disguised if self._nonce in rendered else self.encode_plain

    def encode_plain(self, text: str) -> list[int]:
        # Of the library's encoders, the batched ones release the GIL.
        tokens: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return tokens

    def _encode_disguised(self, rendered: str) -> list[int]:
        reader, real_ids = self._alias_reader
        swapped = self._swap(rf"{self._nonce}x\d+x|{self._marker}", rendered)
        return [real_ids.get(token, token) for token in reader.encode_batch_fast([swapped], False, False)[0].ids]

    def _swap(self, pattern: str, text: str) -> str:
        return re.sub(pattern, lambda match: self._swaps.get(match[0], match[0]), text)

    def _alias(self, token: int) -> str:
        return f"{self._nonce}x{token}x"

    @functools.cached_property
    def _alias_reader(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        reader = build_like(self._definition, self._tokenizer, self._definition)
        reader.add_special_tokens([entry.content for entry in self._entries.values() if not entry.special])
        reader.encode_special_tokens = True
        reader.add_tokens(
            [
                tokenizers.AddedToken(self._alias(token), lstrip=e.lstrip, rstrip=e.rstrip, normalized=e.normalized)
                for token, e in self._entries.items()
            ]
        )
        whole = [word for word in self._words if self._tokenizer.token_to_id(word) is not None]
        reader.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in (self.gap, *whole)])
        ids = {entry.content: token for token, entry in reader.get_added_tokens_decoder().items()}
        return reader, {ids[self._alias(token)]: token for token in self._entries} | {ids[self.gap]: GAP}


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
