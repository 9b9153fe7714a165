"""What the device remembers of each running request: its tokens, its length and its pages."""

import numpy as np
import torch

from cypris_proto.description import Sizes
from cypris_proto.worker_messages import Step
from cypris_workers.runner.transfer import to_device, upload


class Rows:
    """One row more than the core hands out: the last takes padding, and all its pages are page 0."""

    def __init__(self, sizes: Sizes, groups: int, device: torch.device) -> None:
        count, pages = sizes.rows + 1, -(-sizes.max_model_len // sizes.page_size)
        self.padding_row = sizes.rows
        self.tokens = torch.zeros(count, sizes.max_model_len + 1, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(count, dtype=torch.int32, device=device)  # Positions that are computed.
        self.page_tables = torch.zeros(groups, count, pages, dtype=torch.int32, device=device)
        self.page_size = sizes.page_size
        self.host_page_tables = np.zeros(self.page_tables.shape, np.int32)
        # The host's bound on `lengths` after all queued steps. It is exact while a row reads known tokens.
        self.length_bounds = np.zeros(count, np.int32)

    def apply(self, step: Step) -> None:
        """Take in the step's differences."""
        device = self.tokens.device
        for new in step.new_rows:
            tokens = np.frombuffer(bytearray(new.tokens), np.int32)
            upload(tokens, self.tokens[new.row, : len(tokens)])
            self.lengths[new.row].fill_(new.computed)
            self.length_bounds[new.row] = new.computed
        if step.new_pages:
            *where, pages = np.array(step.new_pages).T
            index = np.ravel_multi_index(where, self.page_tables.shape)
            self.host_page_tables.flat[index] = pages
            update = to_device(np.array([index, pages]), device)
            self.page_tables.view(-1).index_copy_(0, update[0], update[1].int())
        self.length_bounds[step.rows] += np.array(step.counts, np.int32)
