"""compressed-tensors by LLM Compressor, old or new. The settings are a modifier's; `gptq` chooses that one."""

import shutil

import torch
from compressed_tensors.quantization import disable_quantization, enable_quantization
from datasets import Dataset
from jobs import serve
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def write(job):
    settings = {"ignore": ["lm_head"]} | job.settings
    modifier = GPTQModifier if settings.pop("gptq", False) else QuantizationModifier
    samples = {"dataset": Dataset.from_list(job.samples()), "num_calibration_samples": len(job.calibration)}
    model = job.original()
    oneshot(model=model, recipe=modifier(**settings), **samples)
    model.save_pretrained(job.target, save_compressed=True)


def widen(folder):
    """A copy with its 16-bit floats as float32, since the library rounds weights to the type of their scales."""
    copy = shutil.copytree(folder, f"{folder}.wide", dirs_exist_ok=True)
    tensors = load_file(f"{folder}/model.safetensors")
    wide = {key: part.float() for key, part in tensors.items() if part.dtype in (torch.float16, torch.bfloat16)}
    save_file(tensors | wide, f"{copy}/model.safetensors", {"format": "pt"})
    return copy


def read(job):
    model = AutoModelForCausalLM.from_pretrained(widen(job.target), torch_dtype=torch.float32)
    job.logprobs(model, job.prompt[:1])  # The first pass unpacks the weights.
    yield model.apply(disable_quantization)
    yield model.apply(enable_quantization)


serve(write, read)
