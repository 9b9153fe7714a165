"""Tiny random vision-language models, written by transformers, and what transformers makes of prompts for them."""

import copy
import importlib
import json
import random
import re
import string
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.families.vision import FAMILIES, TEXT, Vlm

VOCAB = 384
PIL_FOLDERS = {"LlavaNext": "llava_next", "Qwen2VL": "qwen2_vl", "GotOcr2": "got_ocr2"}


def draw(width=60, height=40, seed=0):
    """Overlapping shapes, so that no two parts are alike."""
    rng = random.Random(seed)
    image = Image.frombytes("RGB", (4, 4), rng.randbytes(48)).resize((width, height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(image)
    for shape in [pen.ellipse, pen.rectangle] * 6:
        left, top = rng.randrange(width), rng.randrange(height)
        shape((left, top, left + width // 4, top + height // 4), fill=tuple(rng.randbytes(3)))
    return image


def user(*parts):
    """A message of strings and images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": "user", "content": content}


def write_tiny_vlm(folder, name, text=None, **config):
    """Weights are large enough that a wrong mask, axis or order of features changes the logits plainly.

    `text` and `config` change the settings of the language model and of the whole.
    """
    family, folder = FAMILIES[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = _write_tokenizer(folder, family)
    _write_processor(folder, family)
    torch.manual_seed(0)
    made = transformers.AutoConfig.for_model(family.model_type, **_settings(family, vocabulary, text or {}, config))
    model = transformers.AutoModelForImageTextToText.from_config(made, attn_implementation="eager")
    model.eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        is_scale = re.search(r"(norm|\.ln_)[^.]*\.weight", key.lower())
        parameter.normal_(1.0 if is_scale else 0.0, 0.2)
    model.save_pretrained(folder)
    return TinyVlm(folder, family, model)


@dataclass
class TinyVlm:
    folder: Path
    family: Vlm
    model: torch.nn.Module

    @cached_property
    def processor(self):
        """transformers' own, around its PIL image processor. Those for videos need torchvision, and are left out."""
        (kind, settings), (whole_kind, whole_settings) = self.family.image_processor, self.family.processor
        place = PIL_FOLDERS.get(kind, kind.lower())
        module = importlib.import_module(f"transformers.models.{place}.image_processing_pil_{place}")
        parts = {
            "image_processor": getattr(module, f"{kind}ImageProcessorPil")(**copy.deepcopy(settings)),
            "tokenizer": transformers.PreTrainedTokenizerFast.from_pretrained(self.folder),
        }
        whole = getattr(transformers, f"{whole_kind}Processor")
        if "video_processor" in whole.get_attributes():
            parts["video_processor"] = None
        if kind == "Fuyu":  # Its processor hands tensors to a method that takes arrays.
            patchify = parts["image_processor"].patchify_image
            parts["image_processor"].patchify_image = lambda image, **size: torch.tensor(
                patchify(image.numpy(), **size)
            )
        # SmolVLM's wants num2words, for the captions of videos.
        with (
            patch.object(whole, "check_argument_for_proper_class"),
            patch.dict(whole.__init__.__globals__, num2words=str),
        ):
            return whole(**parts, **whole_settings)

    def inputs(self, text, images=(), **options):
        """The model's, for a text with a `family.placeholder` for each image: input_ids [1, tokens], and arrays."""
        pictures = (list(images) if not self.family.takes_several else [list(images)]) if images else None
        return dict(self.processor(text=[text], images=pictures, return_tensors="pt", **options))

    def chat_inputs(self, messages):
        """Without a template, a prompt is its images and then its text."""
        parts = [part for message in messages for part in message["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        if not self.family.template:
            text = "".join(part["text"] for part in parts if part["type"] == "text")
            return self.inputs(self.family.placeholder * len(images) + text, images)
        tokenizer = self.processor.tokenizer
        options = {"chat_template": self.family.template, "add_generation_prompt": True, "tokenize": False}
        text = tokenizer.apply_chat_template(messages, **options)
        return self.inputs(text, images, add_special_tokens=not text.startswith(tokenizer.bos_token or "\0"))

    @torch.inference_mode()
    def logprobs(self, inputs, tokens):
        """[tokens - 1, vocabulary]: line i scores token i + 1. `tokens` are those of `inputs`, and an output."""
        ids, prompt = torch.tensor([tokens[:-1]]), inputs["input_ids"]
        assert tokens[: prompt.shape[1]] == prompt[0].tolist()
        given = {name: value for name, value in inputs.items() if name not in ("attention_mask", "labels")}
        output_type = int(self.family.model_type == "paligemma")  # It is the prompt that has type 0 there.
        for name in given.keys() & {"token_type_ids", "mm_token_type_ids"}:
            given[name] = torch.nn.functional.pad(given[name], (0, ids.shape[1] - prompt.shape[1]), value=output_type)
        model = self.model
        if self.family.model_type == "blip-2" and "pixel_values" not in given:
            model = model.language_model
        if hasattr(model.base_model, "rope_deltas"):  # Qwen keeps the last prompt's.
            model.base_model.rope_deltas = None
        return model(**given | {"input_ids": ids}, use_cache=False).logits[0].float().log_softmax(-1)


def _settings(family, vocabulary, text, changes):
    ids = {f"{name}_id": vocabulary.get(family.tokens.get(name)) for name in ("bos_token", "eos_token")}
    language = TEXT | ids | {"vocab_size": VOCAB, "pad_token_id": vocabulary["<pad>"]} | (family.text or {}) | text
    settings = {
        key: vocabulary[value] if key.endswith(("_token_id", "_token_index")) and isinstance(value, str) else value
        for key, value in (family.config | changes).items()
    }
    if family.model_type == "chameleon":
        settings["vocabulary_map"] = vocabulary
    return copy.deepcopy(language | settings if family.text is None else {"text_config": language} | settings)


def _write_tokenizer(folder, family):
    """Returns the vocabulary."""
    tokenizer = _pieces() if family.model_type == "fuyu" else _bytes()
    tokenizer.add_special_tokens(list(dict.fromkeys(["<pad>", *family.tokens.values(), *family.other_tokens])))
    tokenizer.add_tokens([f"<unused{index}>" for index in range(VOCAB - tokenizer.get_vocab_size())])
    if family.adds_bos:
        bos = family.tokens["bos_token"]
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {name: token for name, token in family.tokens.items() if name[:3] in ("bos", "eos", "sep")}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", **family.tokens}
    if extra := {name: token for name, token in family.tokens.items() if name not in usual}:
        settings["extra_special_tokens"] = extra
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer.get_vocab()


def _bytes():
    """Newlines merge, so that it matters whether those around an image are tokenized with the text beside them."""
    merges = [("Ċ", "Ċ"), ("ĊĊ", "ĊĊ"), ("ĊĊ", "Ċ")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _pieces():
    """Fuyu's markers are ordinary pieces, and each text begins with a space."""
    pieces = ["<unk>", "<s>", "|SPEAKER|", "|NEWLINE|", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += string.ascii_letters
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _write_processor(folder, family):
    (kind, settings), (whole_kind, whole_settings) = family.image_processor, family.processor
    whole = {"processor_class": f"{whole_kind}Processor"}
    files = {
        "preprocessor_config.json": {"image_processor_type": f"{kind}ImageProcessor"} | whole | settings,
        "processor_config.json": whole_settings and whole | whole_settings,
        "chat_template.json": family.template and {"chat_template": family.template},
    }
    for name, contents in files.items():
        if contents:
            (folder / name).write_text(json.dumps(contents))
