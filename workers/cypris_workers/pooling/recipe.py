"""How a prompt's hidden states become its vector, and --pooler-config, which changes that."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from cypris_proto.errors import StartupError
from cypris_proto.pooling import PoolingInterface, ScoreActivation, Side
from cypris_workers.checkpoint.base import Weights

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
POOLING_TYPES: dict[str, Mode] = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean", "MAX": "max"}


class Dense(NamedTuple):
    name: str  # Of its layer in the checkpoint.
    inputs: int
    outputs: int
    activation: str = "Identity"  # A class of torch.nn.
    bias: bool = True


class Truncate(NamedTuple):
    outputs: int


@dataclass(frozen=True)
class Normalize:
    pass


Stage = Dense | Truncate | Normalize


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The modes' results are joined, and go through the stages. The other fields are those of `PoolingInterface`."""

    modes: tuple[Mode, ...]
    stages: tuple[Stage, ...] = ()
    side_weights: Callable[[], Weights] = dict  # Those of its stages that have files of their own.
    task: Literal["embed", "score"] = "embed"
    longest: int | None = None
    activation: ScoreActivation = "none"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    lower_case: bool = False
    truncation_side: Side = "right"
    unread_end: int | None = None

    @property
    def reads_one_token(self) -> bool:
        return self.modes in (("cls",), ("lasttoken",))

    def widths(self, hidden: int) -> list[int]:
        """Of the joined results, and after each stage."""
        widths = [len(self.modes) * hidden]
        for stage in self.stages:
            if isinstance(stage, Dense) and stage.inputs != widths[-1]:
                raise StartupError(f"{stage.name} takes {stage.inputs} numbers, but what precedes it has {widths[-1]}")
            if isinstance(stage, Truncate) and stage.outputs > widths[-1]:
                raise StartupError(f"embeddings of {widths[-1]} dimensions cannot be cut to {stage.outputs}")
            widths.append(widths[-1] if isinstance(stage, Normalize) else stage.outputs)
        return widths

    def interface(self, hidden: int, is_encoder: bool) -> PoolingInterface:
        return PoolingInterface(
            task=self.task,
            width=self.widths(hidden)[-1],
            is_encoder=is_encoder,
            reads_last_token=self.modes == ("lasttoken",),
            longest=self.longest,
            normalized=self.stages[-1:] == (Normalize(),),
            activation=self.activation,
            prompts=self.prompts,
            default_prompt=self.default_prompt,
            pools_prompt=self.pools_prompt,
            lower_case=self.lower_case,
            truncation_side=self.truncation_side,
            unread_end=self.unread_end,
        )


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
