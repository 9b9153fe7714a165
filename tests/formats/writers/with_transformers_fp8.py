"""FP8 by transformers' own conversion, since its `from_pretrained` quantizes only on a GPU. It reads on a CPU too.

The settings are those of `FineGrainedFP8Config`.
"""

import torch
from jobs import serve
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer


def write(job):
    model, settings = job.original(), FineGrainedFP8Config(**job.settings)
    tensors = model.state_dict()
    matrices = {key: tensor for key, tensor in tensors.items() if key.endswith("_proj.weight")}
    tensors |= FineGrainedFP8HfQuantizer(settings).get_quantize_ops().convert(matrices)
    model.config.quantization_config = settings
    model.save_pretrained(job.target, state_dict=tensors)


def read(job):
    yield AutoModelForCausalLM.from_pretrained(job.target, dtype=torch.float32)


serve(write, read)
