"""The part of one model that one rank holds: matched, cut and laid out from headers, then allocated and filled."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cypris_proto.config import EngineConfig, ModelConfig
from cypris_proto.description import Abilities, TextInterface
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.layers.costs import costs_of
from cypris_workers.loading.banks import Matched
from cypris_workers.loading.cache_scales import read_cache_scales
from cypris_workers.loading.dtype import choose_dtype
from cypris_workers.loading.filling import draw_tensors, load_tensors
from cypris_workers.loading.lengths import fit_lengths
from cypris_workers.loading.matching import Whole, match_weights
from cypris_workers.loading.offload import bytes_to_offload
from cypris_workers.loading.placement import Placement
from cypris_workers.loading.purpose import choose_family
from cypris_workers.loading.quantization import apply_hint, check_drawable, log_weights
from cypris_workers.loading.splitting import take_share
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.model import Model
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share, share_of
from cypris_workers.pooling.family import PoolingFamily
from cypris_workers.pooling.recipe import Recipe
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.kv_store import CACHE_TYPES


def open_shard(
    checkpoint: Checkpoint, options: ModelConfig, engine: EngineConfig, peers: Peers, device: torch.device, title: str
) -> "Shard":
    """`title` names its weights in the log."""
    # The config comes first, so that what it rules out fails before any weights are downloaded.
    family = choose_family(checkpoint, options, engine)
    whole = Whole.of(family, fit_lengths(family.decoder(options), options, engine, device))
    recipe, abilities = None, Abilities()
    if isinstance(family, PoolingFamily):
        recipe, abilities = family.recipe, family.abilities(whole.config)
    share = share_of(whole.config, peers)

    # List the tensors, match them to the whole model's, and recognize each layer's format.
    weights: Matched = {}
    if options.load_format == "dummy":
        check_drawable(checkpoint, options)
    else:
        whole, weights = match_weights(checkpoint, whole, recipe.side_weights if recipe else dict)
        weights = apply_hint(weights, whole, checkpoint, options)
    dtype = choose_dtype(options, whole, weights, device)
    cache_scales = read_cache_scales(weights, whole.config) if engine.kv_cache_dtype in CACHE_TYPES else None

    # Cut out this rank's share, and lay it out in memory that it does not have yet.
    model = family.build(whole.config, share.layers)
    own_weights = take_share(model, weights, share, peers)
    placement = Placement(model, model.trunk(), dtype, bytes_to_offload(engine, device))
    log_weights(title, model, own_weights, dtype)

    return Shard(
        checkpoint=checkpoint,
        options=options,
        engine=engine,
        peers=peers,
        device=device,
        whole=whole,
        tables={name: weights[name] for name in whole.table_names if name in weights},
        recipe=recipe,
        abilities=abilities,
        dtype=dtype,
        cache_scales=cache_scales,
        share=share,
        model=model,
        weights=own_weights,
        placement=placement,
    )


@dataclass(kw_only=True)
class Shard:
    """It touches no device before `allocate`."""

    checkpoint: Checkpoint
    options: ModelConfig
    engine: EngineConfig
    peers: Peers
    device: torch.device

    whole: Whole
    tables: Matched  # The uncut embedding and, unless it is tied, the head. Empty if the weights are drawn.
    recipe: Recipe | None  # If it pools.
    abilities: Abilities
    dtype: torch.dtype
    cache_scales: Tensor | None  # If the cache is float8.

    share: Share
    model: Model  # Only the share.
    weights: Matched  # What fills it. Empty if they are drawn, and after `finish`.
    placement: Placement

    @property
    def config(self) -> DecoderConfig:
        return self.whole.config

    @property
    def weight_bytes(self) -> int:
        return self.placement.device_bytes + self.placement.host_bytes

    @property
    def setup(self) -> Setup:
        """It depends on the peers' links. Offloaded weights make a step wait for the bus, so no graph would help."""
        eager = self.engine.enforce_eager or self.placement.host_bytes or not self.peers.links.nccl
        return Setup(
            config=self.config,
            share=self.share,
            peers=self.peers,
            device=self.device,
            dtype=self.dtype,
            cache_dtype=CACHE_TYPES.get(self.engine.kv_cache_dtype, self.dtype),
            cache_scales=self.cache_scales,
            graphs=self.device.type == "cuda" and self.model.is_capturable and not eager,
            costs=costs_of(self.model, self.dtype),
            recipe=self.recipe,
        )

    def text(self) -> TextInterface:
        return self.checkpoint.text(self.options, self.config.vocab_size)

    def allocate(self) -> Model:
        """The model on its device. It can run, but computes noise until `fill` and then `finish` have returned."""
        self.placement.place(self.device)
        return self.model

    def fill(self) -> None:
        if self.options.load_format == "dummy":
            draw_tensors(self.model, self.options.seed or 0, self.peers.index)
        else:
            load_tensors(self.model, self.weights, self.device)

    def finish(self) -> None:
        self.weights = {}
        self.placement.finish()
