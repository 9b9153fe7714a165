"""Turns a model that was built whole into one rank's part of it, and its checkpoint's tensors likewise."""

from torch import nn

from cypris_workers.formats.cutting import Cut
from cypris_workers.layers.parameters import matrix_layers
from cypris_workers.layers.splitting import Splittable
from cypris_workers.loading.banks import Bank, Matched, form_of
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share


def take_share(model: nn.Module, weights: Matched, share: Share, peers: Peers) -> Matched:
    """Returns the weights, with those of the model's matrices cut to what it now holds."""
    _give_forms(model, weights)
    if peers.width == 1:
        return weights
    cuts: dict[str, Cut] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, Splittable):
            layer.split(share, peers)
            cuts |= {f"{path}.{name}": cut for name, cut in layer.parameter_cuts(share).items()}
    for name, cut in cuts.items():
        parameter = model.get_parameter(name)
        parameter.data = parameter.new_empty(cut.shape_of(parameter.shape))
    cuts |= {
        f"{part}.{kind}": cut
        for path, matrix in matrix_layers(model).items()
        for part, cut in zip(matrix.part_paths(path), matrix.cuts, strict=True)
        for kind in ("weight", "bias")
    }
    own = dict(weights)
    for name in cuts.keys() & weights.keys():
        weight, cut = weights[name], cuts[name]
        own[name] = weight.cut(cut) if isinstance(weight, Bank) else cut.apply(weight)
    _give_forms(model, own)
    return own


def _give_forms(model: nn.Module, weights: Matched) -> None:
    for path, matrix in matrix_layers(model).items():
        matrix.forms = [form_of(weights.get(f"{part}.weight")) for part in matrix.part_paths(path)]
