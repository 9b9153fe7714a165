"""Writes what a setup serves: `model`, `adapter`, `draft` and `head`. `plain` is the model, dequantized."""

import re
import shutil

import torch
import transformers
from safetensors.torch import load_file

from tests.pairs.table import FP8_CACHE, LORA, QUANTIZATION, SPECULATION, WINDOW
from tests.support.adapters import write_lora
from tests.support.eagle import write_head
from tests.support.models import edit_json, edit_tensors, write_tiny_model
from tests.support.vlms import write_tiny_vlm

LETTERS = "abcd"  # Replies keep to these few, and so do the random drafters. So some drafts are right.
CACHE_LIMIT = 0.75  # The scales make keys and values saturate here, which shows even through 16-bit noise.
OF_A_TOWER = re.compile("vision|visual|projector")
MATRIX = re.compile(r"(.*layers\.\d+\..*(?:_proj|\.w\d))\.weight")


def write_checkpoints(setup, folder):
    model, (model_type, settings) = folder / "model", setup.model.text
    settings = settings | (setup.model.window if setup[WINDOW] else {})
    if setup.model.tower:
        write_tiny_vlm(model, setup.model.tower, settings | ({"model_type": model_type} if model_type else {}))
    else:
        write_tiny_model(model, model_type, **settings)
    if setup.model.tower == "gemma3":
        _halve_gains(model)
    plain = shutil.copytree(model, folder / "plain")
    if variant := setup[QUANTIZATION]:
        _quantize(model, plain, *variant.detail[:2])
    if variant := setup[FP8_CACHE]:
        _add_cache_scales(model, variant.detail)
    if variant := setup[LORA]:
        write_lora(folder / "adapter", load_plain(setup, folder), **variant.detail)
    if setup[SPECULATION]:
        _write_drafters(folder)


def load_plain(setup, folder, **options):
    kind = transformers.AutoModelForImageTextToText if setup.model.tower else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder / "plain", dtype=torch.float32, **{"attn_implementation": "eager"} | options)


def load_tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder / "plain")


def ids_of(characters, folder):
    return load_tokenizer(folder).convert_tokens_to_ids(list(characters))


def cache_scale(dtype):
    return torch.tensor(CACHE_LIMIT / torch.finfo(dtype).max)


def _text_tensors(model):
    return sorted(name for name in load_file(model / "model.safetensors") if not OF_A_TOWER.search(name))


def _halve_gains(model):
    """Gemma adds 1 to its norms' weights. At a gain of 2, its noise in 16 bits would need a tolerance of its own."""
    tensors = load_file(model / "model.safetensors")
    edit_tensors(model, {name: tensors[name] - 1 for name in _text_tensors(model) if "norm" in name})


def _quantize(model, plain, packer, settings):
    tensors, packed, weights = load_file(model / "model.safetensors"), {}, {}
    for match in filter(None, map(MATRIX.fullmatch, _text_tensors(model))):
        parts, weights[match[0]] = packer(*tensors[match[0]].shape)
        packed |= {match[0]: None} | {f"{match[1]}.{suffix}": part.contiguous() for suffix, part in parts.items()}
    edit_tensors(model, packed)
    edit_tensors(plain, {name: weight.contiguous() for name, weight in weights.items()})
    edit_json(model / "config.json", quantization_config=settings)


def _add_cache_scales(model, dtype):
    blocks = {name.partition(".k_proj.")[0] for name in _text_tensors(model) if ".k_proj." in name}
    edit_tensors(model, {f"{block}.{kind}_scale": cache_scale(dtype) for block in blocks for kind in "kv"})


def _write_drafters(folder):
    letters = torch.tensor(ids_of(LETTERS, folder))
    text = transformers.AutoConfig.from_pretrained(folder / "plain").get_text_config()

    draft = write_tiny_model(folder / "draft", vocab_size=text.vocab_size, num_hidden_layers=1)
    is_letter = torch.isin(torch.arange(text.vocab_size), letters)
    # A token's embedding outweighs the layer, so the guess after a letter is that letter. Replies often repeat one.
    table = draft.get_input_embeddings().weight
    tables = {"model.embed_tokens.weight": 50 * table, "lm_head.weight": table * is_letter[:, None]}
    edit_tensors(folder / "draft", tables)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / "plain" / name, folder / "draft")

    text.save_pretrained(head := folder / "head")  # The head's own config replaces it.
    write_head(head, head, len(letters))
    edit_tensors(head, {"d2t": letters - torch.arange(len(letters)), "t2d": is_letter})
