"""Adapters in plain torch, one slot at a time."""

from torch import Tensor

from cypris_kernels.activation import silu_gate_reference
from cypris_kernels.lora.slots import EMBEDDING, EMBEDDING_ROWS, GRAIN, HEAD_ROWS, Selection, Site


def add_low_rank_reference(out: Tensor, x: Tensor, site: Site, selection: Selection, gated: bool) -> Tensor:
    for slot, directory, tokens in selection.members:
        weights, own = selection.slots.weights[slot], x[tokens]
        for part, (rank, down, up) in zip(out.split_with_sizes(site.outputs, 1), directory[site.entry :], strict=False):
            if rank:
                low = own @ _matrix(weights, down, rank, site.inputs).T
                part[tokens] = part[tokens].addmm_(low, _matrix(weights, up, rank, part.shape[1]))
    return silu_gate_reference(out) if gated else out


def adapt_embeddings_reference(out: Tensor, token_ids: Tensor, vocabulary: int, selection: Selection) -> None:
    for slot, directory, tokens in selection.members:
        weights, lines, own = selection.slots.weights[slot], out[tokens], token_ids[tokens]
        count, start, _ = directory[EMBEDDING_ROWS]
        line, row = (own[:, None] == selection.slots.token_ids[slot, EMBEDDING_ROWS]).nonzero().T
        lines[line] = _matrix(weights, start, count, out.shape[1])[row]
        rank, down, up = directory[EMBEDDING]
        low = _matrix(weights, down, rank, vocabulary)[:, own].T
        out[tokens] = lines.addmm_(low, _matrix(weights, up, rank, out.shape[1]))


def replace_logits_reference(logits: Tensor, hidden: Tensor, selection: Selection) -> None:
    for slot, directory, tokens in selection.members:
        count, start, _ = directory[HEAD_ROWS]
        if count:
            rows, lines = _matrix(selection.slots.weights[slot], start, count, hidden.shape[1]), logits[tokens]
            lines[:, selection.slots.token_ids[slot, HEAD_ROWS, :count]] = hidden[tokens] @ rows.T
            logits[tokens] = lines


def _matrix(weights: Tensor, start: int, rows: int, width: int) -> Tensor:
    return weights.as_strided((rows, width), (width, 1), weights.storage_offset() + GRAIN * start)
