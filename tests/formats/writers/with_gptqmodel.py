"""GPTQ, AWQ, QQQ and FP8 by GPTQModel. The settings are those of its config, and `method` chooses the config."""

import torch
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.nn_modules.qlinear import BaseQuantLinear
from gptqmodel.nn_modules.qlinear.qqq import QQQTorchLinear
from gptqmodel.quantization import config
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from gptqmodel.quantization.qqq import QQQ
from jobs import projections, serve, with_weights
from safetensors.torch import load_file


def gptq_weight(layer):
    return layer.float().dequantize_weight().T


def awq_weight(layer):
    return dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), layer.bits, layer.group_size).T


def qqq_weight(layer):
    """For its int8 products the library also rounds a code times its group's scale, which is left out here."""
    weight, channel_scales = layer._dequantize_weight_for_torch()
    if layer.s_group.numel():
        group_scales = layer._unpermute_scales(layer.s_group, layer._scale_perm_i).float()
        unrounded = (layer._unpack_weight_codes() - 8) * group_scales.repeat_interleave(layer.group_size, 0)
        assert torch.equal(unrounded.round().clamp(-128, 127), weight)
        weight = unrounded
    return (weight * channel_scales).T


def fp8_weight(layer):
    return layer.dequantize_weight(dtype=torch.float32).T


METHODS = {
    "gptq": (config.GPTQConfig, BACKEND.GPTQ_TORCH, gptq_weight),
    "nearest": (config.RTNConfig, BACKEND.GPTQ_TORCH, gptq_weight),
    "awq": (config.AWQConfig, BACKEND.AWQ_TORCH, awq_weight),
    "qqq": (config.QQQConfig, BACKEND.QQQ_TORCH, qqq_weight),
    "fp8": (config.FP8Config, BACKEND.FP8_TORCH, fp8_weight),
}


def quantize_qqq(model):
    """`quantize` insists on the GPU's layer, so this calls its quantizer and the layer that runs anywhere."""
    settings = model.quantize_config
    for name, layer in projections(model.model).items():
        task = QQQ(layer, settings)
        task.quantizer.configure(4, perchannel=True, sym=True, mse=False, groupsize=settings.group_size)
        task.add_batch(torch.randn(1, 2 * layer.in_features, layer.in_features), None)
        layer.weight.data, scales, *_, channel_scales, _ = task.quantize()
        packed = QQQTorchLinear(4, settings.group_size, settings.desc_act, True, layer.in_features, layer.out_features)
        packed.pack(layer, scales, channel_scales)
        model.model.set_submodule(name, packed)
    model.quantized, model.qlinear_kernel = True, QQQTorchLinear


def write(job):
    settings = dict(job.settings)
    make_config, backend, _ = METHODS[settings.pop("method", "gptq")]
    model = GPTQModel.load(job.source, make_config(offload_to_disk=False, **settings), device="cpu")
    if make_config is config.QQQConfig:
        quantize_qqq(model)
    else:
        model.quantize(job.samples(), backend=backend)
    model.save(job.target)


def read(job):
    _, backend, dequantize = METHODS[job.settings.get("method", "gptq")]

    def load():
        """As float16, the type in which it saves scales. It would round them to a model's bfloat16."""
        return GPTQModel.load(job.target, device="cpu", backend=backend, dtype=torch.float16).model

    exact, saved = load(), load_file(f"{job.target}/model.safetensors")
    wide = {key: part for key, part in saved.items() if part.dtype == torch.float32}
    exact.load_state_dict(wide, strict=False, assign=True)  # Loading has rounded these scales, of QQQ and FP8.
    yield with_weights(exact, BaseQuantLinear, dequantize)
    yield load()


serve(write, read)
