"""Finds a tensor of the checkpoint for each parameter of a tower, from their headers."""

import re

from cypris_workers.checkpoint.folder import Folder
from cypris_workers.checkpoint.sources import Weight, changed, unpacked
from cypris_workers.loading.banks import Bank, Matched
from cypris_workers.loading.checking import check_tensors
from cypris_workers.vision.encoder import Encoder
from cypris_workers.vision.wiring import Wiring

ALWAYS_UNUSED = (r"\.position_ids$", r"\.inv_freq$")


def match_tower(encoder: Encoder, wiring: Wiring, folder: Folder, embedding: Weight | Bank | None) -> Matched:
    """Quantized tensors are unpacked as they are read. `embedding` is the language model's."""
    keys = [key for key in folder.stored if wiring.is_of_tower(key)]
    spellings = {_plain(key): key for key in keys}
    # A quantized layer's other tensors show where its weight would be.
    spellings = {_plain(key): key for key in (f"{key.rpartition('.')[0]}.weight" for key in keys)} | spellings
    shapes = {name: tuple(parameter.shape) for name, parameter in encoder.named_parameters()}
    sources = {
        name: encoder.source(spellings.get(_plain(name), _plain(name)), shape)
        for name, shape in shapes.items()
        if name != "embedded"
    }
    needed = {source.name: source.shape for source in sources.values()}
    found, unused = folder.weights_among(keys, needed), re.compile("|".join(ALWAYS_UNUSED + encoder.UNUSED))
    check_tensors(needed, {key: tensor for key, tensor in found.items() if key in needed or not unused.search(key)})
    weights = {name: source.take(unpacked(found[source.name])) for name, source in sources.items()}
    if tokens := encoder.embedded_tokens:
        assert isinstance(embedding, Weight)
        weights["embedded"] = changed("", (), shapes["embedded"], lambda rows: rows[tokens]).take(embedding)
    return {name if "." in name else f".{name}": weight for name, weight in weights.items()}  # As `load_tensors` asks.


def _plain(name: str) -> str:
    return name.removeprefix("model.").replace(".vision_model.", ".")
