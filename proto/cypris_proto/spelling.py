"""What tokens stand for. A worker's grammars and a frontend's text must agree on it."""

import re

import msgspec
import tokenizers

from cypris_proto.description import TextInterface

ANCHOR = "a"  # A piece is decoded after it, as in the middle of a text.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Definition(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves, and the others as U+0100 and up, in order."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 0x20]
    return {chr(0x100 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}


_BYTE_OF = _byte_level_alphabet()


def spell(tokenizer: tokenizers.Tokenizer, token: int) -> bytes:
    """The bytes that it adds in the middle of a text, unless it is an added token."""
    if (piece := tokenizer.id_to_token(token)) is None:  # Models pad their vocabulary.
        return b""
    text = decode_pieces(tokenizer, [ANCHOR, piece]).removeprefix(ANCHOR)
    if "\ufffd" in text and "\ufffd" not in piece:  # The token is part of a character.
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        if all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
    return text.encode()


def decode_pieces(tokenizer: tokenizers.Tokenizer, pieces: list[str]) -> str:
    decoder = tokenizer.decoder
    return str(decoder.decode(pieces)) if decoder else " ".join(pieces)


def control_tokens(text: TextInterface) -> list[tuple[int, str]]:
    """Those that no text in a grammar matches, with their names."""
    names = {token: f"<[{token}]>" for token in text.end_tokens}
    for added in msgspec.json.decode(text.tokenizer.definition, type=_Definition).added_tokens:
        if added.special or added.id in names or re.fullmatch("<.+>", added.content):
            names[added.id] = added.content
    return [(token, name) for token, name in names.items() if token < text.vocab_size]
