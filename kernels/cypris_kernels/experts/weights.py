"""A mixture of experts as the kernels take it. Every tensor is contiguous, and plain experts have the tokens' type."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from cypris_kernels.packed.layout import Packed


class Routing(NamedTuple):
    """How a token's logits become its experts and their weights. Of equal scores, the lower expert wins."""

    chosen: int  # Experts for each token.
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalized: bool = False  # The chosen scores add up to 1. After a softmax, that is a softmax over the chosen.
    factor: float = 1.0  # It multiplies the weights last.
    groups: int = 1  # Equal runs of experts. Only those in a token's best `kept_groups` can be chosen.
    kept_groups: int = 1
    group_best: int = 1  # A group is ranked by its best score, or by the sum of its best 2.


@dataclass(frozen=True)
class Router:
    routing: Routing
    weight: Tensor  # [experts, hidden], in the tokens' type or float32. Logits are float32 either way.
    bias: Tensor | None = None  # [experts], added to the logits.
    correction: Tensor | None = None  # [experts] float32, added to the scores for choosing, but not for weighing.

    def __post_init__(self) -> None:
        routing, (size, rest) = self.routing, divmod(len(self.weight), self.routing.groups)
        assert not rest and 1 <= routing.kept_groups <= routing.groups and 1 <= routing.group_best <= min(2, size)
        assert 1 <= routing.chosen <= routing.kept_groups * size


@dataclass(frozen=True)
class Projection:
    """One matrix of every expert."""

    weight: Tensor | Packed  # [experts * outputs, inputs]: the rows of all experts in turn.
    bias: Tensor | None = None  # [experts * outputs]
    orders: Tensor | None = None  # [experts, columns] int32: each expert's own `Packed.order`, which it replaces.

    @property
    def all_orders(self) -> Tensor | None:
        """Each expert's own, or the one that they share."""
        return self.weight.order if self.orders is None and isinstance(self.weight, Packed) else self.orders

    @property
    def bits(self) -> int:
        return 8 * self.weight.element_size() if isinstance(self.weight, Tensor) else self.weight.layout.bits

    @property
    def inputs(self) -> int:
        return self.weight.shape[1] if isinstance(self.weight, Tensor) else self.weight.layout.inputs


class Clamp(NamedTuple):
    """gpt-oss's activation: gate * sigmoid(slope * gate) * (up + 1), with gate and |up| cut off at the limit."""

    limit: float
    slope: float


@dataclass(frozen=True)
class Experts:
    count: int
    # One projection in which each expert has its gate rows and then its up rows; or the gate's and the up's own,
    # where their layouts or orders differ.
    gate_up: tuple[Projection] | tuple[Projection, Projection]
    down: Projection
    clamp: Clamp | None = None  # Without it, silu(gate) * up.

    def __post_init__(self) -> None:
        assert len(self.down.weight) == self.count * self.hidden
        assert all(len(part.weight) * len(self.gate_up) == 2 * self.count * self.width for part in self.gate_up)

    @property
    def hidden(self) -> int:
        return self.gate_up[0].inputs

    @property
    def width(self) -> int:
        return self.down.inputs
