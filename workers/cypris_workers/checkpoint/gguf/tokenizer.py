"""Builds the tokenizer that a GGUF file's metadata describes: byte-level BPE, or SentencePiece."""

import logging
import re
from enum import IntEnum

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.gguf.header import Metadata
from cypris_workers.checkpoint.gguf.pre_tokenizers import SPLITTINGS, UNNAMED
from cypris_workers.checkpoint.tokenizer import Settings

PREFIX = "tokenizer.ggml"
ADVICE = "name the original model with --tokenizer"
SPACE = "▁"
NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# Files name only one end token as a rule, so llama.cpp also knows the others by their text.
END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
END_TEXTS = {
    *(f"<|{word}|>" for word in ("eot_id", "eom_id", "im_end", "end", "endoftext", "end_of_text")),
    *(f"<|{word}|>" for word in ("return", "call", "eom", "END_OF_TURN_TOKEN")),
    *(f"<|{word}|>" for word in ("fim_pad", "fim_repo", "repo_name", "file_sep")),
    *(f"<{word}>" for word in ("/s", "eos", "EOT", "end_of_turn", "end_of_utterance", "fim_pad", "reponame")),
    "<\uff5cend▁of▁sentence\uff5c>",
}
# Beside the first, the second ends nothing: harmony has it between a reply's parts, and to Gemma it is HTML.
NOT_END_TEXTS = {"<|return|>": "<|end|>", "<end_of_turn>": "</s>"}
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # Its other markers swallow the blanks after them.
MARKER = re.compile(r"<\|\w+\|>")

log = logging.getLogger(__name__)


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER = 4
    UNUSED = 5


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._model = metadata.get(f"{PREFIX}.model", str, "none")
        self._tokens: list[str] = metadata.get(f"{PREFIX}.tokens", list[str], [])
        kinds = self._per_token("token_type", int, Kind.NORMAL)
        # Older converters left chat markers as ordinary tokens, which then are never produced from text.
        self._kinds = [Kind.CONTROL if MARKER.fullmatch(t) else k for t, k in zip(self._tokens, kinds, strict=True)]
        while self._kinds and self._kinds[-1] == Kind.UNUSED:  # Padding, which spells nothing.
            del self._kinds[-1], self._tokens[-1]

    def end_tokens(self) -> set[int]:
        named = {token for role in END_ROLES if (token := self._id_of(role)) is not None}
        ends = {text: i for i, text in enumerate(self._tokens) if text in END_TEXTS and self._kinds[i] != Kind.NORMAL}
        others = {other for text, other in NOT_END_TEXTS.items() if text in ends}
        return named | {token for text, token in ends.items() if text not in others}

    def build(self) -> tuple[Tokenizer, Settings]:
        if self._model not in ("gpt2", "llama") or not self._tokens:
            raise self._refusal(f"has no byte-level or SentencePiece tokenizer (its kind is {self._model!r})")
        ids = {text or f"[EMPTY_{token}]": token for token, text in enumerate(self._tokens)}
        if len(ids) < len(self._tokens):
            raise self._refusal("has a token twice in its vocabulary")
        tokenizer, adds_bos = self._byte_level(ids) if self._model == "gpt2" else (self._sentencepiece(ids), True)
        self._add_tokens(tokenizer)
        named = {name: self._id_of(role) for name, role in NAMED_TOKENS.items()}
        return tokenizer, {
            **{name: tokenizer.id_to_token(token) for name, token in named.items() if token is not None},
            "add_bos_token": self._metadata.get(f"{PREFIX}.add_bos_token", bool, adds_bos),
            "chat_template": self._metadata.get("tokenizer.chat_template", str, None),
            "tool_template": self._metadata.get("tokenizer.chat_template.tool_use", str, None),
        }

    def _byte_level(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        """Also says whether prompts open with BOS by default."""
        name = self._metadata.get(f"{PREFIX}.pre", str, "") or "default"
        if name == "default":
            log.warning(
                "%s does not say how its text is split, so answers may suffer: %s.", self._metadata.path, ADVICE
            )
        elif name not in SPLITTINGS:
            raise self._refusal(f"has the pre-tokenizer {name!r}, which is not supported")
        splitting = SPLITTINGS.get(name, UNNAMED)
        merges = [merge.partition(" ")[::2] for merge in self._metadata.get(f"{PREFIX}.merges", list[str], [])]
        try:
            tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
        except Exception as error:  # The library raises nothing more specific.
            raise self._refusal(f"has merges that do not fit its vocabulary ({error})") from None
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, splitting.adds_bos

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        """As in llama.cpp, the text after each control token gets a leading space too."""
        unknown = next((text for text, token in ids.items() if self._kinds[token] == Kind.UNKNOWN), None)
        tokenizer = Tokenizer(models.BPE(ids, self._merges(ids), unk_token=unknown, fuse_unk=True, byte_fallback=True))
        prefixed = self._metadata.get(f"{PREFIX}.add_space_prefix", bool, True)
        tokenizer.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend(SPACE)] * prefixed, normalizers.Replace(" ", SPACE)]
        )
        spell = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*spell, *[decoders.Strip(" ", left=1)] * prefixed])
        return tokenizer

    def _merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the pair that makes the token with the best score, and the leftmost among equals."""
        scores = self._per_token("scores", float, 0.0)
        if len(set(scores)) == 1:  # Converted from a tokenizer.json, whose tokens are in the order of their merges.
            scores = [-token for token in range(len(scores))]
        pairs = [
            (-scores[token], -cut, text[:cut], text[cut:])
            for text, token in ids.items()
            if self._kinds[token] == Kind.NORMAL
            for cut in range(1, len(text))
            if text[:cut] in ids and text[cut:] in ids
        ]
        return [(left, right) for _, _, left, right in sorted(pairs)]

    def _add_tokens(self, tokenizer: Tokenizer) -> None:
        control = self.end_tokens() | {self._id_of("bos")}
        strips = self._model == "llama" and self._metadata.get("general.architecture", str, "") == "phi3"
        for_text = []
        for token, (text, kind) in enumerate(zip(self._tokens, self._kinds, strict=True)):
            special = kind in (Kind.UNKNOWN, Kind.CONTROL) or token in control
            if special or kind == Kind.USER:
                rstrip = strips and text not in PHI3_UNSTRIPPED
                for_text.append(AddedToken(text, special=special, normalized=False, rstrip=rstrip))
        tokenizer.add_tokens(for_text)

    def _id_of(self, role: str) -> int | None:
        default = SENTENCEPIECE_IDS.get(role) if self._model == "llama" else None
        token: int | None = self._metadata.get(f"{PREFIX}.{role}_token_id", int, default)
        return token if token is not None and 0 <= token < len(self._tokens) else None

    def _per_token(self, name: str, kind: type, default: float) -> list[float]:
        values: list[float] = self._metadata.get(f"{PREFIX}.{name}", list[kind], [default] * len(self._tokens))  # type: ignore[valid-type]
        if len(values) != len(self._tokens):
            path = self._metadata.path
            raise StartupError(f"{PREFIX}.{name} in {path} has {len(values)} entries for {len(self._tokens)} tokens")
        return values

    def _refusal(self, cause: str) -> StartupError:
        return StartupError(f"{self._metadata.path} {cause}: {ADVICE}")
