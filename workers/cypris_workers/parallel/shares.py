"""Which layers, heads, MLP neurons and vocabulary each rank holds. Nothing has to divide evenly."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from cypris_proto.errors import StartupError
from cypris_workers.models.config import DecoderConfig
from cypris_workers.parallel.peers import Peers

# Cuts on multiples of 256 split no quantization group, and those on multiples of 128 keep the fastest kernels.
COARSEST_GRAIN, FINER_GRAINS = 256, (128, 32, 1)
TOLERATED_IMBALANCE = 1.05
EXPERT_GRAINS = (COARSEST_GRAIN, 128, 64, 32)  # Experts are narrow, and are most of a model's memory.


@dataclass(frozen=True)
class Share:
    layers: range
    heads: range
    kv_heads: range
    vocabularies: list[range]  # Of all ranks in the stage.
    index: int  # Within the stage.

    def part_of(self, neurons: int, grains: tuple[int, ...] = (COARSEST_GRAIN,)) -> range:
        """The first of the `grains` that gives balanced parts is preferred."""
        if neurons < (width := len(self.vocabularies)):
            raise StartupError(f"--tensor-parallel-size {width} is more than a layer's {neurons} neurons")
        return _aligned_shares(neurons, width, grains)[self.index]

    def in_words(self, config: DecoderConfig) -> str:
        layers = f"layers {self.layers[0]}-{self.layers[-1]}" if len(self.layers) < len(config.windows) else ""
        heads = f"{len(self.heads)} of {config.heads} heads" if len(self.heads) < config.heads else ""
        return ", ".join(filter(None, (layers, heads))) or "the whole model"


def share_of(config: DecoderConfig, peers: Peers) -> Share:
    if peers.width > (most := min(config.heads, config.mlp_width, config.vocab_size)):
        raise StartupError(
            f"--tensor-parallel-size {peers.width} would leave a rank with nothing: the model has {config.heads} "
            f"attention heads. The sizes that work are {_from_one(most)}; --pipeline-parallel-size can use more cards"
        )
    heads, kv_heads = _head_shares(config, peers.width)[peers.index]
    layers = stage_layers(len(config.windows), peers)[peers.stage]
    return Share(layers, heads, kv_heads, _aligned_shares(config.vocab_size, peers.width), peers.index)


def stage_layers(layers: int, peers: Peers) -> list[range]:
    """The last stage gets no spare layer, since it also has the head and the sampler."""
    if peers.stages > layers:
        raise StartupError(
            f"--pipeline-parallel-size {peers.stages} is more than the model's {layers} layers. "
            f"The sizes that work are {_from_one(layers)}"
        )
    if peers.stages == 1 or not (given := peers.config.pipeline_layers):
        return _ranges(_even(layers, peers.stages))
    counts = [int(count) for count in given.split(",")]
    if len(counts) != peers.stages or sum(counts) != layers:
        raise StartupError(
            f"--pipeline-layers {given} must be {peers.stages} numbers that add up to the model's {layers} layers, "
            f"such as {','.join(map(str, _even(layers, peers.stages)))}"
        )
    return _ranges(counts)


def _head_shares(config: DecoderConfig, width: int) -> list[tuple[range, range]]:
    """A rank has whole KV heads with all their query heads; or, with more ranks than those, some of one KV head's."""
    group = config.heads // config.kv_heads
    if width <= config.kv_heads:
        return [(range(kv.start * group, kv.stop * group), kv) for kv in _ranges(_even(config.kv_heads, width))]
    return [
        (heads, range(kv, kv + 1))
        for kv, ranks in enumerate(reversed(_even(width, config.kv_heads)))
        for heads in _ranges(_even(group, ranks), start=kv * group)
    ]


def _aligned_shares(total: int, width: int, grains: tuple[int, ...] = (COARSEST_GRAIN,)) -> list[range]:
    """The larger shares come last, where the ranks have the fewest heads."""

    def by(grain: int) -> list[range]:
        counts = [grain * blocks for blocks in reversed(_even(-(-total // grain), width))]
        return [range(share.start, min(share.stop, total)) for share in _ranges(counts)]

    for shares in map(by, grains):
        if all(shares) and max(map(len, shares)) <= TOLERATED_IMBALANCE * total / width:
            return shares
    return next(shares for shares in map(by, FINER_GRAINS) if all(shares))


def _even(total: int, parts: int) -> list[int]:
    """The larger parts come first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def _ranges(counts: list[int], start: int = 0) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=start))]


def _from_one(most: int) -> str:
    return f"1 to {most}" if most > 1 else "only 1"
