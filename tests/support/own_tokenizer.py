"""A tokenizer that exists only as code in a model's repository, over a vocabulary in a format of its own."""

import json

LETTERS = "<s> </s> ? a b c"
CODE = """\
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast


class LetterTokenizer(PreTrainedTokenizerFast):
    vocab_files_names = {"letters_file": "letters.vocab"}

    def __init__(self, letters_file, **settings):
        with open(letters_file) as file:
            letters = file.read().split()
        backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, [], unk_token="?"))
        backend.normalizer, backend.decoder = normalizers.Lowercase(), decoders.Fuse()
        super().__init__(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
"""
PYTHON_ONLY = """\
from transformers import PreTrainedTokenizer


class LetterTokenizer(PreTrainedTokenizer):
    vocab_size = 1

    def get_vocab(self):
        return {"a": 0}
"""


def write_own_tokenizer(folder, code=CODE):
    """It encodes "Cab" as 5, 3, 4."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"tokenizer_class": "LetterTokenizer", "auto_map": {"AutoTokenizer": [None, "letters.LetterTokenizer"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "letters.vocab").write_text(LETTERS)
    (folder / "letters.py").write_text(code)
    (folder / "modeling_letters.py").write_text("raise SystemExit('not part of the tokenizer')")
