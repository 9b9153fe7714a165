"""Drafts from a smaller model with the same tokenizer."""

import logging
from typing import Any

import msgspec
from torch import Tensor

from cypris_kernels.paged import Tokens
from cypris_proto.description import DrafterDescription, TextInterface
from cypris_proto.errors import StartupError
from cypris_workers.loading.shard import Shard
from cypris_workers.speculation.network_drafter import NetworkDrafter

LEAST_AGREEMENT = 0.95  # Models of one family differ in a few reserved tokens.

log = logging.getLogger(__name__)


class DraftModel(NetworkDrafter):
    def __init__(self, draft: Shard, target: Shard, longest_length: int) -> None:
        if draft.config.recurrence:
            raise StartupError("its recurrent layers cannot take back a rejected draft")
        size, length = draft.placement.device_bytes, min(longest_length, draft.config.rotary.default_length)
        description = DrafterDescription("draft_model", size / target.weight_bytes, length)
        super().__init__(description, draft, size, draft.setup, target.setup)
        self._loader, self.is_capturable = draft, draft.model.is_capturable

    def check_text(self, text: TextInterface) -> None:
        try:
            definition = self._loader.text().tokenizer.definition
        except StartupError as error:
            log.warning("Taking the draft model's tokens to be the model's, because %s.", error)
            return
        if definition == text.tokenizer.definition:
            return
        own, models = _tokens(definition), _tokens(text.tokenizer.definition)
        if (same := len(own & models)) < LEAST_AGREEMENT * min(len(own), len(models)):
            raise StartupError(
                f"it has another tokenizer than the model: only {same:,} of its {len(own):,} tokens have the same id"
            )

    def _inputs_for(self, count: int) -> tuple[Tensor, Tokens]:
        token_ids, tokens = self._network.inputs.advance(count)
        return token_ids.clamp_(max=self._config.vocab_size - 1), tokens  # The model or an adapter may have more.


def _tokens(definition: bytes) -> set[tuple[str, int]]:
    vocabulary: Any = msgspec.json.decode(definition)["model"]["vocab"]
    if isinstance(vocabulary, dict):
        return set(vocabulary.items())
    return {(piece, index) for index, (piece, _) in enumerate(vocabulary)}  # A unigram model's, with their scores.
