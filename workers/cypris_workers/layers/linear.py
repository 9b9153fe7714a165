"""Linear layers and the embedding table. Their weights may be plain or packed."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from cypris_kernels.packed import look_up, stacked_linear
from cypris_workers.formats.quantized import Quantized
from cypris_workers.layers.parameters import Matrix, blank


class MergedLinear(Matrix):
    """Several projections of one input, as one matrix product."""

    def __init__(self, inputs: int, parts: Mapping[str, int], *, bias: bool = False, gated: bool = False) -> None:
        """With `gated`, the first half of the outputs goes through SiLU and multiplies the second."""
        super().__init__(inputs, parts)
        self.bias = blank(sum(parts.values())) if bias else None
        self._gated = gated

    def forward(self, x: Tensor) -> Tensor:
        return stacked_linear(x, self.stack, self.bias, self._gated)


class Linear(MergedLinear):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(inputs, {"": outputs}, bias=bias)


class Embedding(Matrix):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__(width, {"": vocab_size})

    def place(self, forms: Sequence[Quantized | None], dtype: torch.dtype, device: torch.device) -> None:
        super().place(forms, dtype, device)
        self._dtype = dtype

    def forward(self, token_ids: Tensor) -> Tensor:
        return look_up(self.stack[0], token_ids, self._dtype)

    def unembed(self, hidden: Tensor) -> Tensor:
        """The logits of a model whose head is tied to this table."""
        return stacked_linear(hidden, self.stack, None, False)
