"""Slots of random adapters, for the kernels."""

import torch

from cypris_kernels.lora.grouping import group_tokens
from cypris_kernels.lora.slots import GRAIN, NO_TOKEN, Selection, Slots


def random_slots(sizes, ranks, dtype, extra=0):
    """`sizes` has the inputs and outputs of each entry, and `ranks` a line for each slot. What none uses is NaN."""
    most = max(map(max, ranks))
    weights = torch.full(
        (len(ranks), GRAIN * sum(most * sum(each) // GRAIN + 2 for each in sizes)), torch.nan, dtype=dtype
    )
    directory = [[[0, 0, 0] for _ in sizes] for _ in range(len(ranks) + 1)]
    for slot, own in enumerate(ranks):
        start = 0
        for entry, (inputs, outputs), rank in zip(directory[slot], sizes, own, strict=True):
            entry[0] = rank
            for field, width, summed in ((1, inputs, inputs), (2, outputs, max(1, rank))):
                weights[slot, GRAIN * start :][: rank * width].normal_(0, summed**-0.5)
                entry[field], start = start, start - (-rank * width // GRAIN)
    token_ids = torch.full((len(ranks) + 1, 2, extra), NO_TOKEN, dtype=torch.int32)
    return Slots(weights, torch.tensor(directory, dtype=torch.int32), token_ids, -(-most // GRAIN) * GRAIN)


def selection_of(slots, token_slots):
    token_slots = torch.as_tensor(token_slots).int()
    return Selection(slots, token_slots, group_tokens(slots, token_slots))


def in_float32(selection):
    slots = selection.slots
    return Selection(slots._replace(weights=slots.weights.float()), selection.token_slots)
