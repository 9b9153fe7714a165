"""The layers of a model that a LoRA can apply to."""

from cypris_workers.layers.linear import MergedLinear
from cypris_workers.models.model import Model


def adaptable(model: Model) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each, by its path. The embedding and the head are not among them."""
    return {
        part: (outputs, layer.inputs)
        for path, layer in linear_layers(model).items()
        for part, outputs in zip(layer.part_paths(path), layer.parts.values(), strict=True)
        if f"{part}.weight" != model.head_name
    }


def linear_layers(model: Model) -> dict[str, MergedLinear]:
    """Routed experts, routers and a latent cache's expansion are no such layers."""
    return {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, MergedLinear) and layer.has_token_lines
    }
