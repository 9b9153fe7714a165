"""The end of a step on its own. In place of a model, a table has logits for each position and last token."""

from array import array
from types import SimpleNamespace

import torch

from cypris_proto.config import ParallelConfig
from cypris_proto.description import Sizes
from cypris_proto.worker_messages import NewRow, Step, StepResult
from cypris_workers.parallel.peers import Peers
from cypris_workers.runner.pipeline import Pipeline
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import Block
from cypris_workers.sampling.logit_lines import entries_of_lines
from cypris_workers.sampling.outputs import Outputs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = Sizes(max_model_len=96, rows=8, step_tokens=64, page_size=16, pages=1, drafts=4)
PADDING_LINES = 2


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class OutputsRig:
    def __init__(self, vocab, peers=None):
        generator = torch.Generator().manual_seed(0)
        self.by_position = torch.randn(SIZES.max_model_len, vocab, generator=generator).to(DEVICE)
        self.by_token = 2 * torch.randn(vocab, vocab, generator=generator).to(DEVICE)
        self.rows, self.adapted_rows = Rows(SIZES, 1), []
        peers = peers or Peers(ParallelConfig(), 0)
        setup = SimpleNamespace(peers=peers, vocabulary=vocab, dtype=torch.float32, device=DEVICE)
        self.outputs = Outputs(setup, self.rows, Pipeline(peers, self.rows), self.logits, SIZES.lines + PADDING_LINES)
        self._block = Block(self.rows.tables + self.outputs.tables, DEVICE)

    def logits(self, hidden, rows=None):
        self.adapted_rows.append(None if rows is None else rows.tolist())
        return self.by_position[hidden[:, 0]] + self.by_token[hidden[:, 1]]

    def add(self, prompts, samplings, computed=None, **fields):
        """They take the first rows. By default, all of a prompt but its last token counts as computed."""
        new_rows = []
        for row, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
            known = len(prompt) - 1 if computed is None else computed
            new_rows.append(NewRow(row, array("i", prompt).tobytes(), len(prompt), known, sampling, **fields))
        self.rows.apply(Step(new_rows))
        self.outputs.add(new_rows)
        self._block.apply(*(torch.from_numpy(part).to(DEVICE) for part in self._block.take_changes()))

    def known(self, row):
        return self.rows.tokens.device[row, : self.rows.lengths.device[row] + 1].tolist()

    def guess(self, rows, count):
        """With the model as its own drafter."""
        tokens, rows = self.rows.tokens.device, ints(rows)
        for ahead in range(count):
            last = self.rows.lengths.device[rows] + ahead
            logits = self.logits(torch.stack([last, tokens[rows, last]], dim=1))
            self.outputs.guess(logits, rows, torch.full_like(rows, ahead))
        return {row: tokens[row, len(self.known(row)) :][:count].tolist() for row in rows.tolist()}

    def step(self, drafts, speculating=True, read=1, adapted=False):
        """`drafts` has a list for each row that runs. Each row reads `read` known tokens."""
        tokens, lengths, rows = self.rows.tokens.device, self.rows.lengths.device, list(drafts)
        counts = [len(own) for own in drafts.values()]
        step = Step(rows=rows, counts=[read + count for count in counts], samples=[True] * len(rows))
        step.drafts = counts if any(counts) else []
        self.rows.length_bounds[rows] += ints(step.counts).cpu().numpy()
        hidden, lines = [], []
        for row, own in drafts.items():
            end = int(lengths[row]) + read
            tokens[row, end : end + len(own)] = ints(own)
            for position in range(end - read, end + len(own)):
                hidden.append((position, int(tokens[row, position])))
                lines += [(row, position - end + 1, len(hidden) - 1)] * (position >= end - 1)
        self.outputs.masks.note_drafts(step)
        lengths[rows] += read
        self.outputs.masks.fill(step, entries := entries_of_lines(step))
        line_rows, ahead, sampled = map(
            ints, zip(*lines, *[(self.rows.padding_row, 0, 0)] * PADDING_LINES, strict=True)
        )
        chained = self.outputs.needs_chains(step)
        self.outputs.sample(ints(hidden)[sampled], line_rows, chained, ahead if speculating else None, adapted)
        pending = self.outputs.finish(step, entries, ints(hidden))
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        if not pending:
            return None
        pending.add_to(result := StepResult([[] for _ in rows]))
        return result

    def generate(self, prompts, samplings, count, drafter=None, **fields):
        """At least `count` (token, score, mu) for each. `drafter` takes a row and how many tokens that has got."""
        self.add(prompts, samplings, **fields)
        streams = [[] for _ in prompts]
        while rows := [row for row, stream in enumerate(streams) if len(stream) < count]:
            drafts = {row: drafter(row, len(streams[row])) if drafter else [] for row in rows}
            result = self.step(drafts, speculating=bool(drafter))
            for entry, (row, tokens) in enumerate(zip(rows, result.tokens, strict=True)):
                scores, mus = (each.get(entry, [None] * len(tokens)) for each in (result.scores, result.mirostat_mus))
                streams[row] += zip(tokens, scores, mus, strict=True)
        return streams


def tokens_of(stream):
    return [token for token, *_ in stream]
