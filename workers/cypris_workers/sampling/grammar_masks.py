"""Grammars' masks. The host makes a step's while its forward pass runs, from earlier steps' tokens and its drafts."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.attention.work import Ints
from cypris_kernels.sampling.drafts import REJECTED
from cypris_proto.sampling import Grammar
from cypris_proto.worker_messages import NewRow, Step
from cypris_workers.grammars.messages import Line
from cypris_workers.grammars.pool import MatcherPool
from cypris_workers.runner.launching.transfer import download, to_device
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import Table

ALL_BANNED = "the grammar and the request's bans leave no token to pick"


class _Arrival:
    """Of tokens whose download is queued."""

    def __init__(self, tokens: Tensor, from_card: bool) -> None:
        self._tokens, self._arrived = tokens.numpy(), torch.cuda.Event() if from_card else None
        if self._arrived:
            self._arrived.record()

    def wait(self) -> Ints:
        if self._arrived:
            self._arrived.synchronize()
            self._arrived = None
        return self._tokens


class _Awaited(NamedTuple):
    arrival: _Arrival
    own: slice

    def read(self) -> list[int]:
        return [token for token in self.arrival.wait()[self.own].tolist() if token != REJECTED]


class GrammarMasks:
    """They are links of the rows' chains, so sampling needs no kernel or graph of its own for them."""

    def __init__(self, matchers: MatcherPool, rows: Rows, banned: Table) -> None:
        self._matchers, self._rows, self._banned = matchers, rows, banned
        self._grammars: dict[int, Grammar] = {}  # By row,
        self._unread: dict[int, Line | _Awaited] = {}  # and what its matcher has yet to see.
        self._with_bans: set[int] = set()
        self._drafts: dict[int, _Awaited] = {}  # In this step: by row,
        self._filled: dict[int, slice] = {}  # with its lines of logits,
        self._faults: dict[int, str] = {}  # and by line, why there may be no token.

    def add(self, new_rows: list[NewRow]) -> None:
        for new in new_rows:
            self._grammars.pop(new.row, None)
            self._unread.pop(new.row, None)
            if (sampling := new.sampling).grammar:
                output = np.frombuffer(new.tokens, np.int32)[new.prompt_len :]
                self._grammars[new.row] = sampling.grammar
                self._unread[new.row] = Line(new.row, output.tolist(), sampling.grammar)
                self._with_bans.discard(new.row)
                if sampling.allowed_tokens or sampling.banned_tokens or sampling.bans:
                    self._with_bans.add(new.row)

    def note_drafts(self, step: Step) -> None:
        """Once the device will have them, and before the forward pass moves the rows on."""
        if not (self._grammars and step.drafts):
            return
        counts = {row: count for row, count in zip(step.rows, step.drafts, strict=True) if row in self._grammars}
        if places := [(row, 1 + draft) for row, count in counts.items() for draft in range(count)]:
            tokens, lengths = self._rows.tokens.device, self._rows.lengths.device
            rows, offsets = to_device(np.array(places, np.int32).T.copy(), tokens.device)
            arrival, end = _Arrival(download(tokens[rows, lengths.gather(0, rows) + offsets]), tokens.is_cuda), 0
            self._drafts = {row: _Awaited(arrival, slice(end, end := end + n)) for row, n in counts.items() if n}

    def fill(self, step: Step, entries: list[int]) -> None:
        """Between queueing the forward pass and the sampling. It waits only for the tokens of its own rows."""
        if not self._grammars or self._grammars.keys().isdisjoint(step.rows):
            return
        by_text: dict[str, dict[int, list[int]]] = {}
        for line, entry in enumerate(entries):
            if grammar := self._grammars.get(row := step.rows[entry]):
                by_text.setdefault(grammar.text_key, {}).setdefault(row, []).append(line)
        self._faults = {}
        for text_key, rows in by_text.items():
            self._fill(text_key, rows)

    def expect(self, picked: Tensor) -> dict[int, str] | None:
        """Once the download of the step's tokens is queued. Returns its faults."""
        if not self._filled:
            return None
        arrival = _Arrival(picked, self._banned.device.is_cuda)
        self._unread |= {row: _Awaited(arrival, lines) for row, lines in self._filled.items()}
        self._filled = {}
        return self._faults

    def _fill(self, text_key: str, rows: dict[int, list[int]]) -> None:
        """For the rows of one tokenizer, each with its lines."""
        allowed, faults = self._matchers.fill(text_key, list(map(self._question, rows)))
        lines, table = [line for own in rows.values() for line in own], self._banned.device
        if (missing := table.shape[1] - allowed.shape[1]) > 0:  # For the tokens that adapters may add.
            allowed = np.pad(allowed, ((0, 0), (0, missing)))
        banned = to_device(~allowed[:, : table.shape[1]], table.device)
        table.index_copy_(0, to_device(np.array(lines, np.int64), table.device), banned)
        self._filled |= {row: slice(own[0], own[-1] + 1) for row, own in rows.items()}
        self._faults |= {line: ALL_BANNED for row in self._with_bans.intersection(rows) for line in rows[row]}
        self._faults |= {lines[index]: fault for index, fault in faults.items()}

    def _question(self, row: int) -> Line:
        unread = self._unread[row]
        line = unread if isinstance(unread, Line) else Line(row, unread.read())
        if drafts := self._drafts.pop(row, None):
            line.drafts = drafts.read()
        return line
