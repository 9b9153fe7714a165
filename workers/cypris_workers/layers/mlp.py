"""The feed-forward block."""

from torch import Tensor, nn

from cypris_kernels.activation import Activation, activate
from cypris_workers.layers.linear import Linear, MergedLinear
from cypris_workers.layers.splitting import Splittable
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share


class Mlp(nn.Module, Splittable):
    def __init__(
        self, hidden: int, width: int, activation: Activation = "silu", *, gated: bool = True, bias: bool = False
    ) -> None:
        super().__init__()
        self._activation, self._gated, self._fused = activation, gated, gated and activation == "silu"
        parts = {"gate_proj": width, "up_proj": width} if gated else {"up_proj": width}
        self.gate_up_proj = MergedLinear(hidden, parts, bias=bias, gated=self._fused)
        self.down_proj = Linear(width, hidden, bias=bias)

    def split(self, share: Share, peers: Peers) -> None:
        """Neurons may go to any rank. So it takes those of whole groups of the down projection."""
        neurons = self.down_proj.inputs_by_group(share.part_of(self.down_proj.inputs))
        self.gate_up_proj.keep_rows(*[neurons] * len(self.gate_up_proj.parts))
        self.down_proj.keep_inputs(neurons, peers)

    def forward(self, x: Tensor) -> Tensor:
        wide = self.gate_up_proj.forward(x)
        return self.down_proj.forward(wide if self._fused else activate(wide, self._activation, self._gated))
