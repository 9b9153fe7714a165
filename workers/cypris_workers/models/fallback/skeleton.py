"""transformers' own model for a config.json, with no memory for its weights."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, LinearAttentionCacheLayerMixin
from transformers.models.auto import modeling_auto

from cypris_workers.checkpoint.json_files import without_habits
from cypris_workers.layers.parameters import blank

DECODERS = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
NO_INTERFACE = "transformers does not run it through its attention interface"


class UnservableError(Exception):
    """Its text completes "the architecture is not supported:"."""


class Blueprint:
    def __init__(self, raw: dict[str, Any], name: str | None) -> None:
        """`name` is that of the architecture, if the config has one."""
        self._class = _find_class(raw, name)
        config_class = transformers.CONFIG_MAPPING[raw["model_type"]]
        config = config_class.from_dict(config_class._decode_special_floats(without_habits(raw)))
        if config.is_encoder_decoder:
            raise UnservableError("it has an encoder")
        self.text = config.get_text_config(decoder=True)
        self.config = self.text if self._class.config_class is type(self.text) else config
        if any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in DynamicCache(config=config).layers):
            raise UnservableError("it has recurrent or convolutional layers, whose state the fallback does not keep")
        if not self._class._can_set_attn_implementation():
            raise UnservableError(NO_INTERFACE)
        self.name: str = name or self._class.__name__
        self.is_multimodal = self.text is not self.config
        self.scalars: set[str] = set()  # The tensors without axes, to which `build` has given one.

    def build(self) -> Any:
        """All that a checkpoint holds is a blank parameter. Other buffers have their values, until `settle`."""
        with torch.device("meta"):
            whole = self._class._from_config(
                copy.deepcopy(self.config),
                dtype=torch.bfloat16,
                attn_implementation="eager",
                experts_implementation="eager",
            )
        _compute_buffers(whole)
        exact = whole._keep_in_fp32_modules_strict or ()
        for name, tensor in whole.state_dict().items():
            if not tensor.dim():
                self.scalars.add(name)
            if not tensor.is_floating_point():
                raise UnservableError(f"its checkpoints hold integers, in {name}")
            path, _, kind = name.rpartition(".")
            delattr(owner := whole.get_submodule(path), kind)
            is_exact = tensor.dtype == torch.float32 or any(part in name for part in exact)
            setattr(owner, kind, blank(*tensor.shape or (1,), exact=is_exact))
        return whole.eval()


def settle(whole: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Brings the tensors that are no weights to the device."""
    for module in whole.modules():
        for name, tensor in (vars(module) | module._buffers).items():
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                setattr(module, name, tensor.to(device, dtype if tensor.dtype == torch.float64 else None))


def _find_class(raw: dict[str, Any], name: str | None) -> Any:
    model_type = str(raw.get("model_type"))
    known = [names[model_type] for names in DECODERS if model_type in names]
    for each in known:
        found = getattr(transformers, each)
        # transformers runs some types by another's class, whose name their configs cannot know.
        is_borrowed = found.config_class.model_type != model_type and str(name).endswith("ForCausalLM")
        if name is None or name.lower() == each.lower() or is_borrowed:
            return found
    if raw.get("auto_map"):
        raise UnservableError("it needs the checkpoint's own code (auto_map), which Cypris never runs")
    if known:
        raise UnservableError(f"only decoders that generate text are, such as {known[0]}")
    if model_type in transformers.CONFIG_MAPPING:
        raise UnservableError(f"the model_type {model_type} is not a decoder that generates text")
    raise UnservableError(
        f"neither Cypris nor transformers {transformers.__version__} knows the model_type {model_type}"
    )


def _compute_buffers(whole: Any) -> None:
    """As transformers does when it loads a model. Those that take the model's type stay float64 until it is known."""
    for tensor in whole.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for name, buffer in list(whole.named_non_persistent_buffers()):
        path, _, kind = name.rpartition(".")
        dtype = torch.float64 if buffer.dtype == torch.bfloat16 else buffer.dtype
        setattr(whole.get_submodule(path), kind, torch.zeros(buffer.shape, dtype=dtype))
    whole.initialize_weights()
