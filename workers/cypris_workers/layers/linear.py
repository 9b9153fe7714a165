"""Linear layers and the embedding table."""

from torch import Tensor, nn

from cypris_kernels.linear import linear
from cypris_workers.layers.parameters import Merged, blank


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False, gated: bool = False) -> None:
        """With `gated`, the first half of the outputs goes through SiLU and multiplies the second."""
        super().__init__()
        self.weight = blank(outputs, inputs)
        self.bias = blank(outputs) if bias else None
        self._gated = gated

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, gated=self._gated)


class MergedLinear(Linear, Merged):
    """Several projections of one input, as one matrix product."""

    def __init__(self, inputs: int, parts: dict[str, int], *, bias: bool = False, gated: bool = False) -> None:
        super().__init__(inputs, sum(parts.values()), bias=bias, gated=gated)
        self.parts = parts


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = blank(vocab_size, width)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.weight[token_ids]

    def unembed(self, hidden: Tensor) -> Tensor:
        """The logits of a model whose head is tied to this table."""
        return linear(hidden, self.weight)
