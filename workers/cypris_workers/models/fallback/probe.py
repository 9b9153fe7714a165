"""Asks a model what it does, by trials with stand-ins for its weights.

First it continues a long sequence, as in transformers' `generate`. Then it gets the same tokens as it will when served.
If all notes agree, tokens meet only in attention, and positions count only as they are given.
"""

import inspect
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from cypris_workers.models.fallback.attention import MASKED, Call, attending, window_of
from cypris_workers.models.fallback.experts import check_experts, is_experts
from cypris_workers.models.fallback.halves import Halves, Joint, Turns
from cypris_workers.models.fallback.skeleton import NO_INTERFACE, Blueprint, UnservableError, settle
from cypris_workers.models.fallback.stand_ins import TOKENS, LongCache, Note, StandIns
from cypris_workers.models.fallback.watch import Watch

FARTHEST = 2**15  # The last position that is tried.
CPU, META = torch.device("cpu"), torch.device("meta")


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


@dataclass(frozen=True, kw_only=True)
class Anatomy:
    joint: Joint
    heads: Heads
    windows: list[int | None]  # For each call of attention, which is what the cache takes for a layer.
    products: list[str]  # The paths of the linear layers and the experts, in the order in which they run.
    trunk: list[str]  # Those that run once, before the hidden states.
    folding: set[str]  # Those that take several lines for each token.
    embedding: str
    head: str
    is_tied: bool
    hidden: int
    vocab_size: int
    chosen_experts: int  # For each token.
    angle_bytes: int  # For each position, in float32.
    step_bytes: int  # For each token, in float32.
    launches: int
    is_capturable: bool


class Probe:
    def __init__(self, blueprint: Blueprint, longest_length: int) -> None:
        self._whole, self._is_multimodal = blueprint.build(), blueprint.is_multimodal
        self._longest, self._length = longest_length, min(longest_length, FARTHEST)
        self._paths: dict[nn.Module, str] = {module: path for path, module in self._whole.named_modules()}
        self._results: dict[nn.Module, type] = {}  # Of the modules that have run, the outer ones last.
        self._rotaries: dict[str, Turns] = defaultdict(dict)
        self._stand_ins, self._known_tokens = StandIns(self._whole), len(self._whole.get_input_embeddings().weight)
        self._token_ids = torch.arange(TOKENS) + self._known_tokens // 2
        self._positions = torch.arange(self._length - TOKENS, self._length)
        settle(self._whole, CPU, torch.float32)

    @torch.no_grad()  # In inference mode, `Watch` would not see inside composite operations.
    def examine(self) -> Anatomy:
        whole, expected = self._whole, self._run_as_transformers()
        heads, windows = _read_attention(self._stand_ins.calls, self._longest)
        embedding, head = self._paths[whole.get_input_embeddings()], self._paths[whole.get_output_embeddings()]
        is_tied, joint = _is_tied(whole, embedding, head), self._find_joint()
        runs = Counter(note.path for note in expected if note.path in self._stand_ins.replaceable)
        for path in runs:
            _hollow_out(whole.get_submodule(path))
        halves = Halves(whole, joint)
        hidden, logits = self._run_as_served(halves, expected)
        with Watch() as watch:
            halves.hidden(self._token_ids, self._positions, self._stand_ins.attend)
        tables = tree_leaves([each.tables for each in halves.angles])
        chosen = [note.inputs[1].shape[-1] for note in expected if is_experts(whole.get_submodule(note.path))]
        return Anatomy(
            joint=joint,
            heads=heads,
            windows=windows,
            products=list(runs),
            trunk=[path for path, count in runs.items() if count == 1 and path.startswith(f"{joint.body}.")],
            folding={path for path, (x, *_) in expected if path and x.shape[:-1].numel() != TOKENS},
            embedding=embedding,
            head=head,
            is_tied=is_tied,
            hidden=hidden.shape[1],
            vocab_size=logits.shape[1],
            chosen_experts=max(chosen, default=0),
            angle_bytes=sum(table.nbytes for table in tables) // self._length,
            step_bytes=watch.most_bytes // TOKENS,
            launches=watch.launches,
            is_capturable=not watch.copies_from_host and self._runs_without_values(halves),
        )

    def _run_as_transformers(self) -> list[Note]:
        whole, cache = self._whole, LongCache(self._whole.config, self._length - TOKENS)
        cache_name = "cache" if "cache" in inspect.signature(whole.forward).parameters else "past_key_values"
        hooks = [module.register_forward_hook(self._note_call, with_kwargs=True) for module in self._paths]
        whole.config._attn_implementation, notes = MASKED, self._stand_ins.take_notes()
        with attending(self._stand_ins.attend):
            logits = whole(input_ids=self._token_ids[None], use_cache=True, **{cache_name: cache}).logits
        for hook in hooks:
            hook.remove()
        if logits.shape[-1] > self._known_tokens:
            raise UnservableError("it generates tokens that it has no embedding for")
        return [*notes, Note("", [logits])]

    def _run_as_served(self, halves: Halves, expected: list[Note]) -> tuple[Tensor, Tensor]:
        halves.prepare(self._length, CPU, torch.float32)
        notes = self._stand_ins.take_notes()
        logits = halves.logits(hidden := halves.hidden(self._token_ids, self._positions, self._stand_ins.attend))
        self._stand_ins.notes = None
        for ours, theirs in zip([*notes, Note("", [logits])], expected, strict=True):
            if not ours.agrees_with(theirs):
                where = f" (before {theirs.path})" if theirs.path else ""
                raise UnservableError(f"it mixes tokens outside attention, or counts positions by itself{where}")
        return hidden, logits

    def _runs_without_values(self, halves: Halves) -> bool:
        self._whole.to(META)
        halves.prepare(self._length, META, torch.float32)
        token_ids, positions = self._token_ids.to(META), self._positions.to(META)
        try:
            with Watch() as watch:
                halves.logits(halves.hidden(token_ids, positions, self._stand_ins.attend))
        except (RuntimeError, TypeError):
            return False
        return not watch.copies_from_host

    def _note_call(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], result: object
    ) -> None:
        self._results[module] = type(result)
        if type(module).__name__.endswith("RotaryEmbedding"):
            given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
            if "position_ids" in given:
                self._rotaries[self._paths[module]][given.get("layer_type")] = given["position_ids"].shape[:-2]

    def _find_joint(self) -> Joint:
        *_, body, _ = (module for module in self._results if isinstance(module, PreTrainedModel))
        unused = self._unused(self._whole) if self._is_multimodal else []
        return Joint(self._paths[body], self._results[body], unused, self._rotaries)

    def _unused(self, module: nn.Module) -> list[str]:
        if self._results.keys().isdisjoint(module.modules()):
            return [self._paths[module]] if list(module.parameters()) else []
        return [path for child in module.children() for path in self._unused(child)]


def _read_attention(calls: list[Call], length: int) -> tuple[Heads, list[int | None]]:
    if not calls:
        raise UnservableError(NO_INTERFACE)
    if len(shapes := {Heads(call.queries.shape[1], *call.keys.shape[1:]) for call in calls}) > 1:
        raise UnservableError("its layers differ in the number or the size of their heads")
    for queries, keys, values in (call[:3] for call in calls):
        if {len(queries), len(keys), len(values)} != {TOKENS}:
            raise UnservableError("it attends to other things than its tokens")
        if values.shape[1] != keys.shape[1] or values.shape[2] > keys.shape[2]:
            raise UnservableError("its values are wider than its keys, or have other heads")
    masks = {id(call.mask): call.mask for call in calls}
    windows = {key: window_of(mask, length) for key, mask in masks.items()}
    return shapes.pop(), [windows[id(call.mask)] for call in calls]


def _is_tied(whole: Any, embedding: str, head: str) -> bool:
    ties = whole.all_tied_weights_keys
    if others := [name for name, to in ties.items() if {name, to} != {f"{embedding}.weight", f"{head}.weight"}]:
        raise UnservableError(f"it ties {others[0]} to {ties[others[0]]}, and only a tied head is supported")
    return bool(ties)


def _hollow_out(module: nn.Module) -> None:
    """As in the layer that will replace it, only the type of its weights is left for others to read."""
    if is_experts(module):
        check_experts(module)
    for name, _ in module.named_parameters():
        setattr(module, name, nn.Parameter(torch.empty(0), requires_grad=False))
