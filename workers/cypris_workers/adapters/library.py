"""Loads adapters from folders and from the hub into a rank's bank, at the start or beside its steps."""

import hashlib
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from cypris_proto.adapters import AdapterDescription, AdapterSource
from cypris_proto.config import AdapterConfig, ModelConfig
from cypris_proto.description import TextInterface
from cypris_proto.errors import StartupError
from cypris_proto.worker_messages import AdapterRead, ReadAdapter
from cypris_workers.adapters.bank import AdapterBank
from cypris_workers.adapters.files import list_weights, read_config, repository_of
from cypris_workers.adapters.names import LayerNames, Table
from cypris_workers.adapters.own_text import BaseText
from cypris_workers.adapters.reading import LoraReader, read_soft_prompt
from cypris_workers.adapters.settings import LoraSettings, read_settings
from cypris_workers.adapters.text_reader import read_own_text
from cypris_workers.adapters.token_rows import BaseTable
from cypris_workers.adapters.weights import Lora, SoftPrompt
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.stored import some
from cypris_workers.loading.banks import Bank, Matched
from cypris_workers.loading.matching import Whole

LONGEST_FAULT = 2000  # Characters. It may quote a file.
SKIPPED_TENSORS = (
    "The adapter %r changes only the language model. Its tensors for other parts, such as a vision tower, are "
    "skipped: %s. Merge it into the model if images need them."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    """The model that adapters apply to."""

    checkpoint: Checkpoint
    whole: Whole
    tables: Matched  # The whole embedding and, unless it is tied, the head. Empty if the weights are drawn.
    text: TextInterface | None  # On the rank that describes adapters' own.


class Library:
    def __init__(self, bank: AdapterBank, base: Base, model: ModelConfig, options: AdapterConfig) -> None:
        """`options` are settled."""
        self._bank, self._model, self._options, whole = bank, model, options, base.whole
        stored = base.checkpoint.sources(whole.shapes, whole.family) if base.tables else {}
        self._tables = _tables_of(base)
        self._reader = LoraReader(LayerNames(whole, stored), self._tables, whole.config.tied_head, options)
        self._text = base.text and BaseText(base.text, _shipped_template(base, model), model.trust_remote_code)
        self._one_at_a_time = threading.Lock()  # It bounds the memory and the cores that loading takes.
        self._lock = threading.Lock()
        self._awaited: set[int] = set()  # Being read, and not dropped since.

    def load(self, adapter: int, source: AdapterSource) -> AdapterDescription:
        """Its errors say "it", and leave the name to the caller."""
        repository = repository_of(source, self._model)
        settings = read_settings(read_config(repository), source.kind)
        tensors = list_weights(repository)
        with self._one_at_a_time:
            weights: Lora | SoftPrompt
            if isinstance(settings, LoraSettings):
                weights = self._reader.read(settings, tensors)
                vocab_size, virtual_tokens = weights.vocab_size, 0
                if self._text and (idle := self._reader.idle_keys(tensors)):  # One rank's word is enough.
                    log.warning(SKIPPED_TENSORS, source.name, some(idle))
            else:
                weights = read_soft_prompt(settings, tensors, self._tables["embedding"].width, self._options)
                vocab_size, virtual_tokens = self._tables["embedding"].rows, len(weights.embeddings)
            text = read_own_text(self._text, repository, vocab_size) if self._text else None
            return AdapterDescription(_digest(weights), self._bank.keep(adapter, weights), virtual_tokens, text)

    def read(self, order: ReadAdapter, report: Callable[[AdapterRead], None]) -> None:
        """Returns at once. Each has a thread, so that a slow download holds up no other."""
        with self._lock:
            self._awaited.add(order.id)
        threading.Thread(target=lambda: report(self._try_to_load(order)), daemon=True).start()

    def drop(self, adapter: int) -> None:
        with self._lock:
            self._awaited.discard(adapter)
            self._bank.drop(adapter)

    def _try_to_load(self, order: ReadAdapter) -> AdapterRead:
        try:
            outcome = AdapterRead(order.id, self.load(order.id, order.source))
        except Exception as error:  # Whatever a file does to its reader, the steps go on.
            if not (is_foreseen := isinstance(error, StartupError | OSError)):
                log.error("Loading the adapter %r failed.", order.source.name, exc_info=error)
            fault = str(error) if is_foreseen else f"{type(error).__name__}: {error}"
            outcome = AdapterRead(order.id, None, fault[:LONGEST_FAULT].encode(errors="replace").decode())
        with self._lock:
            if order.id not in self._awaited:
                self._bank.drop(order.id)
            self._awaited.discard(order.id)
        return outcome


def _tables_of(base: Base) -> dict[Table, BaseTable]:
    model = base.whole.model
    embedding = base.tables.get(model.embedding_name)
    head = base.tables.get(model.head_name, embedding)
    assert not isinstance(embedding, Bank) and not isinstance(head, Bank)
    shape = base.whole.shapes[model.embedding_name]
    head_shape = base.whole.shapes.get(model.head_name, shape)
    return {
        "embedding": BaseTable("embedding", base.whole.config.vocab_size, shape[1], embedding),
        "head": BaseTable("head", base.whole.config.vocab_size, head_shape[1], head),
    }


def _shipped_template(base: Base, model: ModelConfig) -> str | None:
    text = base.text
    if text and model.chat_template:
        with suppress(StartupError):  # A broken template may be why it was replaced.
            text = base.checkpoint.text(replace(model, chat_template=None), text.vocab_size)
    return text.tokenizer.chat_template if text else None


def _digest(weights: Lora | SoftPrompt) -> str:
    digest = hashlib.sha256()

    def add(part: object) -> None:
        if is_dataclass(part):
            part = {field.name: getattr(part, field.name) for field in fields(part)}
        if isinstance(part, Mapping):
            for name in sorted(part):
                add(name)
                add(part[name])
        elif isinstance(part, Tensor):
            add((part.dtype, tuple(part.shape)))
            digest.update(part.contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(f"{part!r}\n".encode())

    add(weights)
    return digest.hexdigest()
