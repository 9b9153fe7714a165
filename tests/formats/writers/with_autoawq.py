"""AWQ by AutoAWQ. The settings are its `quant_config`."""

from awq import AutoAWQForCausalLM
from awq.modules.linear import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from jobs import serve, with_weights
from safetensors.torch import load_model


class WithoutSearch(AwqQuantizer):
    """On a CPU the search for scales ruins the weights, of which it keeps no true copy. The format is the same."""

    def quantize(self):
        self.pack()


def write(job):
    model = AutoAWQForCausalLM.from_pretrained(job.source, device_map="cpu")
    model.modules_to_not_convert = job.settings.get("modules_to_not_convert")
    samples = {"calib_data": job.calibration, "max_calib_seq_len": len(job.calibration[0])}
    model.quantize(None, job.settings, quantizer_cls=WithoutSearch, **samples)
    model.save_quantized(job.target)


def weight(layer):
    return dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), layer.w_bit, layer.group_size).T


def read(job):
    """Its loader needs a GPU or IPEX, and its layers a GPU, so this takes the loader's steps and unpacks them."""
    wrapper = AutoAWQForCausalLM.from_pretrained(job.source, device_map="cpu")
    saved = type(wrapper.quant_config).from_pretrained(job.target)
    wrapper._load_quantized_modules(wrapper.model, saved, saved.version, use_exllama=False, use_exllama_v2=False)
    load_model(wrapper.model, f"{job.target}/model.safetensors")
    yield with_weights(wrapper.model, WQLinear_GEMM, weight)


serve(write, read)
