"""What transformers and peft make of a setup's request, in float32 on the CPU."""

import sys

import peft
import torch
import transformers
from transformers.masking_utils import eager_mask

from tests.pairs.checkpoints import cache_scale, load_plain, load_tokenizer
from tests.pairs.table import FP8_CACHE, IMAGES, LORA, MOE, WINDOW
from tests.support.families.vision import FAMILIES
from tests.support.models import reference_logprobs
from tests.support.vlms import TinyVlm, draw, user

IMAGE, OTHER_IMAGE = draw(seed=0), draw(seed=1)
# It is longer than a window and a step. The image follows it, so that the reply sees that through a window.
TEXT = "Spell what you see, and use only the first letters of the alphabet."


class Reference:
    """`without` takes one feature away, to show what a server that dropped it would give."""

    def __init__(self, setup, folder, without=None):
        config = transformers.AutoConfig.from_pretrained(folder / "plain")
        if without is WINDOW:
            config.get_text_config().sliding_window = 2**20
        if without is MOE:
            config.get_text_config().num_experts_per_tok = 1
        self._model = load_plain(setup, folder, config=config)
        if setup[FP8_CACHE] and without is not FP8_CACHE:
            _round_keys_and_values(self._model, setup[FP8_CACHE].detail)
        if setup[LORA] and without is not LORA:
            peft.PeftModel.from_pretrained(self._model, folder / "adapter", torch_device="cpu")  # In place.
        self._folder, self._tower = folder, setup.model.tower
        self._image = OTHER_IMAGE if without is IMAGES else IMAGE

    def logprobs(self, reply):
        """[the reply's tokens, vocabulary]"""
        if self._tower:
            vlm = TinyVlm(self._folder / "plain", FAMILIES[self._tower], self._model)
            inputs = vlm.chat_inputs([user(TEXT, self._image) if reply.has_image else user(TEXT)])
            prompt = inputs["input_ids"][0].tolist()
            lines = vlm.logprobs(inputs, prompt + reply.tokens)
        else:
            options = {"add_generation_prompt": True, "return_dict": False}
            prompt = load_tokenizer(self._folder).apply_chat_template([{"role": "user", "content": TEXT}], **options)
            lines = reference_logprobs(self._model, prompt + reply.tokens)
        assert len(prompt) == reply.prompt_tokens
        return lines[len(prompt) - 1 :]


def _round_keys_and_values(model, dtype):
    for layer in model.get_decoder().layers:
        layer.self_attn.cache_dtype = dtype
    model.get_decoder().set_attn_implementation("through_the_cache")


def _attend(layer, queries, keys, values, *rest, **options):
    scale, largest = cache_scale(layer.cache_dtype), torch.finfo(layer.cache_dtype).max
    rounded = [(part / scale).clamp(-largest, largest).to(layer.cache_dtype).float() * scale for part in (keys, values)]
    return sys.modules[type(layer).__module__].eager_attention_forward(layer, queries, *rounded, *rest, **options)


transformers.AttentionInterface.register("through_the_cache", _attend)
transformers.AttentionMaskInterface.register("through_the_cache", eager_mask)
