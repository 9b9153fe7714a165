"""Paged attention in plain torch: the kernels' oracle, and the path of a CPU with no compiler."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cypris_kernels.paged import PagedKV, Tokens

GATHERED_POSITIONS = 32768  # Bounds the copy of the cache that one batch of single tokens makes.
MASK_ELEMENTS = 2**24  # Bounds the mask of one piece of a prompt.


def paged_attention_reference(queries: Tensor, scale: float, tokens: Tokens, cache: PagedKV) -> Tensor:
    out = torch.empty_like(queries)
    for indices in _batches(tokens.rows.tolist(), tokens.positions.tolist(), queries.shape[1] // cache.keys.shape[1]):
        index = torch.tensor(indices, device=queries.device)
        out[index] = _attend(queries[index], scale, tokens.rows[index[:, 0]], tokens.positions[index], cache)
    return out


def _batches(rows: list[int], positions: list[int], group: int) -> Iterator[list[list[int]]]:
    """Rectangles of token indices, a sequence to a line: each prompt alone, single tokens by similar length."""
    singles = []
    for _, run in groupby(range(len(rows)), key=rows.__getitem__):
        indices = list(run)
        if len(indices) > 1:
            piece = max(1, MASK_ELEMENTS // (group * (positions[indices[-1]] + 1)))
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


def _attend(queries: Tensor, scale: float, rows: Tensor, positions: Tensor, cache: PagedKV) -> Tensor:
    """queries is [sequences, tokens, heads, head size] and positions [sequences, tokens]."""
    _, kv_heads, page_size, head_size = cache.keys.shape
    sequences, count, heads, _ = queries.shape
    window = cache.window or 2**30
    first, last = (positions[:, :1] - window + 1).clamp(min=0), positions[:, -1:]
    context = first + torch.arange(int((last - first).max()) + 1, device=queries.device)

    # Padding repeats a sequence's last position: the rest of the cache may hold NaN, which no mask hides.
    held = torch.minimum(context, last)
    pages = cache.page_table[rows[:, None], held // page_size].long()
    kv_head = torch.arange(kv_heads, device=queries.device)[:, None]
    slots = ((pages[:, None] * kv_heads + kv_head) * page_size + held[:, None] % page_size).flatten()
    keys, values = (
        part.view(-1, head_size).index_select(0, slots).view(sequences, kv_heads, -1, head_size).float()
        for part in (cache.keys, cache.values)
    )

    # The query heads of one KV head become extra tokens, so keys and values are not repeated.
    own, others = positions.repeat_interleave(heads // kv_heads, dim=1)[:, None, :, None], context[:, None, None]
    packed = queries.view(sequences, count, kv_heads, -1).transpose(1, 2).reshape(sequences, kv_heads, -1, head_size)
    out = scaled_dot_product_attention(
        packed.float(), keys, values, (others <= own) & (others > own - window), scale=scale
    )
    return out.reshape(sequences, kv_heads, count, -1).transpose(1, 2).reshape(queries.shape).to(queries.dtype)
