"""The stages after pooling. They are small, so each rank of the last stage holds them whole, and in float32."""

from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from cypris_workers.layers.parameters import blank
from cypris_workers.pooling.recipe import Dense, Stage, Truncate

HEAD = "vector_head"  # Its name in the model.
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


class _DenseLayer(nn.Module):
    def __init__(self, stage: Dense) -> None:
        super().__init__()
        self.weight = blank(stage.outputs, stage.inputs, exact=True)
        self.bias = blank(stage.outputs, exact=True) if stage.bias else None
        self.activation = ACTIVATIONS[stage.activation]()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.activation(linear(x, self.weight, self.bias))
        return out


class Head(nn.Module):
    def __init__(self, stages: tuple[Stage, ...]) -> None:
        """A layer is named by the index of its stage."""
        super().__init__()
        self._stages = stages
        for index, stage in enumerate(stages):
            if isinstance(stage, Dense):
                self.add_module(str(index), _DenseLayer(stage))

    def forward(self, x: Tensor) -> Tensor:
        layers = self.children()
        for stage in self._stages:
            if isinstance(stage, Dense):
                x = next(layers).forward(x)
            else:
                x = x[:, : stage.outputs] if isinstance(stage, Truncate) else normalize(x)
        return x
