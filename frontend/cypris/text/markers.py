"""Keeps control markers that a user merely quotes, such as <|im_end|>, from acting as control tokens.

Before a chat template runs, each quoted marker is swapped for an alias that nobody can guess. In the
rendered text the two then trade places, and a second tokenizer reads aliases as the control tokens
and markers as plain text. The text is still encoded in one piece, so spacing rules apply as usual.
"""

import functools
import re
import secrets

import tokenizers


class Markers:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._nonce = secrets.token_hex(16)
        self._special = {token: entry for token, entry in tokenizer.get_added_tokens_decoder().items() if entry.special}
        self._swaps = {entry.content: self._alias(token) for token, entry in self._special.items()}
        self._marker = "|".join(map(re.escape, sorted(self._swaps, key=len, reverse=True))) or "(?!)"
        self._swaps |= {alias: marker for marker, alias in self._swaps.items()}

    def disguise(self, quoted: str) -> str:
        return self._swap(self._marker, quoted)

    def has_disguises(self, rendered: str) -> bool:
        return self._nonce in rendered

    def encode(self, rendered: str) -> list[int]:
        reader, real_ids = self._alias_reader
        swapped = self._swap(rf"{self._nonce}x\d+x|{self._marker}", rendered)
        return [real_ids.get(token, token) for token in reader.encode_batch_fast([swapped], False, False)[0].ids]

    def _swap(self, pattern: str, text: str) -> str:
        return re.sub(pattern, lambda match: self._swaps.get(match[0], match[0]), text)

    def _alias(self, token: int) -> str:
        return f"{self._nonce}x{token}x"

    @functools.cached_property
    def _alias_reader(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        reader = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        reader.encode_special_tokens = True
        reader.add_tokens(
            [
                tokenizers.AddedToken(self._alias(token), lstrip=e.lstrip, rstrip=e.rstrip, normalized=e.normalized)
                for token, e in self._special.items()
            ]
        )
        ids = {entry.content: token for token, entry in reader.get_added_tokens_decoder().items()}
        return reader, {ids[self._alias(token)]: token for token in self._special}
