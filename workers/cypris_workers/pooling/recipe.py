"""How a prompt's hidden states become its vector."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cypris_proto.errors import StartupError
from cypris_proto.pooling import PoolingInterface, ScoreActivation, Side
from cypris_workers.checkpoint.base import Weights

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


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
