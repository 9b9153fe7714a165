"""How much memory a rank takes besides its KV pages. Change this with the buffers that it counts.

Scratch is reserved at the sizes given here, so it only has to be enough. `make test-gpu` checks that it is.
"""

from typing import NamedTuple

from cypris_kernels.packed.gpu import UNPACKED_AT_ONCE, most_launches
from cypris_kernels.packed.layout import Packed
from cypris_proto.config import EngineConfig
from cypris_proto.description import Buffer, MemoryNeeds, Sizes, most_lines
from cypris_proto.sampling import MAX_BANS, MAX_LOGIT_BIASES
from cypris_workers.grammars.messages import mask_words
from cypris_workers.loading.placement import Placement
from cypris_workers.pooling.pooler import POOLING_LAUNCHES, pooler_bytes
from cypris_workers.runner.inputs.annotations import annotations_bytes
from cypris_workers.runner.launching.buckets import step_buckets
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.kv_store import state_bytes, token_bytes
from cypris_workers.sampling.chain_tables import chain_bytes
from cypris_workers.sampling.scores import LINES_AT_ONCE, line_bytes

MIB = 2**20
# Measured on Hopper, which has the largest context of the supported cards.
CUDA_CONTEXT = 530 * MIB
# Loaded kernels, cuBLAS, the allocator's rounding and a margin of about 90 MiB; on a CPU, torch itself.
RUNTIME = {"cuda": 320 * MIB, "cpu": 512 * MIB}
GRAPHS, PER_LAUNCH = 88 * MIB, 3700  # A graph keeps each launch with its arguments.
LAUNCHES_BESIDE_PRODUCTS = 6  # In a layer: norms, RoPE, attention and the activation.
WORKSPACE = 64 * MIB  # cuBLAS's, and the parts of split attention and split products.
TABLE_CHANGES = 16 * MIB
COMMUNICATOR = 384 * MIB  # NCCL's buffers. An estimate, which a real start corrects by measuring what is free.


class Addition(NamedTuple):
    """What adapters, a drafter or a vision tower take."""

    name: str
    kept: Buffer = Buffer()
    scratch: Buffer = Buffer()  # It is part of the setup's costs.
    per_cached_token: int = 0
    launches: int = 0  # In all its graphs.


def memory_needs(setup: Setup, placement: Placement, engine: EngineConfig, additions: list[Addition]) -> MemoryNeeds:
    config, on_gpu, vocab = setup.config, setup.device.type == "cuda", setup.vocabulary
    buffers = {"activations": forward_scratch(setup) + Buffer(per_step_token=config.hidden * setup.dtype.itemsize)}
    if setup.pools:
        buffers["pooling"] = sum(pooler_bytes(setup), Buffer())
    if setup.samples:
        # The logits and a grammar's mask; then the penalties' counts, the biases and the chains.
        tables = 4 * vocab + 8 * MAX_LOGIT_BIASES + chain_bytes(vocab)
        kept = Buffer(per_sampling_row=vocab * setup.dtype.itemsize + 4 * mask_words(vocab), per_row=tables)
        buffers["logits and sampler"] = kept + _sampling_scratch(setup) + _scoring_scratch(setup) + _mask_scratch(setup)
    buffers["request rows"] = Buffer(
        fixed=TABLE_CHANGES,
        per_position=config.angle_bytes,
        per_row_position=4 + -(-len(setup.grouping.groups) // 4),  # The token; an entry per page of 16 or more.
    )
    buffers["request rows"] += annotations_bytes(config)
    buffers |= {addition.name: addition.kept for addition in additions if addition.kept != Buffer()}
    if setup.graphs:
        launches = captured_launches(setup, placement, engine) + sum(addition.launches for addition in additions)
        buffers["graphs"] = Buffer(GRAPHS + PER_LAUNCH * launches)
    buffers["runtime"] = Buffer(RUNTIME[setup.device.type])
    communicators = (setup.peers.width > 1) + (setup.peers.stages > 1) if setup.peers.links.nccl else 0
    return MemoryNeeds(
        weights=placement.device_bytes,
        context=CUDA_CONTEXT + COMMUNICATOR * communicators if on_gpu else 0,
        buffers=buffers,
        per_cached_token=token_bytes(setup) + sum(addition.per_cached_token for addition in additions),
        offloaded=placement.host_bytes,
        offloadable=placement.movable_bytes if on_gpu else 0,
        staging=placement.most_staging_bytes if on_gpu else 0,
        state=state_bytes(setup),
    )


def scratch_bytes(setup: Setup, sizes: Sizes) -> tuple[int, int]:
    """What the graphs need while they run, and what the rest of a step does."""
    replayed, rest = forward_scratch(setup), Buffer(TABLE_CHANGES)
    if setup.pools:
        replayed += pooler_bytes(setup)[1]
    if setup.samples:
        replayed, rest = replayed + _sampling_scratch(setup), rest + _scoring_scratch(setup) + _mask_scratch(setup)
    chosen = sizes.step_tokens, sizes.rows, sizes.max_model_len, sizes.drafts
    inside, outside = replayed.size(*chosen), rest.size(*chosen)
    return (inside, outside) if setup.graphs else (0, inside + outside)


def captured_launches(setup: Setup, placement: Placement, engine: EngineConfig, more: int = 0) -> int:
    """Over all forward graphs, with `more` in each. Off Hopper, a large packed product takes several a piece."""
    tokens = engine.step_tokens("cuda", setup.config.least_step_tokens)
    exchanges, half = 2 * ((setup.peers.width > 1) + setup.peers.gathered_terms), setup.dtype.itemsize == 2
    others = (LAUNCHES_BESIDE_PRODUCTS + exchanges) * len(setup.share.layers) + setup.costs.launches + more
    others += POOLING_LAUNCHES if setup.recipe else 0
    launches = sum(
        others
        + sum(
            most_launches(size, weight, half) if isinstance(weight, Packed) else 1 for weight in placement.trunk_weights
        )
        for buckets in step_buckets(tokens, most_lines(tokens, engine.rows, engine.speculation.drafts))
        for size in buckets.sizes
    )
    return 2 * launches if setup.grouping.shares_prefixes else launches  # With and without shared prefixes.


def forward_scratch(setup: Setup) -> Buffer:
    heads, element = setup.heads, setup.dtype.itemsize
    neurons = len(setup.share.part_of(setup.config.mlp_width))
    widest_block = max(3 * neurons, (3 * heads.query + 2 * heads.kv) * heads.size)
    streams = 5 + setup.peers.gathered_terms
    return setup.costs.scratch + Buffer(
        WORKSPACE + UNPACKED_AT_ONCE * element, per_step_token=element * (streams * setup.config.hidden + widest_block)
    )


def _sampling_scratch(setup: Setup) -> Buffer:
    """The logits in parts and joined; then the scores, and a spare line for the chains or the truncation."""
    return Buffer(per_sampling_row=max(setup.vocabulary, MAX_BANS) * max(8, 3 * setup.dtype.itemsize))


def _mask_scratch(setup: Setup) -> Buffer:
    """Grammars' masks on their way into the chains' table, with their rows."""
    return Buffer(per_sampling_row=4 * mask_words(setup.vocabulary) + 8)


def _scoring_scratch(setup: Setup) -> Buffer:
    """The last block and the head run again for prompts' scores, on a few lines at a time."""
    line = line_bytes(setup.vocabulary, setup.dtype) + forward_scratch(setup).per_step_token
    return Buffer(LINES_AT_ONCE * line)
