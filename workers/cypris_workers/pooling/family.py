"""A native family as it is when it pools: with a recipe's stages, and perhaps without its own head."""

from collections.abc import Collection
from dataclasses import replace

from cypris_proto.config import ModelConfig
from cypris_proto.description import Abilities
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.sources import Source, has_layer
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.family import Family
from cypris_workers.models.model import Model
from cypris_workers.pooling.head import HEAD, Head
from cypris_workers.pooling.recipe import Dense, Recipe

PREFIX = "model."  # A checkpoint without a head lacks it.


def lacks_prefix(stored: Collection[str]) -> bool:
    return any(name.startswith("layers.") for name in stored)


class PoolingFamily:
    def __init__(self, wiring: Family, recipe: Recipe, name: str, *, generates: bool, sees_ahead: bool) -> None:
        self.wiring, self.recipe, self.sees_ahead = wiring, recipe, sees_ahead
        self._name, self._generates = name, generates
        self._seen: Collection[str] = ()
        self._prefixed: set[str] = set()

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        config = replace(self.wiring.decoder(options), architecture=self._name, generates=self._generates)
        if not self.sees_ahead:
            return config
        if config.recurrence:
            raise StartupError("config.json has is_causal false, which recurrent layers cannot follow")
        windows = [window and window + 1 for window in config.windows]  # A token sees so many on each side.
        return replace(config, looks_ahead=True, is_encoder=not self._generates, windows=windows)

    def abilities(self, config: DecoderConfig) -> Abilities:
        return Abilities(config.generates, self.recipe.interface(config.hidden, self.sees_ahead))

    def build(self, config: DecoderConfig, held: range) -> Model:
        model = self.wiring.build(config, held)
        if held.stop == len(config.windows):
            model.add_module(HEAD, Head(self.recipe.stages))
        return model

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        if name.startswith(HEAD):
            _, index, kind = name.split(".")
            stage = self.recipe.stages[int(index)]
            assert isinstance(stage, Dense)
            bare = stage.name.partition(".")[2]
            return Source(f"{bare if bare and has_layer(stored, bare) else stage.name}.{kind}", shape)
        if stored is not self._seen:
            self._seen, self._prefixed = stored, {PREFIX + key for key in stored} if lacks_prefix(stored) else set()
        if not self._prefixed:
            return self.wiring.source(name, shape, stored)
        source = self.wiring.source(name, shape, self._prefixed)
        return source._replace(name=source.name.removeprefix(PREFIX))

    def ignores(self, name: str) -> bool:
        return self.wiring.ignores(name) or (not self._generates and name.startswith(("lm_head.", "score.")))
