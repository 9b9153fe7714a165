"""All that a rank loads: its shard of the model, room for adapters, a drafter and a vision tower."""

from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import torch

from cypris_kernels import invariance
from cypris_proto.config import AdapterConfig, EngineConfig, ModelConfig
from cypris_proto.description import Abilities, Device, ModelDescription, RankDescription, TextInterface
from cypris_workers.adapters.bank import AdapterBank
from cypris_workers.adapters.library import Base, Library
from cypris_workers.adapters.limits import settle_limits
from cypris_workers.checkpoint.opening import open_checkpoint
from cypris_workers.checkpoint.stored import type_name
from cypris_workers.determinism import check_determinism
from cypris_workers.loading.shard import Shard, open_shard
from cypris_workers.models.model import Model
from cypris_workers.parallel.peers import Peers
from cypris_workers.remarks import remarks_from_first_rank
from cypris_workers.runner.memory import Addition, memory_needs
from cypris_workers.runner.setup import Setup
from cypris_workers.speculation.drafter import Drafter
from cypris_workers.speculation.opening import Opener, blaming_drafter, open_drafter
from cypris_workers.vision.loading import LoadedTower, open_tower
from cypris_workers.vision.opening import Vision, find_vision


def open_rank(
    options: ModelConfig, engine: EngineConfig, peers: Peers, device: torch.device, opener: Opener = open_checkpoint
) -> "RankLoader":
    """Goes by headers and touches no device, so that a rank can be described for a card that is not there."""
    invariance.require(engine.deterministic)
    with remarks_from_first_rank(peers.rank):
        checkpoint = opener(options)
        vision = find_vision(checkpoint, options)
        options = msgspec.structs.replace(options, language_model_only=isinstance(vision, str))
        title = "Weights" if peers.config.ranks == 1 else "Weights of the first rank"
        shard = open_shard(checkpoint, options, engine, peers, device, title)
        if engine.deterministic:
            check_determinism(shard.model, shard.config, device)
        limits = settle_limits(engine.adapters, options)
        bank = AdapterBank(shard.model, shard.config, limits, peers, shard.dtype) if limits.has_slots else None
        drafter = open_drafter(engine.speculation, shard, opener)
        tower, abilities = _tower_and_abilities(vision, shard)
    return RankLoader(engine, shard, limits, bank, drafter, tower, abilities)


def _tower_and_abilities(vision: Vision | str, shard: Shard) -> tuple[LoadedTower | None, Abilities]:
    """Every stage describes it, and the first keeps it."""
    if not shard.abilities.generates:
        vision = "only text is embedded and scored"
    if isinstance(vision, str):
        return None, msgspec.structs.replace(shard.abilities, why_no_images=vision)
    tower = open_tower(vision, shard)
    abilities = msgspec.structs.replace(shard.abilities, images=tower.interface, why_no_images="")
    return tower if shard.peers.is_first else None, abilities


@dataclass
class RankLoader:
    """A worker calls `describe`, and if the core finds room, `allocate`, `fill` and `finish`."""

    engine: EngineConfig
    shard: Shard
    adapter_options: AdapterConfig  # With its limits settled.
    bank: AdapterBank | None
    drafter: Drafter | None
    tower: LoadedTower | None
    abilities: Abilities

    @property
    def peers(self) -> Peers:
        return self.shard.peers

    @property
    def device(self) -> torch.device:
        return self.shard.device

    @property
    def setup(self) -> Setup:
        setup = self.shard.setup
        scratch = sum((addition.scratch for addition in self._additions()), setup.costs.scratch)
        return replace(
            setup,
            graphs=setup.graphs and (not self.drafter or self.drafter.is_capturable),
            costs=setup.costs._replace(scratch=scratch),
            extra_tokens=self.adapter_options.extra_tokens,
        )

    def describe(self, device: Device, host: Device) -> ModelDescription:
        shard, config, setup = self.shard, self.shard.config, self.setup
        memory = memory_needs(setup, shard.placement, self.engine, self._additions())
        return ModelDescription(
            architecture=config.architecture,
            dtype=type_name(shard.dtype),
            default_length=config.rotary.default_length,
            longest_length=config.rotary.longest_length,
            layer_groups=setup.grouping.groups,
            ranks=[RankDescription(shard.share.in_words(config), device, host, memory)],
            heads=config.heads,
            kv_heads=config.kv_heads,
            parameters=shard.whole.parameters,
            drafter=self.drafter.description if self.drafter else None,
            abilities=self.abilities,
            least_step_tokens=config.least_step_tokens,
        )

    def text(self) -> TextInterface:
        return self._text

    def allocate(self) -> Model:
        """The model on its device. It can run, but computes noise until `fill` and then `finish` have returned."""
        if self.tower:
            self.tower.allocate()
        return self.shard.allocate()

    def fill(self) -> None:
        self.shard.fill()
        if self.tower:
            self.tower.fill()
        if self.drafter:
            with blaming_drafter(self.engine.speculation):
                self.drafter.fill()

    def finish(self) -> None:
        self.shard.finish()
        if self.drafter:
            self.drafter.finish()

    def open_library(self) -> Library | None:
        """Once the model is allocated."""
        if not self.bank:
            return None
        shard, text = self.shard, None if self.peers.rank else self._text
        base = Base(shard.checkpoint, shard.whole, shard.tables, text)
        return Library(self.bank, base, shard.options, self.adapter_options)

    @cached_property
    def _text(self) -> TextInterface:
        text = self.shard.text()
        if self.drafter:
            with blaming_drafter(self.engine.speculation):
                self.drafter.check_text(text)
        return text

    def _additions(self) -> list[Addition]:
        additions = [self.drafter.needs(self.engine)] if self.drafter else []
        additions += [self.tower.needs()] if self.tower else []
        additions += [self.bank.needs(self.shard.setup, self.shard.placement, self.engine)] if self.bank else []
        return additions
