"""bitsandbytes, through transformers. The settings are those of `BitsAndBytesConfig`."""

import torch
from bitsandbytes import functional, nn
from jobs import serve, with_weights
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def write(job):
    job.original(quantization_config=BitsAndBytesConfig(**job.settings), device_map="cpu").save_pretrained(job.target)


def weight(layer):
    if isinstance(layer, nn.Linear8bitLt):
        return functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    layer.weight.quant_state.dtype = torch.float32
    return functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def read(job):
    def load():
        return AutoModelForCausalLM.from_pretrained(job.target, device_map="cpu")

    yield with_weights(load(), nn.Linear4bit | nn.Linear8bitLt, weight)
    yield load()


serve(write, read)
