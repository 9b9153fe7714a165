"""RMS norm."""

from torch import Tensor, nn

from cypris_kernels.norm import add_rms_norm
from cypris_workers.layers.parameters import blank


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = blank(width)
        self.eps = eps

    def forward(self, stream: Tensor, update: Tensor | None) -> Tensor:
        """Add the previous block's `update` to the residual `stream`, in place, and return its norm."""
        return add_rms_norm(stream, update, self.weight, self.eps)
