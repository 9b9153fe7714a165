"""All that a rank loads: its share of the model, room for adapters, a drafter and a vision tower."""

from dataclasses import replace
from functools import cached_property

import msgspec
import torch

from cypris_kernels import invariance
from cypris_proto.config import EngineConfig, ModelConfig
from cypris_proto.description import Abilities, Device, ModelDescription, RankDescription, TextInterface
from cypris_workers.adapters.bank import AdapterBank
from cypris_workers.adapters.library import Base, Library, settle
from cypris_workers.checkpoint.opening import open_checkpoint
from cypris_workers.checkpoint.stored import type_name
from cypris_workers.model_loader import ModelLoader
from cypris_workers.models.causal_lm import Model
from cypris_workers.parallel.peers import Peers
from cypris_workers.runner.memory import Addition, captured_launches, memory_needs
from cypris_workers.runner.setup import Setup
from cypris_workers.speculation.opening import Opener, blaming_drafter, open_drafter
from cypris_workers.vision.loading import LoadedTower
from cypris_workers.vision.opening import Vision, find_vision


class Loader:
    """Touches no device before `allocate`."""

    def __init__(
        self,
        options: ModelConfig,
        engine: EngineConfig,
        peers: Peers,
        device: torch.device,
        opener: Opener = open_checkpoint,
    ) -> None:
        invariance.require(engine.deterministic)
        title = "Weights" if peers.config.ranks == 1 else "Weights of the first rank"
        checkpoint = opener(options)
        vision = find_vision(checkpoint, options, quietly=peers.rank > 0)
        options = msgspec.structs.replace(options, language_model_only=isinstance(vision, str))
        self.base = base = ModelLoader(checkpoint, options, engine, peers, device, None if peers.rank else title)
        self._engine, self.peers, self.device = engine, peers, device
        self.adapter_options, self.bank = engine.adapters, None
        if engine.adapters.has_slots:
            self.adapter_options = settle(engine.adapters, options)
            self.bank = AdapterBank(base.model, base.config, self.adapter_options, peers, base.dtype)
        self.drafter = open_drafter(engine.speculation, base, opener)
        self.tower: LoadedTower | None = None
        self.abilities = self._open_tower(vision if base.abilities.generates else "only text is embedded and scored")

    @property
    def setup(self) -> Setup:
        setup = self.base.setup
        scratch = sum((addition.scratch for addition in self._additions()), setup.costs.scratch)
        return replace(
            setup,
            graphs=setup.graphs and (not self.drafter or self.drafter.is_capturable),
            costs=setup.costs._replace(scratch=scratch),
            extra_tokens=self.adapter_options.extra_tokens,
        )

    def describe(self, device: Device, host: Device) -> ModelDescription:
        base, config, setup = self.base, self.base.config, self.setup
        memory = memory_needs(setup, base.placement, self._engine, self._additions())
        return ModelDescription(
            architecture=config.architecture,
            dtype=type_name(base.dtype),
            default_length=config.rotary.default_length,
            longest_length=config.rotary.longest_length,
            layer_groups=setup.grouping.groups,
            ranks=[RankDescription(base.share.in_words(config), device, host, memory)],
            heads=config.heads,
            kv_heads=config.kv_heads,
            parameters=base.whole.parameters,
            drafter=self.drafter.description if self.drafter else None,
            abilities=self.abilities,
            least_step_tokens=config.least_step_tokens,
        )

    def text(self) -> TextInterface:
        return self._text

    def open_library(self) -> Library | None:
        """Once the model is allocated."""
        if not self.bank:
            return None
        base, text = self.base, None if self.peers.rank else self._text
        model = Base(base.checkpoint, base.family, base.whole, base.tables, text)
        return Library(self.bank, model, base.options, self.adapter_options)

    def allocate(self) -> Model:
        """The model on its device. It can run, but computes noise until `fill` and then `finish` have returned."""
        if self.tower:
            self.tower.allocate()
        return self.base.allocate()

    def fill(self) -> None:
        self.base.fill()
        if self.tower:
            self.tower.fill()
        if self.drafter:
            with blaming_drafter(self._engine.speculation):
                self.drafter.fill()

    def finish(self) -> None:
        self.base.finish()
        if self.drafter:
            self.drafter.finish()

    @cached_property
    def _text(self) -> TextInterface:
        text = self.base.text()
        if self.drafter:
            with blaming_drafter(self._engine.speculation):
                self.drafter.check_text(text)
        return text

    def _open_tower(self, vision: Vision | str) -> Abilities:
        """Every stage describes it, and the first keeps it."""
        if isinstance(vision, str):
            return msgspec.structs.replace(self.base.abilities, why_no_images=vision)
        tower = LoadedTower(vision, self.base, self._engine.max_model_len or self.base.config.rotary.longest_length)
        self.tower = tower if self.peers.is_first else None
        return msgspec.structs.replace(self.base.abilities, images=tower.interface, why_no_images="")

    def _additions(self) -> list[Addition]:
        additions = [self.drafter.needs(self._engine)] if self.drafter else []
        additions += [self.tower.needs()] if self.tower else []
        if bank := self.bank:  # Each forward graph has a twin with adapters.
            launches = captured_launches(self.base.setup, self.base.placement, self._engine, bank.costs.launches)
            additions.append(Addition("adapters", bank.memory, bank.costs.scratch, launches=launches))
        return additions
