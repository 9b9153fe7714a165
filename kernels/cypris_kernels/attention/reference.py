"""Paged attention in plain torch: the kernels' oracle, and the path of a CPU with no compiler."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cypris_kernels.paged import PagedKV, Scoring, Tokens

GATHERED_POSITIONS = 32768  # Bounds the copy of the cache that one batch of single tokens makes.
MASK_ELEMENTS = 2**24  # Bounds the mask of one piece of a prompt.


def paged_attention_reference(
    queries: Tensor,
    scale: float,
    tokens: Tokens,
    cache: PagedKV,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    out, scoring = queries.new_empty(*queries.shape[:2], cache.values.shape[3]), Scoring(scale, soft_cap, sinks)
    # Per pair of a token and a position: each head has a score, but torch's own attention holds only a group's mask.
    elements = queries.shape[1] // (cache.keys.shape[1] if _is_plain(scoring) else 1)
    for indices in _batches(tokens.rows.tolist(), tokens.last_seen.tolist(), elements):
        index = torch.tensor(indices, device=queries.device)
        rows, positions, reaches = tokens.rows[index[:, 0]], tokens.positions[index], tokens.last_seen[index]
        out[index] = _attend(queries[index], scoring, rows, positions, reaches, cache)
    return out


def _batches(rows: list[int], positions: list[int], elements: int) -> Iterator[list[list[int]]]:
    """Rectangles of token indices, a sequence to a line: each prompt alone, single tokens by similar length."""
    singles = []
    for _, run in groupby(range(len(rows)), key=rows.__getitem__):
        indices = list(run)
        if len(indices) > 1:
            piece = max(1, MASK_ELEMENTS // (elements * (positions[indices[-1]] + 1)))
            yield from ([indices[first : first + piece]] for first in range(0, len(indices), piece))
        else:
            singles.append(indices)
    singles.sort(key=lambda indices: positions[indices[0]], reverse=True)
    while singles:
        longest = positions[singles[0][0]] + 1
        similar = sum(positions[token] + 1 >= longest // 2 - 64 for (token,) in singles)
        count = max(1, min(similar, GATHERED_POSITIONS // longest))
        yield singles[:count]
        del singles[:count]


def _attend(
    queries: Tensor, scoring: Scoring, rows: Tensor, positions: Tensor, reaches: Tensor, cache: PagedKV
) -> Tensor:
    """queries is [sequences, tokens, heads, head size]. positions and reaches are [sequences, tokens]."""
    _, kv_heads, page_size, head_size = cache.keys.shape
    sequences, count, heads, _ = queries.shape
    window = cache.window or 2**30
    first, last = (positions[:, :1] - window + 1).clamp(min=0), reaches[:, -1:]
    context = first + torch.arange(int((last - first).max()) + 1, device=queries.device)

    # Padding repeats a sequence's last position: the rest of the cache may hold NaN, which no mask hides.
    held = torch.minimum(context, last)
    pages = cache.page_table[rows[:, None], held // page_size].long()
    kv_head = torch.arange(kv_heads, device=queries.device)[:, None]
    slots = ((pages[:, None] * kv_heads + kv_head) * page_size + held[:, None] % page_size).flatten()
    keys, values = (
        part.flatten(0, 2).index_select(0, slots).unflatten(0, (sequences, kv_heads, -1)).float()
        for part in (cache.keys, cache.values)
    )
    if cache.scales is not None:
        keys, values = (
            keys * cache.scales[0, :, None, None],
            values * cache.scales[0 if cache.rotary else 1, :, None, None],
        )

    # The query heads of one KV head become extra tokens, so keys and values are not repeated.
    own, reach = (each.repeat_interleave(heads // kv_heads, dim=1)[:, None, :, None] for each in (positions, reaches))
    others = context[:, None, None]
    packed = queries.view(sequences, count, kv_heads, -1).transpose(1, 2).reshape(sequences, kv_heads, -1, head_size)
    out = _weigh(packed.float(), keys, values, (others <= reach) & (others > own - window), scoring)
    return (
        out.reshape(sequences, kv_heads, count, -1)
        .transpose(1, 2)
        .reshape(sequences, count, heads, -1)
        .to(queries.dtype)
    )


def _weigh(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """queries is [sequences, kv heads, tokens * group, head size]."""
    if _is_plain(scoring) and keys.sum().isfinite():  # It adds its mask, which would not hide a NaN.
        return scaled_dot_product_attention(queries, keys, values, visible, scale=scoring.scale)
    scores = queries @ keys.mT * scoring.scale
    if scoring.soft_cap:
        scores = (scores / scoring.soft_cap).tanh_() * scoring.soft_cap
    scores.masked_fill_(~visible, -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(keys.shape[1], -1, 1)
        sinks = sinks.repeat(len(scores), 1, scores.shape[2] // sinks.shape[1], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return scores.softmax(-1)[..., : values.shape[2]] @ values


def _is_plain(scoring: Scoring) -> bool:
    return not scoring.soft_cap and scoring.sinks is None
