"""What a prompt says of its tokens besides their ids: their images, their whole spans and their segments.

The host knows a prompt's positions exactly, since drafts only follow it.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.attention.work import Ints
from cypris_kernels.paged import Tokens
from cypris_proto.description import Buffer, Sizes
from cypris_proto.worker_messages import NewRow, Step
from cypris_workers.layers.batch import Batch
from cypris_workers.models.config import DecoderConfig
from cypris_workers.runner.inputs.image_features import ImageFeatures
from cypris_workers.runner.inputs.layout import Layout
from cypris_workers.runner.interfaces import Annotations
from cypris_workers.runner.launching.transfer import upload
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import ALIGNMENT
from cypris_workers.vision.tower import Tower

# A token's annotations, which are all 0 for plain text: its line of features, how far it sees ahead, its segment, and
# what is added to its position for RoPE's axes of time, row and column.
FEATURE, AHEAD, SEGMENT, SHIFTS, FIELDS = 0, 1, 2, slice(3, 6), 6


class _Prompt(NamedTuple):
    fields: Ints  # [FIELDS, tokens], without features, whose lines may change between its chunks.
    images: list[tuple[bytes, Ints]]  # Digests, each with the positions of its features.


def annotations_bytes(config: DecoderConfig) -> Buffer:
    """With several axes, a step also has angles of its own, and the indices that gather them."""
    return Buffer(per_step_token=8 * FIELDS + 2 * len(config.rotary_axes) * 24)


def annotations_for(setup: Setup, sizes: Sizes, rows: Rows, tower: Tower | None) -> Annotations:
    config, features = setup.config, ImageFeatures(tower, setup, sizes) if tower else None
    if features or config.looks_ahead or config.has_segments or config.rotary_axes:
        return PromptAnnotations(config, setup.device, sizes.step_tokens, rows, features)
    return Annotations()


class PromptAnnotations(Annotations):
    def __init__(
        self, config: DecoderConfig, device: torch.device, step_tokens: int, rows: Rows, features: ImageFeatures | None
    ) -> None:
        self._config, self._features = config, features
        self._host = np.zeros((FIELDS, -(-step_tokens // ALIGNMENT) * ALIGNMENT), np.int32)
        self._device, self._is_blank = torch.zeros(self._host.shape, dtype=torch.int32, device=device), True
        self._prompts: dict[int, _Prompt] = {}  # By row, until they are computed.
        self._drifts = np.zeros(rows.count, np.int32)  # Each row's shift after its last image.
        self._lane_axes = torch.tensor(config.rotary_axes * 2, dtype=torch.int64, device=device)
        self._own_lines = torch.arange(step_tokens, dtype=torch.int32, device=device)

    def take_in(self, step: Step, layout: Layout) -> None:
        if self._features:
            self._features.take_in(step)
        for new in step.new_rows:
            self._add(new)
        rows, drifts = layout.rows.tolist(), self._drifts[layout.rows]
        is_blank = self._prompts.keys().isdisjoint(rows) and not drifts.any()
        if is_blank and self._is_blank:
            return
        self._host[:], self._is_blank, token = 0, is_blank, 0
        self._host[SHIFTS, : layout.counts.sum()] = drifts.repeat(layout.counts)
        for row, count, end in zip(rows, layout.counts.tolist(), layout.lengths.tolist(), strict=True):
            if prompt := self._prompts.get(row):
                self._copy(prompt, end - count, self._host[:, token : token + count])
                if end >= prompt.fields.shape[1]:
                    del self._prompts[row]
            token += count
        upload(self._host, self._device)

    def applied_to(self, batch: Batch) -> Batch:
        config, positions = self._config, batch.tokens.positions
        fields = self._device[:, : len(positions)]
        reaches = positions + fields[AHEAD] if config.looks_ahead else None
        angle_lines = self._own_lines[: len(positions)] if config.rotary_axes else None
        return replace(
            batch,
            tokens=Tokens(batch.tokens.rows, positions, reaches, angle_lines),
            angles=self._angles(batch.angles, positions + fields[SHIFTS]) if config.rotary_axes else batch.angles,
            put_images=partial(self._features.put, fields[FEATURE]) if self._features else None,
            segments=fields[SEGMENT] if config.has_segments else None,
        )

    def _angles(self, tables: dict[int, Tensor], positions: Tensor) -> dict[int, Tensor]:
        """Tables with a line for each token, in which each lane has the angle of its own axis."""
        lines = positions.T[:, self._lane_axes].long()
        gathered = {table: table.gather(0, lines).contiguous() for table in set(tables.values())}
        return {layer: gathered[table] for layer, table in tables.items()}

    def _add(self, new: NewRow) -> None:
        self._prompts.pop(new.row, None)
        self._drifts[new.row] = 0
        second_segment = new.pool.second_segment if new.pool else None
        if not new.images and not new.whole_spans and second_segment is None:
            return
        fields = np.zeros((FIELDS, new.prompt_len), np.int32)
        for start, end in new.whole_spans:
            fields[AHEAD, start:end] = np.arange(end - start - 1, -1, -1)
        if second_segment is not None:
            fields[SEGMENT, second_segment:] = 1
        for use in (use for use in new.images if use.columns):
            # All of an image is at one time, and the text goes on after its longer side.
            index, grid_rows = np.arange(use.features), -(-use.features // use.columns)
            fields[SHIFTS, use.start : use.end] += np.array([0 * index, *np.divmod(index, use.columns)]) - index
            fields[SHIFTS, use.end :] += (change := max(grid_rows, use.columns) - use.features)
            self._drifts[new.row] += change
        images = [
            (use.digest, np.concatenate([np.arange(*run, dtype=np.int32) for run in use.runs])) for use in new.images
        ]
        if new.computed < new.prompt_len:
            self._prompts[new.row] = _Prompt(fields, images)

    def _copy(self, prompt: _Prompt, start: int, chunk: Ints) -> None:
        own = prompt.fields[:, start : start + chunk.shape[1]]
        chunk[:, : own.shape[1]] = own
        if not self._features:
            return
        for digest, positions in prompt.images:
            first, last = positions.searchsorted([start, start + chunk.shape[1]])
            if first < last:
                chunk[FEATURE, positions[first:last] - start] = self._features.lines_of[digest][first:last]
