"""GPTQ and Marlin by AutoGPTQ's packers. The settings are those of `BaseQuantizeConfig`.

Its `quantize` and its loader need a GPU, so the weights are rounded to the nearest code and the parts called directly.
"""

from pathlib import Path

import torch
from auto_gptq import BaseQuantizeConfig
from auto_gptq.modeling import LlamaGPTQForCausalLM
from auto_gptq.modeling._utils import make_quant, pack_model
from auto_gptq.nn_modules.qlinear import qlinear_marlin
from auto_gptq.quantization import Quantizer
from jobs import projections, serve
from safetensors.torch import load_file


def round_in_place(layer, settings):
    """Returns what `pack_model` wants: the quantizer, scales and zeros as [rows, groups], and each input's group."""
    rows, inputs = layer.weight.shape
    group = inputs if settings.group_size == -1 else settings.group_size
    groups, quantizer = layer.weight.data.view(-1, group), Quantizer()
    quantizer.configure(settings.bits, perchannel=True, sym=settings.sym)
    quantizer.find_params(groups, weight=True)
    quantizer.scale = quantizer.scale.half().float()
    layer.weight.data = quantizer.quantize(groups).view(rows, inputs)
    scales, zeros = quantizer.scale.view(rows, -1), quantizer.zero.view(rows, -1)
    return quantizer, scales, zeros, torch.arange(inputs, dtype=torch.int32) // group


def marlin_layer(layer, scales):
    """Marlin's layer exists only on a GPU, but its `pack` is plain torch and fills any module with these fields."""
    rows, inputs = layer.weight.shape
    packed = torch.nn.Module()
    packed.infeatures, packed.outfeatures, packed.group_size = inputs, rows, inputs // scales.shape[1]
    packed.register_buffer("B", torch.empty(inputs // 16, 2 * rows, dtype=torch.int32))
    packed.register_buffer("s", torch.empty(scales.T.shape, dtype=torch.float16))
    packed.bias = None
    qlinear_marlin.QuantLinear.pack(packed, layer, scales.half())
    return packed


def rounded(job, settings):
    model = job.original(torch.float32)
    return model, {name: round_in_place(layer, settings) for name, layer in projections(model).items()}


def write(job):
    settings = BaseQuantizeConfig(**job.settings)
    model, quantizers = rounded(job, settings)
    model.half().config.torch_dtype = torch.float16
    if settings.is_marlin_format:
        for name, (_, scales, _, _) in quantizers.items():
            model.set_submodule(name, marlin_layer(model.get_submodule(name), scales))
    else:
        pack_model(model, quantizers, settings.bits, settings.group_size)
    LlamaGPTQForCausalLM(model, True, settings).save_quantized(job.target)


def read(job):
    """Nothing reads Marlin on a CPU, so its model has the weights that went into the packer."""
    settings = BaseQuantizeConfig(**job.settings)
    if settings.is_marlin_format:
        model, _ = rounded(job, settings)
    else:
        model, in_torch = job.original(torch.float32), {"disable_exllama": True, "disable_exllamav2": True}
        make_quant(model, projections(model), settings.bits, settings.group_size, **in_torch)
        (path,) = Path(job.target).glob("*.safetensors")
        model.load_state_dict(load_file(path))
    yield model


serve(write, read)
