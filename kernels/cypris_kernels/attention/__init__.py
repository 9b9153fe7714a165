"""Causal attention over the paged KV cache, for any mix of prompts and single tokens.

Three kernels share one inner loop. Each reads a work list from device memory (see `work`), so a launch
depends only on the step's token bucket and can be replayed from a CUDA graph.
"""

import torch
from torch import Tensor

from cypris_kernels import cpu
from cypris_kernels.attention.decode import decode_attention
from cypris_kernels.attention.flash import Parts
from cypris_kernels.attention.prefill import prefill_attention
from cypris_kernels.attention.reference import paged_attention_reference
from cypris_kernels.attention.shared import shared_attention
from cypris_kernels.attention.work import Work
from cypris_kernels.cpu.layer import paged_attention_cpu
from cypris_kernels.paged import PagedKV, Tokens


def paged_attention(queries: Tensor, scale: float, tokens: Tokens, cache: PagedKV, work: Work) -> Tensor:
    """queries and the result are [tokens, heads, head size]. The step's own KV is in the cache already."""
    if queries.is_cuda:
        return paged_attention_triton(queries, scale, tokens, cache, work)
    if cpu.takes(queries):
        return paged_attention_cpu(queries, scale, tokens, cache)
    return paged_attention_reference(queries, scale, tokens, cache)


def paged_attention_triton(queries: Tensor, scale: float, tokens: Tokens, cache: PagedKV, work: Work) -> Tensor:
    """Tokens that no work item names, which are padding, get undefined values."""
    out = torch.empty_like(queries)
    if work.prefill is not None:
        prefill_attention(out, queries, scale, tokens, cache, work.prefill)
    slots = (work.slots, queries.shape[1])
    parts = Parts(*(queries.new_empty(shape, dtype=torch.float32) for shape in ((*slots, queries.shape[2]), slots)))
    if work.shared:
        shared_attention(parts, queries, scale, cache, work.shared)
    decode_attention(out, parts, queries, scale, tokens, cache, work)
    return out
