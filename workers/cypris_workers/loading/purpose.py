"""Decides whether a model generates, pools or does both, from --task, its architecture and its files."""

import re
from dataclasses import replace
from typing import Any

import msgspec

from cypris_proto.config import EngineConfig, ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.bounds import Size
from cypris_workers.checkpoint.folder import Folder
from cypris_workers.checkpoint.repository import Repository
from cypris_workers.models.bert import ENCODERS, Bert
from cypris_workers.models.families import NATIVE, read_family
from cypris_workers.models.family import Family
from cypris_workers.models.native import Native, read_keys
from cypris_workers.pooling.family import PoolingFamily, lacks_prefix
from cypris_workers.pooling.recipe import Dense, Normalize, PoolerConfig, Recipe
from cypris_workers.pooling.sentence_files import SentenceFiles, score_activation
from cypris_workers.remarks import remarks
from cypris_workers.vision.language import LanguageModel
from cypris_workers.vision.wiring import find_wiring

CLASSIFIER = "ForSequenceClassification"
PLAIN_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
DECODER_TYPES = {name for family in NATIVE for name in family.MODEL_TYPES}
SERVED = f"Those that pool are the encoders {', '.join(ENCODERS)}, and the decoders with a native family"


def choose_family(checkpoint: Checkpoint, options: ModelConfig, engine: EngineConfig) -> Family:
    """A `PoolingFamily`, unless the model only generates."""
    return _Choice(checkpoint, options, engine).family()


class _Choice:
    def __init__(self, checkpoint: Checkpoint, options: ModelConfig, engine: EngineConfig) -> None:
        self._raw, self._options, self._engine = checkpoint.config, options, engine
        self._files = SentenceFiles(checkpoint.folder, Repository.of(options))
        self._overrides = PoolerConfig.of(options.pooler_config)
        names, self._type = self._raw.get("architectures"), str(self._raw.get("model_type"))
        self._name = str(names[0]) if isinstance(names, list) and names else ""
        self._is_encoder = self._type in ENCODERS and not self._raw.get("is_decoder")
        self._is_two_way_gemma = self._type == "gemma3_text" and bool(self._raw.get("use_bidirectional_attention"))
        self._sees_ahead = self._is_encoder or self._is_two_way_gemma or self._raw.get("is_causal") is False
        self._weights = checkpoint if isinstance(checkpoint, Folder) and options.load_format != "dummy" else None
        self._is_headless = self._is_encoder or self._is_two_way_gemma or self._is_bare_decoder()

    def family(self) -> Family:
        task, title = self._options.task, self._name or self._type
        if task == "generate" and self._is_headless:
            raise StartupError(f"--task generate, but this {title} has no head that predicts the next token")
        if task == "generate" and self._options.pooler_config:
            raise StartupError("--pooler-config cannot apply with --task generate")
        if task not in ("auto", "generate") or self._is_headless:
            return self._pooling(self._wiring(), generates=False)
        try:
            family = read_family(self._raw)
        except StartupError as error:
            raise StartupError(f"{error}. {SERVED}") if self._files.exist else error from None
        if self._sees_ahead:
            remarks.warning("config.json has is_causal false, but text is generated with causal attention.")
        if task == "generate" or not (self._files.exist or self._options.pooler_config):
            return family
        try:
            return self._pooling(family, generates=True)
        except StartupError as error:
            if self._options.pooler_config:
                raise
            remarks.warning("The model generates, but serves no embeddings: %s.", error)
            return family

    def _is_bare_decoder(self) -> bool:
        if self._type not in DECODER_TYPES:
            return False
        # Another class with this model_type, such as a LlamaEncoderModel, computes something else with its own code.
        stem = self._type.removesuffix("_text").replace("_", "")
        own = re.fullmatch(f"{stem}(?:text)?(?:(Model|{CLASSIFIER})|ForCausalLM|LMHeadModel)", self._name, re.I)
        if self._name and not own:
            return False
        if own and own[1]:
            return True
        if not (self._files.exist and self._weights):
            return False
        stored = self._weights.stored  # Qwen3-Embedding, for one, calls itself a causal LM.
        is_untied = self._raw.get("tie_word_embeddings") is False
        return lacks_prefix(stored) or (is_untied and not any("lm_head." in name for name in stored))

    def _wiring(self) -> Family:
        if self._is_encoder:
            return read_keys(ENCODERS[self._type], self._raw)
        if self._type not in DECODER_TYPES and not find_wiring(self._raw):
            raise self._cannot_pool()
        raw = self._raw | {"architectures": None} if self._is_headless else self._raw
        if self._is_two_way_gemma:  # Its window is that of both sides together.
            window = raw.get("sliding_window", 4096)
            raw |= {
                "use_bidirectional_attention": None,
                "sliding_window": window // 2 if type(window) is int else window,
            }
        return read_family(raw)

    def _pooling(self, family: Family, *, generates: bool) -> PoolingFamily:
        if not isinstance(native := family.family if isinstance(family, LanguageModel) else family, Native):
            raise self._cannot_pool()
        if self._engine.adapters.has_slots:
            raise StartupError("pooling does not work with --enable-lora or --enable-prompt-adapter")
        if self._engine.speculation.drafts and not generates:
            raise StartupError("speculative decoding does not work with a model that only pools")
        if self._sees_ahead and generates and any(native.windows()):
            raise StartupError("sliding windows that see ahead need --task embed")
        task, recipe = self._options.task, self._files.recipe(self._plain(native))
        if task not in ("auto", "pooling", recipe.task):
            lack = "no classifier" if task == "score" else "the modules of a cross-encoder"
            raise StartupError(f"--task {task}, but this {self._name or self._type} has {lack}")
        if self._engine.max_model_len and not generates:
            recipe = replace(recipe, longest=None)
        recipe = self._overrides.applied_to(recipe, native.hidden_size)
        if generates:  # What would fail later must not keep it from generating.
            recipe.widths(native.hidden_size)
            if self._weights:
                recipe.side_weights()
        name = self._name or native.ARCHITECTURES[0]
        return PoolingFamily(family, recipe, name, generates=generates, sees_ahead=self._sees_ahead)

    def _plain(self, family: Native) -> Recipe:
        if self._name.endswith(CLASSIFIER) and self._options.task != "embed":
            return self._classifier(family)
        is_known = not self._name or self._name.endswith(PLAIN_ENCODERS) or self._files.exist
        if self._is_encoder and not is_known and self._options.task != "embed":
            raise StartupError(f"the head of a {self._name} is not supported. --task embed serves the encoder under it")
        return Recipe(modes=("mean",)) if self._sees_ahead else Recipe(modes=("lasttoken",), stages=(Normalize(),))

    def _classifier(self, family: Native) -> Recipe:
        try:
            keys = msgspec.convert(self._raw, _ClassifierKeys)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json is not that of a {self._name}: {error}") from None
        labels = len(keys.id2label) if keys.id2label else keys.num_labels
        stated = keys.sentence_transformers.get("activation_fn") or keys.sbert_ce_default_activation_function
        activation = score_activation(str(stated), "config.json") if stated else "sigmoid" if labels == 1 else "none"
        width = family.hidden_size
        if isinstance(family, Bert):
            first, between, second = family.CLASSIFIER
            stages = (Dense(first, width, width, between), Dense(second, width, labels))
            return Recipe(modes=("cls",), stages=stages, task="score", activation=activation)
        score = Dense("score", width, labels, bias=False)
        padding = None if self._sees_ahead else keys.pad_token_id
        return Recipe(modes=("lasttoken",), stages=(score,), task="score", activation=activation, unread_end=padding)

    def _cannot_pool(self) -> StartupError:
        return StartupError(f"the architecture {self._name or self._type} cannot pool. {SERVED}")


class _ClassifierKeys(msgspec.Struct):
    id2label: dict[str, Any] | None = None
    num_labels: Size = 2
    pad_token_id: int | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None
