"""LoRA for a batch in which each token has its own adapter, or none."""

from collections.abc import Callable

from torch import Tensor

from cypris_kernels import cpu
from cypris_kernels.cpu.lora import add_low_rank_cpu
from cypris_kernels.lora.gpu import add_low_rank_triton
from cypris_kernels.lora.grouping import group_tokens
from cypris_kernels.lora.reference import adapt_embeddings_reference, add_low_rank_reference, replace_logits_reference
from cypris_kernels.lora.slots import Selection, Site, Slots
from cypris_kernels.lora.tables import adapt_embeddings_triton, replace_logits_triton


def select(slots: Slots, row_slots: Tensor, rows: Tensor) -> Selection:
    """Once for a pass. `rows` has each token's row."""
    token_slots = row_slots[rows]
    return Selection(slots, token_slots, group_tokens(slots, token_slots) if rows.is_cuda else None)


def add_low_rank(product: Callable[[], Tensor], x: Tensor, site: Site, selection: Selection, gated: bool) -> Tensor:
    """The base model's `product` of x, plus each token's adapter's. `gated` applies `silu_gate` to the sum."""
    if x.is_cuda:
        return add_low_rank_triton(product, x.contiguous(), site, selection, gated)
    add = add_low_rank_cpu if cpu.takes(x) else add_low_rank_reference
    return add(product(), x.contiguous(), site, selection, gated)


def adapt_embeddings(out: Tensor, token_ids: Tensor, vocabulary: int, selection: Selection) -> None:
    """`out` has the base model's rows. `vocabulary` counts the tokens that adapters may add."""
    (adapt_embeddings_triton if out.is_cuda else adapt_embeddings_reference)(out, token_ids, vocabulary, selection)


def replace_logits(logits: Tensor, hidden: Tensor, selection: Selection) -> None:
    """Of the tokens that a line's adapter has its own rows for."""
    (replace_logits_triton if logits.is_cuda else replace_logits_reference)(logits, hidden, selection)
