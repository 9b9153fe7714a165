"""Decides what kind of drafter the options stand for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cypris_proto.config import EngineConfig, ModelConfig, ParallelConfig, SpeculationConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.loading.shard import Shard, open_shard
from cypris_workers.parallel.peers import Peers
from cypris_workers.speculation.draft_model import DraftModel
from cypris_workers.speculation.drafter import Drafter
from cypris_workers.speculation.eagle import HeadLoader, is_eagle_head, refuse_other_heads
from cypris_workers.speculation.eagle_drafter import EagleDrafter
from cypris_workers.speculation.lookup import Lookup

Opener = Callable[[ModelConfig], Checkpoint]


def open_drafter(options: SpeculationConfig, target: Shard, opener: Opener) -> Drafter | None:
    if not options.drafts:
        return None
    if target.peers.stages > 1:
        raise StartupError("speculative decoding does not work with --pipeline-parallel-size above 1")
    if target.config.recurrence:
        raise StartupError(
            f"speculative decoding does not work with {target.config.architecture}: "
            "its recurrent layers cannot take back a rejected draft"
        )
    longest = options.speculative_max_model_len or 2**31 - 1
    if options.looks_up:
        return Lookup(options, longest)
    with blaming_drafter(options):
        own = _draft_options(options, target.options)
        checkpoint = opener(own)
        refuse_other_heads(checkpoint, own)
        is_head = is_eagle_head(checkpoint.config)
        if options.speculative_method not in ("auto", "eagle3" if is_head else "draft_model"):
            kind = "an EAGLE-3 head" if is_head else "a whole model"
            raise StartupError(f"it is {kind}, but the method is {options.speculative_method}")
        if is_head:
            return EagleDrafter(_open_head(checkpoint, own, options, target), target, longest)
        peers = target.peers if options.speculative_draft_tensor_parallel_size > 1 else Peers(ParallelConfig(), 0)
        draft = open_shard(checkpoint, own, EngineConfig(), peers, target.device, "Draft model")
        return DraftModel(draft, target, longest)


@contextmanager
def blaming_drafter(options: SpeculationConfig) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--speculative-model {options.speculative_model}: {error}") from error


def _open_head(checkpoint: Checkpoint, own: ModelConfig, options: SpeculationConfig, target: Shard) -> HeadLoader:
    if options.speculative_model_quantization != "none" or options.speculative_draft_tensor_parallel_size > 1:
        raise StartupError(
            "each rank runs an EAGLE-3 head whole and as it is stored: leave out --speculative-model-quantization "
            "and --speculative-draft-tensor-parallel-size"
        )
    return HeadLoader(checkpoint, target.config, target.model, own, target.dtype, target.device)


def _draft_options(options: SpeculationConfig, target: ModelConfig) -> ModelConfig:
    assert options.speculative_model
    return ModelConfig(
        model=options.speculative_model,
        revision=options.speculative_revision,
        quantization=options.speculative_model_quantization,
        load_format="dummy" if target.load_format == "dummy" else "auto",
        download_dir=target.download_dir,
        use_modelscope=target.use_modelscope,
        trust_remote_code=target.trust_remote_code,
        dtype=target.dtype,
        seed=target.seed,
        device=target.device,
        task="generate",
        language_model_only=True,
    )
