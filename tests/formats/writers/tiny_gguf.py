"""Runs llama.cpp's converter on many folders, with one import. Usage: tiny_gguf.py SOURCE FOLDER..."""

import json
import sys
from pathlib import Path

source, *folders = sys.argv[1:]
sys.path.insert(0, source)

import convert_hf_to_gguf as converter  # noqa: E402


def set_vocab(model):
    """The converter knows tokenizers by their checksums. In llama.cpp, replies must be whole characters."""
    writer, size = model.gguf_writer, model.hparams["vocab_size"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["<s>", "</s>", *(f"w{token}" for token in range(2, size - 3)), "a", "b", "ab"])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def read_config(folder, *_, **__):
    """Through transformers 5, the converter would not see rope_scaling."""
    return json.loads((folder / "config.json").read_text())


converter.ModelBase.load_hparams = staticmethod(read_config)
for folder in map(Path, folders):
    (architecture,) = read_config(folder)["architectures"]
    converter.ModelBase.from_model_architecture(architecture).set_vocab = set_vocab
    sys.argv[1:] = [str(folder), "--outtype", "f32", "--outfile", str(folder / "model.gguf")]
    converter.main()
