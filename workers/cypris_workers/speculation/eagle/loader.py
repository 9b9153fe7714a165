"""Checks an EAGLE-3 head against its target and its own tensors, and loads all of it onto a rank."""

from collections.abc import Collection
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from cypris_proto.config import ModelConfig, ParallelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.folder import Folder
from cypris_workers.checkpoint.opening import folder_with_weights
from cypris_workers.checkpoint.sources import unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.layers.parameters import matrix_names, tensor_shapes
from cypris_workers.loading.banks import Matched
from cypris_workers.loading.checking import check_tensors
from cypris_workers.loading.filling import draw_tensors, load_tensors
from cypris_workers.loading.placement import Placement
from cypris_workers.loading.splitting import take_share
from cypris_workers.models.causal_lm import CausalLM
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.model import Model
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import share_of
from cypris_workers.speculation.eagle.config import HeadConfig
from cypris_workers.speculation.eagle.head import EagleHead

OFFSETS = "d2t"  # For each token of the draft vocabulary, its id in the target's less its own.
FOR_TRAINING = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")


class HeadLoader:
    """Like a model's loader, it touches no device before `allocate`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        target: DecoderConfig,
        target_model: Model,
        options: ModelConfig,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        if not isinstance(target_model, CausalLM):
            raise StartupError(
                f"an EAGLE-3 head cannot read the layers of {target.architecture}, which runs through transformers: "
                "use a draft model or n-gram lookup"
            )
        self._options, self._device = options, device
        # Without its files, as in a plan, the config must do.
        folder = folder_with_weights(checkpoint, options)
        head = HeadConfig.read(checkpoint.config)
        self.taps = head.taps_in(target)
        if folder:
            parts = {part for key in folder.stored for part in key.split(".")}
        elif head.hidden_size != target.hidden or "speculators_model_type" in checkpoint.config:
            parts = {"lm_head", "embed_tokens"}
        else:
            parts = {"lm_head"}
        own_rope = msgspec.structs.replace(options, rope_scaling=None, rope_theta=None)  # These are the target's.
        self.config = replace(head.decoder(own_rope), head_norm="q_norm" in parts, tied_head=False)
        self.head = EagleHead(head, self.config, len(self.taps), parts, target_model)
        self._check_borrowing(target)

        self._is_narrowed = self.head.draft_vocab_size < target.vocab_size
        self._offsets = self._find_offsets(folder) if folder else None
        alone = Peers(ParallelConfig(), 0)
        whole = self._match_weights(folder) if folder else {}
        self._weights = take_share(self.head, whole, share_of(self.config, alone), alone)
        self._placement = Placement(self.head, self.head.trunk(), dtype, 0)
        self.weight_bytes = self._placement.device_bytes + self.head.draft_vocab_size * torch.int64.itemsize

    def allocate(self) -> EagleHead:
        """The head on its device. It can run, but computes noise until `fill` and then `finish` have returned."""
        self._placement.place(self._device)
        if self._is_narrowed or self._offsets:
            self.head.target_ids = torch.arange(self.head.draft_vocab_size, device=self._device)
        return self.head

    def fill(self) -> None:
        if self._options.load_format == "dummy":
            draw_tensors(self.head, self._options.seed or 0, 0)
            return
        if self._offsets and self.head.target_ids is not None:
            self.head.target_ids.copy_(_read_target_ids(self._offsets, self.config.vocab_size))
        load_tensors(self.head, self._weights, self._device)

    def finish(self) -> None:
        self._weights, self._offsets = {}, None
        self._placement.finish()

    def _check_borrowing(self, target: DecoderConfig) -> None:
        head, hidden = self.head, self.config.hidden
        if not head.lm_head and head.draft_vocab_size < target.vocab_size:
            raise StartupError("the EAGLE-3 head has a draft vocabulary, but no lm_head for it")
        if hidden != target.hidden and not (head.embed_tokens and head.lm_head):
            name = "lm_head" if head.embed_tokens else "embed_tokens"
            raise StartupError(f"the EAGLE-3 head has no {name}, and the model's is {target.hidden} wide, not {hidden}")

    def _find_offsets(self, checkpoint: Folder) -> Stored | None:
        offsets, size = checkpoint.stored.get(OFFSETS), self.head.draft_vocab_size
        if not offsets and self._is_narrowed:
            raise StartupError(f"the EAGLE-3 head has a draft vocabulary, but no {OFFSETS} to map it to the model's")
        if offsets and (offsets.shape != (size,) or offsets.dtype not in (torch.int32, torch.int64)):
            raise StartupError(f"{offsets} must hold an integer for each of the {size} tokens of the draft vocabulary")
        return offsets

    def _match_weights(self, checkpoint: Folder) -> Matched:
        shapes = tensor_shapes(self.head)
        keys, matrices = {name: _key_of(name, checkpoint.stored) for name in shapes}, matrix_names(self.head)
        needed = {keys[name]: shape for name, shape in shapes.items()}
        found = checkpoint.weights(needed, {keys[name] for name in matrices})
        check_tensors(needed, {key: tensor for key, tensor in found.items() if key not in (OFFSETS, *FOR_TRAINING)})
        return {name: found[key] if name in matrices else unpacked(found[key]) for name, key in keys.items()}


def _key_of(name: str, stored: Collection[str]) -> str:
    return name if any(key.startswith("midlayer.") for key in stored) else name.replace("midlayer.", "layers.0.")


def _read_target_ids(offsets: Stored, vocab_size: int) -> Tensor:
    ids = offsets.read() + torch.arange(offsets.shape[0])
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < len(ids):
        raise StartupError(f"{offsets} does not map the draft vocabulary to distinct tokens below {vocab_size}")
    return ids
