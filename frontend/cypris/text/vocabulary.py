"""What each token spells, in bytes."""

import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ANCHOR = "a"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves, and the others as U+0100 and up, in order."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 0x20]
    return {chr(0x100 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}


_BYTE_OF = _byte_level_alphabet()


class Vocabulary(dict[int, bytes]):
    """Maps a token to the bytes that it adds in the middle of a text. Entries are made on first use."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        super().__init__({token: entry.content.encode() for token, entry in added.items()})
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        # SentencePiece puts a space before the first word, and takes it off again when decoding.
        self.strips_first_space = self._decode(["▁" + _ANCHOR]) == _ANCHOR

    def __missing__(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token)
        self[token] = spelling = b"" if piece is None else self._spell(piece)  # Models pad their vocabulary.
        return spelling

    def _spell(self, piece: str) -> bytes:
        text = self._decode([_ANCHOR, piece]).removeprefix(_ANCHOR)
        if "\ufffd" in text and "\ufffd" not in piece:  # The token is part of a character.
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    def _decode(self, pieces: list[str]) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(pieces)) if decoder else " ".join(pieces)
