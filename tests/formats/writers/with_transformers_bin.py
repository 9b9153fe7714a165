"""Pickled weights by transformers 4. The settings are those of `save_pretrained`."""

import torch
from jobs import serve
from transformers import AutoModelForCausalLM


def write(job):
    job.original().save_pretrained(job.target, safe_serialization=False, **job.settings)


def read(job):
    yield AutoModelForCausalLM.from_pretrained(job.target, torch_dtype=torch.float32)


serve(write, read)
