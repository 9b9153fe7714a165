"""Decides whether a model generates, pools or does both, from --task, its architecture and its files."""

from cypris_proto.config import EngineConfig, ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.models.families import read_family
from cypris_workers.models.family import Family
from cypris_workers.pooling.opening import THOSE_THAT_POOL, PoolingOpener
from cypris_workers.remarks import remarks


def choose_family(checkpoint: Checkpoint, options: ModelConfig, engine: EngineConfig) -> Family:
    """A `PoolingFamily`, unless the model only generates."""
    task, pooling = options.task, PoolingOpener(checkpoint, options, engine)
    if task == "generate" and pooling.is_headless:
        raise StartupError(f"--task generate, but this {pooling.labels.title} has no head that predicts the next token")
    if task == "generate" and options.pooler_config:
        raise StartupError("--pooler-config cannot apply with --task generate")
    if task not in ("auto", "generate") or pooling.is_headless:
        return pooling.only_pooling()

    try:
        family = read_family(checkpoint.config)
    except StartupError as error:
        raise StartupError(f"{error}. {THOSE_THAT_POOL}") if pooling.files.exist else error from None
    if pooling.labels.sees_ahead:
        remarks.warning("config.json has is_causal false, but text is generated with causal attention.")
    if task == "generate" or not (pooling.files.exist or options.pooler_config):
        return family

    try:
        return pooling.also_pooling(family)
    except StartupError as error:
        if options.pooler_config:
            raise
        remarks.warning("The model generates, but serves no embeddings: %s.", error)
        return family
