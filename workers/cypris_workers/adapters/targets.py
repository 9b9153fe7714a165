"""The layers of a model that a LoRA can apply to."""

from cypris_workers.layers.linear import MergedLinear
from cypris_workers.models.model import Model


def adaptable(model: Model) -> list[str]:
    """Their paths. The embedding and the head are not among them."""
    parts = [part for path, layer in linear_layers(model).items() for part in layer.part_paths(path)]
    return [part for part in parts if f"{part}.weight" != model.head_name]


def linear_layers(model: Model) -> dict[str, MergedLinear]:
    """Routed experts, routers and a latent cache's expansion are no such layers."""
    return {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, MergedLinear) and layer.has_token_lines
    }
