"""--pooler-config, which changes a model's recipe."""

from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from cypris_proto.errors import StartupError
from cypris_workers.pooling.recipe import Mode, Normalize, Recipe, Stage, Truncate

POOLING_TYPES: dict[str, Mode] = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean", "MAX": "max"}


class PoolerConfig(Struct, forbid_unknown_fields=True):
    """vLLM's keys, of several releases."""

    pooling_type: str | None = None
    seq_pooling_type: str | None = None
    normalize: bool | None = None
    softmax: bool | None = None
    activation: bool | None = None
    use_activation: bool | None = None  # For an embedding, it is `normalize`.
    dimensions: int | None = None

    @classmethod
    def of(cls, given: dict[str, Any] | None) -> "PoolerConfig":
        try:
            return msgspec.convert({key: value for key, value in (given or {}).items() if value is not None}, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"--pooler-config: {error}. Its keys are {', '.join(cls.__struct_fields__)}") from None

    def applied_to(self, recipe: Recipe, hidden: int) -> Recipe:
        if (kind := self._agreed("pooling_type", "seq_pooling_type")) is not None:
            if kind.upper() not in POOLING_TYPES:
                raise StartupError(f"--pooler-config has the pooling type {kind!r}, and not {', '.join(POOLING_TYPES)}")
            recipe = replace(recipe, modes=(POOLING_TYPES[kind.upper()],))
        return self._for_embeddings(recipe) if recipe.task == "embed" else self._for_scores(recipe, hidden)

    def _for_embeddings(self, recipe: Recipe) -> Recipe:
        if self.softmax or self.activation:
            raise StartupError("--pooler-config has softmax or activation, which are for scores: this model embeds")
        if self.dimensions is not None and self.dimensions < 1:
            raise StartupError("the dimensions of --pooler-config must be at least 1")
        stages, normalizes = list(recipe.stages), self._agreed("normalize", "use_activation")
        if normalizes is None and not self.dimensions:
            return recipe
        cuts: list[Stage] = [stages.pop()] if stages and isinstance(stages[-1], Truncate) else []
        if stages[-1:] == [Normalize()]:
            stages.pop()
            normalizes = normalizes is not False
        stages += [Truncate(self.dimensions)] if self.dimensions else cuts
        return replace(recipe, stages=(*stages, Normalize()) if normalizes else tuple(stages))

    def _for_scores(self, recipe: Recipe, hidden: int) -> Recipe:
        if self.normalize or self.dimensions is not None:
            raise StartupError(
                "--pooler-config has normalize or dimensions, which are for embeddings: this model scores"
            )
        if (activates := self._agreed("use_activation", "activation", "softmax")) is None:
            return recipe
        if not activates:
            return replace(recipe, activation="none")
        return replace(recipe, activation="sigmoid" if recipe.widths(hidden)[-1] == 1 else "softmax")

    def _agreed(self, *synonyms: str) -> Any:
        given = {name: value for name in synonyms if (value := getattr(self, name)) is not None}
        if len(set(given.values())) > 1:
            raise StartupError(f"in --pooler-config, {' and '.join(given)} mean the same, but differ")
        return next(iter(given.values()), None)
