"""What a loader leaves in the model."""

import torch

from cypris_kernels.packed.layout import Packed
from cypris_kernels.packed.reference import dequantize_reference
from cypris_proto.config import AdapterConfig, EngineConfig, ModelConfig, ParallelConfig, SpeculationConfig
from cypris_workers.device import choose_device, describe_device, describe_host
from cypris_workers.layers.parameters import PackedBank, checkpoint_tensors, matrix_layers
from cypris_workers.loading.rank import open_rank
from cypris_workers.parallel.peers import Peers


def open_loader(model, peers=None, **options):
    """`options` are those of the model and of the engine, with its groups."""

    def take(group):
        return {name: options.pop(name) for name in group.__struct_fields__ if name in options}

    engine = {
        "adapters": AdapterConfig(**take(AdapterConfig)),
        "speculation": SpeculationConfig(**take(SpeculationConfig)),
    }
    engine |= take(EngineConfig)
    config = ModelConfig(model=str(model), **options)
    peers = peers or Peers(ParallelConfig(), 0)
    return open_rank(config, EngineConfig(**engine), peers, choose_device(config))


def offload_on_a_cpu(monkeypatch, size=None):
    """So many bytes, or else what the options ask for."""
    monkeypatch.setattr(
        "cypris_workers.loading.shard.bytes_to_offload", lambda engine, _: size or engine.cpu_offload_gb * 2**30
    )


def describe(loader):
    return loader.describe(describe_device(loader.device), describe_host())


def load(model, **options):
    """The description, and the filled model."""
    loader = open_loader(model, **options)
    loader.text()
    description, filled = describe(loader), loader.allocate()
    loader.fill()
    loader.finish()
    return description, filled


def matrices(model):
    return [weight for layer in matrix_layers(model).values() for weight in layer.stack]


def weights_of(model):
    """By their checkpoint names, on the CPU. Packed ones are dequantized to float32."""

    def plain(weight):
        if isinstance(weight, PackedBank):
            return torch.stack([plain(weight[expert]) for expert in range(len(weight))])
        return (dequantize_reference(weight) if isinstance(weight, Packed) else weight).cpu()

    return {name: plain(weight) for name, weight in checkpoint_tensors(model)}


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
