"""The device's tables for some requests' chains of samplers, filled as the runner fills them."""

from array import array

import torch

from cypris_kernels.sampling.history import IN_OUTPUT, IN_PROMPT, History
from cypris_proto.worker_messages import NewRow
from cypris_workers.runner.state.tables import Block
from cypris_workers.sampling.chain_tables import ChainTables


def chain_inputs(samplings, histories, vocab, prompt_len):
    """Rows, chains and history. The rows are in the opposite order to the lines."""
    count, device = len(samplings), torch.empty(0).device
    tables, rows = ChainTables(count, count, vocab), list(reversed(range(count)))
    block = Block(tables.tables, device)
    shapes = [(count, max(map(len, histories)) + 1), (count,), (count, vocab)]
    history = History(*(torch.zeros(shape, dtype=torch.int32) for shape in shapes))
    for row, sampling, past in zip(rows, samplings, histories, strict=True):
        assert tables.add(NewRow(row, array("i", past).tobytes(), prompt_len, 0, sampling)), "it needs no chain"
        tokens = torch.tensor(past)
        history.tokens[row, : len(past)], history.lengths[row] = tokens, len(past)
        history.seen[row] = IN_OUTPUT * tokens[prompt_len:].bincount(minlength=vocab)
        history.seen[row, tokens[:prompt_len]] |= IN_PROMPT
    block.apply(*(torch.from_numpy(part).to(device) for part in block.take_changes()))
    return torch.tensor(rows, dtype=torch.int32), tables.on_device(), history
