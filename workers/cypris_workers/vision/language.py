"""The language model of a vision-language checkpoint: any family, under other names and beside a tower."""

from collections.abc import Collection
from dataclasses import replace

from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.json_files import Json, architecture_in, section
from cypris_workers.checkpoint.sources import Source, changed
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.family import Family
from cypris_workers.models.model import Model
from cypris_workers.vision.wiring import Wiring

# How checkpoints begin its tensors' names, and how it would on its own. The first that fits counts.
PREFIXES = {
    "model.language_model.model.": "model.",
    "model.language_model.lm_head.": "lm_head.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.": "",
    "llm.": "",
    "": "",
}
TEXT_IN_A_WHOLE_PROMPT = 1024  # Tokens, for which a step has room beside one image.


class LanguageModel:
    def __init__(self, family: Family, wiring: Wiring, raw: Json) -> None:
        self.family, self._wiring, self._raw = family, wiring, raw
        self._stored: Collection[str] = ()
        self._own_names: Collection[str] = ()
        self._prefixes: dict[str, str] = {}  # The checkpoint's, by the first word of the model's own names.

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        name = architecture_in(self._raw) or self._wiring.architectures[0]
        config = replace(self.family.decoder(options), architecture=name)
        self._hidden = config.hidden
        if options.language_model_only or not self._wiring.whole_span:
            return config
        return replace(config, looks_ahead=True, least_step_tokens=self._longest_span())

    def build(self, config: DecoderConfig, held: range) -> Model:
        return self.family.build(config, held)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        if stored is not self._stored:
            keys = {_own_name(key): key for key in stored if not self._wiring.is_of_tower(key)}
            self._stored, self._own_names = stored, keys
            self._prefixes = {own.partition(".")[0]: _prefix_of(key) for own, key in keys.items()}
        source = self.family.source(name, shape, self._own_names)
        if source.name == "lm_head.bias" and stored and source.name not in self._own_names:
            # transformers gives such a model a head without one, whatever its language model has.
            source = changed("lm_head.weight", (*shape, self._hidden), shape, lambda head: head.new_zeros(shape))
        prefix = self._prefixes.get(source.name.partition(".")[0], self._wiring.prefix)
        if not source.name.startswith(PREFIXES[prefix]):
            return source
        return source._replace(name=prefix + source.name.removeprefix(PREFIXES[prefix]))

    def ignores(self, name: str) -> bool:
        return self._wiring.is_of_tower(name) or self.family.ignores(_own_name(name))

    def _longest_span(self) -> int:
        if self._wiring.whole_span == "image":
            return int(self._raw.get("mm_tokens_per_image") or 256)
        vision = section(self._raw, "vision_config")
        return int(vision.get("image_size", 224) // vision.get("patch_size", 14)) ** 2 + TEXT_IN_A_WHOLE_PROMPT


def _prefix_of(key: str) -> str:
    return next(filter(key.startswith, PREFIXES))


def _own_name(key: str) -> str:
    return PREFIXES[prefix := _prefix_of(key)] + key.removeprefix(prefix)
