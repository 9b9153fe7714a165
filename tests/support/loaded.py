"""What a loader leaves in the model."""

import torch

from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.reference import dequantize_reference
from cypris_proto.config import ModelConfig
from cypris_workers.layers.parameters import checkpoint_tensors
from cypris_workers.loader import Loader


def load(model, **options):
    """The description, and the filled model."""
    loader = Loader(ModelConfig(model=str(model), **options))
    description, filled = loader.describe(), loader.allocate()
    loader.fill()
    return description, filled


def weights_of(model):
    """By their checkpoint names, on the CPU. Packed ones are dequantized to float32."""
    return {
        name: (dequantize_reference(weight) if isinstance(weight, Packed) else weight).cpu()
        for name, weight in checkpoint_tensors(model)
    }


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
