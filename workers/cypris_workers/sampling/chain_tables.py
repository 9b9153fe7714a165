"""The tables of the rows that have a chain of samplers. Other rows neither write nor read them."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from torch import Tensor

from cypris_kernels.sampling.bans import CONDITION_FIELDS, DISTANCES, TARGET_FIELDS
from cypris_kernels.sampling.chain import LINK_FIELDS, Chains, Op
from cypris_kernels.sampling.repeats import LONGEST_MATCH
from cypris_proto.sampling import MAX_BAN_CONTEXT, MAX_BANS, MAX_MATCH, NEVER
from cypris_proto.worker_messages import NewRow, Step
from cypris_workers.runner.launching.transfer import download
from cypris_workers.runner.state.tables import Table
from cypris_workers.sampling.chain_links import LARGEST, MOST_LINKS, Link, chain_of

assert LONGEST_MATCH.value == MAX_MATCH and DISTANCES.value > MAX_BAN_CONTEXT, "the kernels hold what the core admits"


class TokenSets(Table):
    """A bit for each token. Only the words that change are sent, so a small set travels with the step's inputs."""

    def __init__(self, rows: int, vocab_size: int) -> None:
        super().__init__((rows, -(-vocab_size // 32)))
        self._host = np.zeros(self.shape, np.int32)

    def assign(self, row: int, tokens: list[int], all_but: list[int] | None = None) -> None:
        members = np.full(32 * self.shape[1], all_but is not None)
        members[all_but or []] = False
        members[tokens] = True
        words = np.packbits(members, bitorder="little").view(np.int32)
        (changed,) = (words != self._host[row]).nonzero()
        self._host[row] = words
        self.scatter(changed + row * self.shape[1], words[changed])


@dataclass(frozen=True)
class PendingMus:
    rows: dict[int, int]  # By index into `Step.rows`.
    mus: Tensor

    def read(self) -> dict[int, list[float]]:
        mus = self.mus.tolist()
        return {entry: [mus[row]] for entry, row in self.rows.items()}


class ChainTables:
    def __init__(self, rows: int, lines: int, vocab_size: int) -> None:
        self._links = Table((rows, MOST_LINKS, LINK_FIELDS.value), np.float32, Op.END)
        self._seeds = Table((rows,), np.int64)
        self._mus = Table((rows,), np.float32)
        self._starts = Table((rows,))
        self._masks = TokenSets(rows, vocab_size)
        self._breakers = TokenSets(rows, vocab_size)
        self._ban_targets = Table((rows, MAX_BANS, TARGET_FIELDS.value))
        self._ban_conditions = Table((rows, MAX_BAN_CONTEXT, CONDITION_FIELDS.value))
        self.line_masks = Table((lines, self._masks.shape[1]))  # Grammars'.
        self.tables = [self._links, self._seeds, self._mus, self._starts, self._masks, self._breakers]
        self.tables += [self._ban_targets, self._ban_conditions, self.line_masks]  # All in the order of `Chains`.
        self._chained: set[int] = set()
        self._mirostatic: set[int] = set()

    def add(self, new: NewRow) -> bool:
        """Returns whether the row has a chain."""
        row, sampling, links = new.row, new.sampling, chain_of(new.sampling)
        if not links and row not in self._chained:
            return False
        self._links.write(row, [number for link in (*links, Link(Op.END)) for number in link])
        self._chained.discard(row)
        self._mirostatic.discard(row)
        if links:
            self._chained.add(row)
            self._seeds.write(row, sampling.seed)
            self._starts.write(row, new.virtual_tokens)
        ops = {link.op for link in links}
        if Link(Op.MASK) in links:
            self._masks.assign(row, sampling.banned_tokens, sampling.allowed_tokens)
        if Op.BAN in ops:
            self._write_bans(new)
        if Op.DRY in ops and sampling.dry:
            self._breakers.assign(row, sampling.dry.breakers)
        if Op.MIROSTAT in ops and sampling.mirostat:
            self._mirostatic.add(row)
            self._mus.write(row, np.clip(sampling.mirostat.mu, -(LARGEST**4), LARGEST**4))
        return bool(links)

    def needed_by(self, step: Step) -> bool:
        return bool(self._chained) and not self._chained.isdisjoint(compress(step.rows, step.samples))

    def on_device(self) -> Chains:
        return Chains(*(table.device for table in self.tables))

    def mus_after(self, step: Step) -> PendingMus | None:
        if not self._mirostatic:
            return None
        rows = {entry: row for entry, row in enumerate(step.rows) if step.samples[entry] and row in self._mirostatic}
        return PendingMus(rows, download(self._mus.device)) if rows else None

    def _write_bans(self, new: NewRow) -> None:
        targets, conditions = [], []
        for index, ban in enumerate(new.sampling.bans):
            start, end = (min(new.prompt_len + at, NEVER) for at in (max(ban.start, len(ban.after)), ban.end))
            for token in ban.tokens:
                targets += [token, start, end, index]
            for distance, token in enumerate(reversed(ban.after), 1):
                conditions += [token, index * DISTANCES.value + distance]
        self._ban_targets.write(new.row, targets)
        self._ban_conditions.write(new.row, conditions)


def chain_bytes(vocab_size: int) -> int:
    """For each row. Each line of logits has a grammar's mask besides."""
    chains = ChainTables(1, 1, vocab_size)
    return 4 * sum(table.words for table in chains.tables if table is not chains.line_masks)
