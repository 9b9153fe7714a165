"""Tells an EAGLE-3 head from a draft model, and from the other heads that are published for speculation."""

from typing import Any

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.folder import Folder

OLDER_EAGLE = "an EAGLE-1 or EAGLE-2 head"
# By a piece of a checkpoint's labels. The first that fits decides.
OTHER_HEADS = {
    "medusa": "a set of Medusa heads",
    "mlpspeculator": "an MLP speculator",
    "mtp": "an MTP module",
    "nextn": "an MTP module",
    "dflash": "a DFlash drafter",
    "dspark": "a DSpark drafter",
    "peagle": "a P-EAGLE head",
}


def is_eagle_head(config: dict[str, Any]) -> bool:
    """The first heads call themselves Llama, and only their draft vocabulary gives them away."""
    return not _other_head(config) and ("eagle3" in _labels(config) or "draft_vocab_size" in config)


def refuse_other_heads(checkpoint: Checkpoint, options: ModelConfig) -> None:
    """A draft model and an EAGLE-3 head pass."""
    config = checkpoint.config
    kind = _other_head(config)
    if not kind and not is_eagle_head(config):
        # The first EAGLE heads have the config of a model with one layer, so their tensors must tell.
        suspect = config.get("num_hidden_layers") == 1 and options.load_format != "dummy"
        if "eagle" in _labels(config) or (
            suspect and isinstance(checkpoint, Folder) and "fc.weight" in checkpoint.stored
        ):
            kind = OLDER_EAGLE
    if kind:
        raise StartupError(
            f"{options.model} is {kind}, which is not supported: use an EAGLE-3 head, a draft model or n-gram lookup"
        )


def _other_head(config: dict[str, Any]) -> str | None:
    labels, section = _labels(config), config.get("eagle_config")
    if isinstance(section, dict) and section.get("use_aux_hidden_state") is False:
        return OLDER_EAGLE
    if "medusa_num_heads" in config:
        return OTHER_HEADS["medusa"]
    return next((kind for piece, kind in OTHER_HEADS.items() if piece in labels), None)


def _labels(config: dict[str, Any]) -> str:
    return " ".join(str(config.get(key)) for key in ("architectures", "model_type", "speculators_model_type")).lower()
