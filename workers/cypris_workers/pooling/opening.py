"""Makes a checkpoint's `PoolingFamily`: its own recipe, changed by its files and then by --pooler-config."""

from dataclasses import replace

from cypris_proto.config import EngineConfig, ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.opening import folder_with_weights
from cypris_workers.checkpoint.repository import Repository
from cypris_workers.models.bert import ENCODERS
from cypris_workers.models.families import read_family
from cypris_workers.models.family import Family
from cypris_workers.models.native import Native, read_keys
from cypris_workers.pooling.family import PoolingFamily
from cypris_workers.pooling.labels import Labels
from cypris_workers.pooling.overrides import PoolerConfig
from cypris_workers.pooling.plain_recipes import plain_recipe
from cypris_workers.pooling.sentence_files import SentenceFiles
from cypris_workers.vision.language import LanguageModel
from cypris_workers.vision.wiring import find_wiring

THOSE_THAT_POOL = f"Those that pool are the encoders {', '.join(ENCODERS)}, and the decoders with a native family"


class PoolingOpener:
    def __init__(self, checkpoint: Checkpoint, options: ModelConfig, engine: EngineConfig) -> None:
        self._task, self._engine, self._weights = options.task, engine, folder_with_weights(checkpoint, options)
        self._overrides = PoolerConfig.of(options.pooler_config)
        self.labels, self.files = Labels(checkpoint.config), SentenceFiles(checkpoint.folder, Repository.of(options))
        self.is_headless = self.labels.is_headless(self._weights if self.files.exist else None)

    def only_pooling(self) -> PoolingFamily:
        return self._open(self._read_family(), generates=False)

    def also_pooling(self, family: Family) -> PoolingFamily:
        """It goes on generating."""
        return self._open(family, generates=True)

    def _read_family(self) -> Family:
        labels = self.labels
        if labels.is_encoder:
            return read_keys(ENCODERS[labels.model_type], labels.raw)
        if not labels.is_native_decoder and not find_wiring(labels.raw):
            raise self._cannot_pool()
        raw = labels.raw | ({"architectures": None} if self.is_headless else {})
        if labels.is_two_way_gemma:
            window = raw.get("sliding_window", 4096)  # Of both sides together.
            raw["sliding_window"] = window // 2 if type(window) is int else window
            raw["use_bidirectional_attention"] = None
        return read_family(raw)

    def _open(self, family: Family, *, generates: bool) -> PoolingFamily:
        labels, native = self.labels, family.family if isinstance(family, LanguageModel) else family
        if not isinstance(native, Native):
            raise self._cannot_pool()
        if self._engine.adapters.has_slots:
            raise StartupError("pooling does not work with --enable-lora or --enable-prompt-adapter")
        if self._engine.speculation.drafts and not generates:
            raise StartupError("speculative decoding does not work with a model that only pools")
        if labels.sees_ahead and generates and any(native.windows()):
            raise StartupError("sliding windows that see ahead need --task embed")

        recipe = self.files.recipe(plain_recipe(labels, native, self._task, has_files=self.files.exist))
        if self._task not in ("auto", "pooling", recipe.task):
            lack = "no classifier" if self._task == "score" else "the modules of a cross-encoder"
            raise StartupError(f"--task {self._task}, but this {labels.title} has {lack}")
        if self._engine.max_model_len and not generates:
            recipe = replace(recipe, longest=None)
        recipe = self._overrides.applied_to(recipe, native.hidden_size)
        if generates:  # What would fail later must not keep it from generating.
            recipe.widths(native.hidden_size)
            if self._weights:
                recipe.side_weights()
        name = labels.architecture or native.ARCHITECTURES[0]
        return PoolingFamily(family, recipe, name, generates=generates, sees_ahead=labels.sees_ahead)

    def _cannot_pool(self) -> StartupError:
        return StartupError(f"the architecture {self.labels.title} cannot pool. {THOSE_THAT_POOL}")
