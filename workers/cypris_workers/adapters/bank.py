"""Keeps a rank's adapters in host memory, brings them into the device's slots, and applies them to a pass."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cypris_kernels import invariance
from cypris_proto.config import AdapterConfig, EngineConfig
from cypris_proto.description import Buffer, Sizes
from cypris_proto.errors import StartupError
from cypris_proto.worker_messages import Step
from cypris_workers.adapters.host_copy import HostCopy
from cypris_workers.adapters.loras import LoraSlots
from cypris_workers.adapters.slot_layout import SlotContents, SlotLayout
from cypris_workers.adapters.soft_prompts import SoftPromptSlots
from cypris_workers.adapters.weights import Lora, SoftPrompt
from cypris_workers.layers.switch import Switch
from cypris_workers.loading.placement import Placement
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.model import Model
from cypris_workers.parallel.peers import Peers
from cypris_workers.runner.interfaces import Adapters
from cypris_workers.runner.memory import Addition, captured_launches
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.tables import Table
from cypris_workers.sampling.logit_lines import widened


@dataclass
class _Kept:
    contents: SlotContents | HostCopy  # A LoRA's, or a soft prompt's.
    vocab_size: int = 0
    slot: int | None = None  # The last that it was put in.
    copied: torch.cuda.Event | None = None


class AdapterBank(Adapters):
    """It touches no device before `allocate`. Only `keep` may be called beside the steps."""

    def __init__(
        self, model: Model, config: DecoderConfig, options: AdapterConfig, peers: Peers, dtype: torch.dtype
    ) -> None:
        self._dtype, self._device = dtype, torch.device("cpu")
        self._vocabulary = config.vocab_size + options.extra_tokens
        self._switch = model.switch = Switch(extra_tokens=options.extra_tokens)
        self._kept: dict[int, _Kept] = {}
        self._loras: LoraSlots | None = None
        self._prompts: SoftPromptSlots | None = None
        if options.lora_slots:
            layout = SlotLayout(model, config, options, peers)
            self._loras = LoraSlots(layout, options.lora_slots, config.vocab_size, dtype)
            for layer, site in layout.sites.items():
                layer.switch, layer.site = self._switch, site
            for table in layout.tables:
                table.switch = self._switch
        if count := options.soft_prompt_slots:
            width = config.hidden if model.has_own_tables else model.get_parameter(model.embedding_name).shape[1]
            self._prompts = SoftPromptSlots(count, options.max_prompt_adapter_token, width, dtype, held=peers.is_first)
        self._kinds = [kind for kind in (self._loras, self._prompts) if kind]
        self.memory = sum((kind.memory for kind in self._kinds), Buffer())
        # A pass with LoRAs rounds every token's gate before its activation, which rows without one would notice.
        self._is_always_on = bool(self._loras) and invariance.required()
        self.modes = (True,) if self._is_always_on else (False, True)

    def needs(self, setup: Setup, placement: Placement, engine: EngineConfig) -> Addition:
        """Each forward graph has a twin with adapters, or is replaced by it."""
        launches = captured_launches(setup, placement, engine, sum(kind.costs.launches for kind in self._kinds))
        if self._is_always_on:
            launches -= captured_launches(setup, placement, engine)
        scratch = sum((kind.costs.scratch for kind in self._kinds), Buffer())
        return Addition("adapters", self.memory, scratch, launches=launches)

    def allocate(self, sizes: Sizes, device: torch.device) -> list[Table]:
        self._device = torch.empty(0, device=device).device  # With its index, which another thread needs.
        return [table for kind in self._kinds for table in kind.allocate(sizes.rows + 1, device)]

    def keep(self, adapter: int, weights: Lora | SoftPrompt) -> int:
        """Returns the bytes of host memory that it takes."""
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            if isinstance(weights, Lora):
                if not self._loras:
                    raise StartupError("the server has no room for LoRA adapters: start it with --enable-lora")
                contents = self._loras.layout.contents_of(weights, self._dtype, self._device)
                self._kept[adapter] = _Kept(contents, weights.vocab_size)
                return sum(part.nbytes for part in contents)
            if not self._prompts:
                raise StartupError("the server has no room for soft prompts: start it with --enable-prompt-adapter")
            self._kept[adapter] = _Kept(embeddings := self._prompts.contents_of(weights, self._device))
            return embeddings.nbytes

    def drop(self, adapter: int) -> None:
        if (kept := self._kept.pop(adapter, None)) and kept.copied:
            kept.copied.synchronize()  # The card may not have read its memory yet.

    def take_in(self, step: Step) -> bool:
        for adapter, slot in step.installs:
            self._install(self._kept[adapter], slot)
        loras, prompts = self._loras, self._prompts
        for new in step.new_rows:
            own = self._kept[new.adapter].slot if new.adapter else None
            if loras:
                loras.assign(new.row, None if new.virtual_tokens else own)
            if prompts:
                prompts.assign(new, own if new.virtual_tokens else None)
        if self._is_always_on:
            return True
        return bool((prompts and prompts.are_read_by(step)) or (loras and not loras.rows.isdisjoint(step.rows)))

    @contextmanager
    def applied(self, rows: Tensor, positions: Tensor | None = None) -> Iterator[None]:
        """Without `positions`, soft prompts do not apply."""
        self._switch.loras = self._loras.select(rows) if self._loras else None
        if self._prompts and positions is not None:
            self._switch.soften = partial(self._prompts.soften, rows, positions)
        try:
            yield
        finally:
            self._switch.loras = self._switch.soften = None

    def logits(self, model: Model, stream: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None or not self._loras:
            return widened(model.logits(stream), self._vocabulary)
        with self.applied(rows):
            return self._loras.close_vocabularies(widened(model.logits(stream), self._vocabulary), rows)

    def _install(self, kept: _Kept, slot: int) -> None:
        kept.slot = slot
        if isinstance(kept.contents, SlotContents):
            assert self._loras
            self._loras.install(slot, kept.contents, kept.vocab_size)
        else:
            assert self._prompts
            self._prompts.install(slot, kept.contents)
        if self._device.type == "cuda":
            kept.copied = torch.cuda.Event()
            kept.copied.record()
