"""RMS norm and layer norm."""

from torch import Tensor, nn

from cypris_kernels.norm import RMS, NormStyle, add_norm
from cypris_workers.layers.parameters import blank


class Norm(nn.Module):
    def __init__(self, shape: tuple[int, ...], eps: float, style: NormStyle = RMS, *, bias: bool = False) -> None:
        """Over the last dimension."""
        super().__init__()
        self.weight = blank(*shape)
        self.bias = blank(*shape) if bias else None
        self.eps, self.style = eps, style

    def forward(self, stream: Tensor, update: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Add the previous block's `update` to the residual `stream`, in place, and return its norm."""
        return add_norm(stream, update, self.weight, self.eps, self.style, self.bias, out)
