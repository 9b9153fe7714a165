"""What a config.json says about the kind of its model, as far as pooling goes by that."""

import re
from dataclasses import dataclass

from cypris_workers.checkpoint.folder import Folder
from cypris_workers.checkpoint.json_files import Json, architecture_in
from cypris_workers.models.bert import ENCODERS
from cypris_workers.models.families import NATIVE
from cypris_workers.pooling.family import lacks_prefix

CLASSIFIER = "ForSequenceClassification"
DECODER_TYPES = {name for family in NATIVE for name in family.MODEL_TYPES}


@dataclass(frozen=True)
class Labels:
    raw: Json

    @property
    def architecture(self) -> str:
        return architecture_in(self.raw) or ""

    @property
    def model_type(self) -> str:
        return str(self.raw.get("model_type"))

    @property
    def title(self) -> str:
        return self.architecture or self.model_type

    @property
    def is_encoder(self) -> bool:
        return self.model_type in ENCODERS and not self.raw.get("is_decoder")

    @property
    def is_native_decoder(self) -> bool:
        return self.model_type in DECODER_TYPES

    @property
    def is_two_way_gemma(self) -> bool:
        return self.model_type == "gemma3_text" and bool(self.raw.get("use_bidirectional_attention"))

    @property
    def sees_ahead(self) -> bool:
        return self.is_encoder or self.is_two_way_gemma or self.raw.get("is_causal") is False

    def is_headless(self, weights: Folder | None) -> bool:
        """Whether it cannot predict tokens. With `weights`, their names may overrule the label of a causal LM."""
        if self.is_encoder or self.is_two_way_gemma:
            return True
        if not self.is_native_decoder:
            return False
        # Another class with this model_type, such as a LlamaEncoderModel, computes something else with its own code.
        stem = self.model_type.removesuffix("_text").replace("_", "")
        pattern = f"{stem}(?:text)?(?:(?P<bare>Model|{CLASSIFIER})|ForCausalLM|LMHeadModel)"
        own = re.fullmatch(pattern, self.architecture, re.IGNORECASE)
        if self.architecture and not own:
            return False
        if own and own["bare"]:
            return True
        if not weights:
            return False
        is_untied = self.raw.get("tie_word_embeddings") is False  # Qwen3-Embedding, for one, calls itself a causal LM.
        return lacks_prefix(weights.stored) or (is_untied and not any("lm_head." in name for name in weights.stored))
