"""The models that the tools quantize, and the tokens that they are calibrated and compared on."""

import functools
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from tests.support.models import SMOL, write_tiny_model

VOCAB = 512
# Every matrix is whole groups of 128 and whole Marlin tiles, and k and v have fewer rows than q.
SHAPE = {"hidden_size": 512, "intermediate_size": 768, "num_attention_heads": 8, "num_key_value_heads": 4}
# Every token takes every expert, so that all are calibrated and rounding cannot change a route.
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3, "num_hidden_layers": 1}
RANDOM = {
    "llama": ("llama", torch.float16),
    "qwen2": ("qwen2", torch.bfloat16),  # It has biases.
    "mixtral": ("mixtral", torch.float16, EXPERTS),
}
TEXT = (
    "The ferry left the harbour at six, when the fog still lay on the water and the gulls slept on the pier. By noon "
    "the passengers could see the island, its white church, and the road that climbs from the beach to the top of the"
)


@dataclass(frozen=True)
class Source:
    folder: Path
    prompt: list
    calibration: list

    def job(self, target, settings):
        """The fields of `Job` in writers/jobs.py."""
        tokens = {"prompt": self.prompt, "calibration": self.calibration}
        return {"source": str(self.folder), "target": str(target), "settings": settings, **tokens}


@functools.cache
def source(name, scratch):
    if name == "smol":
        folder = Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))
        prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
        return Source(folder, prompt, [prompt])
    write_random(folder := scratch / name, *RANDOM[name])
    rng = random.Random(0)
    prompt, *calibration = (rng.choices(range(2, VOCAB), k=length) for length in (60, 256, 256, 256, 256))
    return Source(folder, prompt, calibration)


def write_random(folder, model_type, dtype, settings=None):
    """Rows and columns differ in size, so that a scale or a zero that is taken from the wrong place shows."""
    model = write_tiny_model(folder, model_type, vocab_size=VOCAB, **SHAPE | (settings or {}))
    for matrix in (parameter.flatten(0, -2) for parameter in model.parameters() if parameter.ndim > 1):
        rows, columns = matrix.shape
        matrix *= 0.25 * torch.empty(rows, 1).uniform_(0.5, 1.5) * torch.empty(columns).uniform_(0.5, 1.5)
        matrix[5:6].abs_()  # Its zero point is 0, from which GPTQ's first version subtracts one.
    model.to(dtype).save_pretrained(folder)
