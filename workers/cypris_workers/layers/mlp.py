"""The feed-forward block."""

from torch import Tensor, nn

from cypris_workers.layers.linear import Linear, MergedLinear


class GatedMlp(nn.Module):
    def __init__(self, hidden: int, width: int, *, bias: bool) -> None:
        super().__init__()
        self.gate_up_proj = MergedLinear(hidden, {"gate_proj": width, "up_proj": width}, bias=bias, gated=True)
        self.down_proj = Linear(width, hidden, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj.forward(self.gate_up_proj.forward(x))
