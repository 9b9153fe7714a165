"""Grammars' masks. The host makes a step's while its forward pass runs, from the tokens of the steps before it."""

from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.attention.work import Ints
from cypris_proto.worker_messages import NewRow, Step
from cypris_workers.grammars.messages import Line
from cypris_workers.grammars.remote import RemoteMatchers
from cypris_workers.runner.chains import TokenSets

ALL_BANNED = "the grammar and the request's bans leave no token to pick"


class _Sampled(NamedTuple):
    arrived: torch.cuda.Event | None
    tokens: Ints  # All of one step's.
    line: int


class Masks:
    """They join the rows' banned tokens, so sampling needs no kernel or graph of its own for them."""

    def __init__(self, matchers: RemoteMatchers, banned: TokenSets) -> None:
        self._matchers, self._banned = matchers, banned
        self._unread: dict[int, Line | _Sampled] = {}  # By row: what its matcher has yet to see.
        self._with_bans: set[int] = set()
        self._filled: dict[int, int] = {}  # In this step, each row's line of logits,
        self._faults: dict[int, str] = {}  # and by that line, why there may be no token.

    def add(self, new_rows: list[NewRow]) -> None:
        for new in new_rows:
            self._unread.pop(new.row, None)
            if (sampling := new.sampling).grammar:
                output = np.frombuffer(new.tokens, np.int32)[new.prompt_len :]
                self._unread[new.row] = Line(new.row, output.tolist(), sampling.grammar)
                self._with_bans.discard(new.row)
                if sampling.allowed_tokens or sampling.banned_tokens or sampling.bans:
                    self._with_bans.add(new.row)

    def fill(self, step: Step) -> None:
        """Between queueing the forward pass and the sampling. It waits only for the tokens of its own rows."""
        if not self._unread or self._unread.keys().isdisjoint(step.rows):
            return
        self._filled = {row: line for line, row in enumerate(compress(step.rows, step.samples)) if row in self._unread}
        if rows := list(self._filled):
            allowed, faults = self._matchers.fill(self._await_tokens(rows))
            self._banned.overlay(rows, allowed)
            self._faults = {self._filled[row]: ALL_BANNED for row in self._with_bans.intersection(rows)}
            self._faults |= {self._filled[rows[index]]: fault for index, fault in faults.items()}

    def expect(self, picked: Tensor) -> dict[int, str] | None:
        """Once the download of the step's tokens is queued. Returns its faults."""
        if not self._filled:
            return None
        arrived, tokens = torch.cuda.Event() if self._banned.device.is_cuda else None, picked.numpy()
        if arrived:
            arrived.record()
        self._unread |= {row: _Sampled(arrived, tokens, line) for row, line in self._filled.items()}
        self._filled = {}
        return self._faults

    def _await_tokens(self, rows: list[int]) -> list[Line]:
        unread = [self._unread[row] for row in rows]
        for arrived in {each.arrived for each in unread if isinstance(each, _Sampled)}:
            if arrived:
                arrived.synchronize()
        return [
            each if isinstance(each, Line) else Line(row, [int(each.tokens[each.line])])
            for row, each in zip(rows, unread, strict=True)
        ]
