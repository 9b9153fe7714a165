"""What the writers share. They run in their tools' environments, where Cypris cannot be imported."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

NEW_TOKENS = 4


@dataclass
class Job:
    source: str
    target: str
    prompt: list
    calibration: list
    settings: dict

    def original(self, dtype="auto", **options):
        return AutoModelForCausalLM.from_pretrained(self.source, torch_dtype=dtype, **options)

    def samples(self):
        return [{"input_ids": tokens, "attention_mask": [1] * len(tokens)} for tokens in self.calibration]

    @torch.no_grad()
    def logprobs(self, model, tokens):
        """[tokens, vocabulary]: line i scores the token after token i."""
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)

    def continue_prompt(self, model):
        tokens = list(self.prompt)
        for _ in range(NEW_TOKENS):
            tokens.append(self.logprobs(model, tokens)[-1].argmax().item())
        return tokens


def serve(write, read):
    """`write(job)` saves a checkpoint, and `read(job)` yields the library's models of the saved files.

    The first computes in float32 with whole activations. A second, if any, rounds as the library usually does.
    """
    for fields in json.loads(Path(sys.argv[1]).read_text()):
        job = Job(**fields)
        torch.manual_seed(0)
        write(job)
        for path in Path(job.source).glob("tokenizer*"):
            if not Path(job.target, path.name).exists():
                shutil.copyfile(path, Path(job.target, path.name))
        models = read(job)
        tokens = job.continue_prompt(exact := next(models))
        reference = {"tokens": tokens, "exact": job.logprobs(exact, tokens[:-1])}
        if (rounded := next(models, None)) is not None:
            reference["rounded"] = job.logprobs(rounded, tokens[:-1])
        torch.save(reference, f"{job.target}.reference")


def projections(model):
    return {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}


def with_weights(model, kind, dequantize):
    """The model in float32, with a plain layer in the place of each of the given kind."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, kind):
            weight = dequantize(layer)
            plain = torch.nn.Linear(*reversed(weight.shape), device="meta")
            plain.weight = torch.nn.Parameter(weight)
            plain.bias = None if layer.bias is None else torch.nn.Parameter(layer.bias)
            model.set_submodule(name, plain)
    return torch.nn.Module.float(model)  # A quantized model's own `float` refuses, even with no such layer left.
