"""What the device remembers of each running request: its tokens, its length and its pages."""

import numpy as np

from cypris_proto.description import Sizes
from cypris_proto.worker_messages import Step
from cypris_workers.runner.inputs.layout import Layout
from cypris_workers.runner.state.tables import Table


class Rows:
    """One row more than the core hands out: the last takes padding, and all its pages are page 0."""

    def __init__(self, sizes: Sizes, groups: int) -> None:
        self.count, self.padding_row, self.page_size = sizes.rows + 1, sizes.rows, sizes.page_size
        self.drafts = sizes.drafts
        self.tokens = Table((self.count, sizes.max_model_len + 1))
        self.lengths = Table((self.count,))  # Positions that are computed.
        most_pages = max(-(-sizes.max_model_len // sizes.page_size), sizes.state_pages)
        self.page_tables = Table((groups, self.count, most_pages))
        self.tables = [self.tokens, self.lengths, self.page_tables]
        self.host_page_tables = np.zeros(self.page_tables.shape, np.int32)
        # The least that the last queued step computes up to. It is exact unless drafts were under way before it.
        self.length_bounds = np.zeros(self.count, np.int32)

    def apply(self, step: Step) -> Layout:
        """Take in the step's differences. Returns the tokens that the model is to compute."""
        for new in step.new_rows:
            self.tokens.write(new.row, np.frombuffer(new.tokens, np.int32))
            self.lengths.write(new.row, new.computed)
            self.length_bounds[new.row] = new.computed
        if step.new_pages:
            *where, pages = np.array(step.new_pages).T
            index = np.ravel_multi_index(where, self.page_tables.shape)
            self.host_page_tables.flat[index] = pages
            self.page_tables.scatter(index, pages)
        rows, counts = np.array(step.rows, np.int32), np.array(step.counts, np.int32)
        before = np.array(step.least_lengths, np.int32) if step.least_lengths else self.length_bounds[rows]
        self.length_bounds[rows] = lengths = before + counts
        verifies, samples = bool(step.drafts), np.array(step.samples, np.bool_)
        return Layout(rows, counts, lengths, samples, 1 if verifies else counts, as_singles=verifies, verifies=verifies)
