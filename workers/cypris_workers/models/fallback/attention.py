"""Our side of transformers' attention interface: what a model asks of attention, and who answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from cypris_workers.models.fallback.skeleton import UnservableError

# transformers makes no masks for an implementation that has no mask function, and so reads no positions on the host.
UNMASKED, MASKED = "cypris", "cypris_masked"
# The mask has the last word on the window and on causality, as in transformers' own default.
WITHOUT_EFFECT = {"dropout", "sliding_window", "is_causal", "position_ids", "use_cache", "logits_to_keep"}


class Call(NamedTuple):
    queries: Tensor  # [tokens, heads, head size], as are the next two.
    keys: Tensor
    values: Tensor
    mask: object
    scale: float
    soft_cap: float | None
    sinks: Tensor | None


Attend = Callable[[Call], Tensor]

# Not every model hands its keyword arguments down to its attention.
_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def window_of(mask: object, length: int) -> int | None:
    """For sequences of up to this length. Only a causal mask is served, with or without a window."""
    if not (allows := getattr(mask, "allows", None)):
        raise UnservableError("its attention is not causal, or adds a bias or a selection of its own to the mask")
    queries, keys, first = torch.tensor([[0], [length - 2], [length - 1]]), torch.arange(length), torch.tensor(0)
    allowed = allows(first, first, queries, keys).expand(-1, length)
    window = int(allowed[-1].sum())
    if not torch.equal(allowed, (keys <= queries) & (keys > queries - window)):
        raise UnservableError("its attention is bidirectional or chunked, and not causal with a sliding window or none")
    return window if window < length else None


def _attention(
    module: nn.Module,
    query: Tensor,  # [sequences, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    if unknown := [name for name in others.keys() - WITHOUT_EFFECT if _is_set(others[name])]:
        raise UnservableError(f"its attention takes {min(unknown)}, which the paged kernels do not")
    queries, keys, values = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    out = _attend.get()(Call(queries, keys, values, attention_mask, scale, softcap, s_aux))
    return out.unflatten(0, (len(query), -1)), None


def _is_set(argument: object) -> bool:
    return argument is not None and argument is not False


def _mask(*, mask_function: Callable[..., Tensor], **_: object) -> Tensor:
    """A stand-in that carries its rule. Whatever a model derives from it has none."""
    mask = torch.zeros(1, 1, 1, 1)
    vars(mask)["allows"] = mask_function
    return mask


AttentionInterface.register(UNMASKED, _attention)
AttentionInterface.register(MASKED, _attention)
AttentionMaskInterface.register(MASKED, _mask)
