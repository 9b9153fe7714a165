"""Mamba's block, with Jamba's norms on what steers the scan. Ranks divide its channels."""

import torch
from torch import Tensor, nn

from cypris_kernels.mamba.convolution import convolve
from cypris_kernels.mamba.scan import ScanInputs, ScanWeights, selective_scan
from cypris_kernels.mamba.selection import split_and_norm
from cypris_proto.description import Buffer
from cypris_workers.formats.cutting import Cut
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.costs import Costly, Costs
from cypris_workers.layers.linear import Linear
from cypris_workers.layers.norm import Norm
from cypris_workers.layers.parameters import blank
from cypris_workers.layers.splitting import Splittable
from cypris_workers.models.config import DecoderConfig
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share


class StepProjection(Linear):
    """The scan adds the bias. It is large beside the product, which a sum in 16 bits would round away."""

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, None)


class Mamba(nn.Module, Splittable, Costly):
    def __init__(
        self, config: DecoderConfig, layer: int, rank: int, eps: float, *, bias: bool, conv_bias: bool
    ) -> None:
        super().__init__()
        assert config.recurrence
        channels, modes, taps = config.recurrence.channels, config.recurrence.modes, config.recurrence.taps
        self.in_proj = Linear(config.hidden, 2 * channels, bias=bias)
        self.conv1d = nn.ParameterDict({"weight": blank(channels, 1, taps)})
        if conv_bias:
            self.conv1d["bias"] = blank(channels)
        self.x_proj = Linear(channels, rank + 2 * modes)
        self.dt_layernorm, self.b_layernorm, self.c_layernorm = (Norm((size,), eps) for size in (rank, modes, modes))
        self.dt_proj = StepProjection(rank, channels, bias=True)
        self.A_log, self.D = blank(channels, modes, exact=True), blank(channels, exact=True)
        self.out_proj = Linear(channels, config.hidden, bias=bias)
        self._layer, self._channels = layer, channels

    def split(self, share: Share, peers: Peers) -> None:
        own = share.part_of(self._channels)
        inputs = torch.arange(own.start, own.stop)
        self.in_proj.keep_rows(torch.cat([inputs, inputs + self._channels]))  # The gates follow the inputs.
        self.x_proj.keep_inputs(own, peers)
        self.dt_proj.keep_rows(own)
        self.out_proj.keep_inputs(own, peers)

    def parameter_cuts(self, share: Share) -> dict[str, Cut]:
        names = "A_log", "D", *(f"conv1d.{kind}" for kind in self.conv1d)
        return dict.fromkeys(names, Cut(share.part_of(self._channels)))

    def costs(self, dtype: torch.dtype) -> Costs:
        """The inputs and gates, the convolution, the steps and the scan's result; and one more exchange."""
        return Costs(Buffer(per_step_token=5 * len(self.D) * dtype.itemsize), launches=3)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.runs and self.dt_proj.bias is not None
        state, positions = batch.states[self._layer], batch.tokens.positions
        x, gate = self.in_proj.forward(x).chunk(2, dim=1)
        filters, carried = self.conv1d["weight"][:, 0], state.after(self.A_log.numel())
        x = convolve(x, filters, self.conv1d.get("bias"), positions, carried, batch.runs)
        gains: list[Tensor] = [self.dt_layernorm.weight, self.b_layernorm.weight, self.c_layernorm.weight]
        steps, into, out_of = split_and_norm(self.x_proj.forward(x), gains, self.dt_layernorm.eps)
        inputs = ScanInputs(x, gate, self.dt_proj.forward(steps), into, out_of)
        weights = ScanWeights(self.A_log, self.D, self.dt_proj.bias)
        return self.out_proj.forward(selective_scan(inputs, weights, positions, state, batch.runs))
