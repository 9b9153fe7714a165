"""How byte-level tokenizers cut text before merging. A GGUF file has only a name for it, in tokenizer.ggml.pre."""

from dataclasses import dataclass

_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"

_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|{_BLANKS}"
_LLAMA3 = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|\s*[\r\n]+|{_BLANKS}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_WORDS = (rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*")
_AFTER_NUMBERS = rf"{_MARKS}[\r\n/]*|\s*[\r\n]+|{_BLANKS}"
_TEKKEN = "|".join([*_WORDS, r"\p{N}", _AFTER_NUMBERS])
_GPT4O = "|".join([*(f"{word}(?i:{_CONTRACTION})?" for word in _WORDS), r"\p{N}{1,3}", _AFTER_NUMBERS])
_IDEOGRAPHS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_CASED = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{1d400}-\x{1d7ff}]]+"  # Not Georgian, nor mathematics.
_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|" + _BLANKS
)


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    whole_words: bool = False  # A piece that is a token is taken as it is, whatever the merges would make of it.
    adds_bos: bool = False  # Unless the file says otherwise.
    composes: bool = False  # Text is brought to Unicode's NFC.


# What llama.cpp does with a file from before the name was recorded.
UNNAMED = Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"))

SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": Splitting((_LLAMA3,)),
        "tekken": Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
        "qwen2 deepseek-r1-qwen": Splitting((_QWEN2,), composes=True),
        "megrez stablelm2": Splitting((_QWEN2,)),
        "gpt-2 a.x-4.0 gigachat mellum mpt olmo phi-2 trillion": Splitting((_GPT2,)),
        "smollm codeshell command-r exaone minerva-7b refact starcoder": Splitting((r"\p{N}", _GPT2)),
        "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, r"\p{N}")),
        "deepseek-llm": Splitting((r"[\r\n]", _CASED, _SIGNS, r"\s+$", _IDEOGRAPHS, r"\p{N}+")),
        "deepseek-v3": Splitting((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3)),
        "gpt-4o kanana2": Splitting((_GPT4O,)),
    }.items()
    for name in names.split()
}
