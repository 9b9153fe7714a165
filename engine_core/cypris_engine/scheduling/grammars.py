"""Holds a request back until the sampling rank has compiled its grammar, so that no step waits for a compiler."""

from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from cypris_engine.request import Request
from cypris_proto.adapters import Adapter
from cypris_proto.description import TextInterface
from cypris_proto.engine_messages import Output
from cypris_proto.sampling import Grammar
from cypris_proto.worker_messages import MATCHERS_LOST, Prepare, Prepared

SPARE_GRAMMARS = 64  # The rank keeps so many that no request has, and compiles so many more than it has rows.
SPARE_TEXTS = 4  # Those spare ones hold on to so many adapters' vocabularies, each of which takes a process.


@dataclass
class _Entry:
    grammar: Grammar
    text: TextInterface | None  # An adapter's own.
    requests: dict[Request, None] = field(default_factory=dict)
    compiled: bool = False


class Grammars:
    def __init__(self, text: TextInterface, rows: int) -> None:
        self._unsent_text: TextInterface | None = text
        self._most_in_use = rows + SPARE_GRAMMARS
        self._unsent: dict[str, _Entry] = {}  # By name, oldest first.
        self._sent: dict[str, _Entry] = {}  # Least recently asked for first.
        self._sent_texts: set[str] = set()  # By key.
        self._obsolete_texts: set[str] = set()
        self._compiling = 0  # Grammars of the last order that the rank has yet to report.

    def enter(self, request: Request) -> bool:
        """Whether it may be scheduled now."""
        if not (grammar := request.sampling.grammar):
            return True
        if entry := self._sent.pop(grammar.name, None):
            self._sent[grammar.name] = entry
        else:
            text = request.adapter.description.text if request.adapter else None
            entry = self._unsent.setdefault(grammar.name, _Entry(grammar, text))
        entry.requests[request] = None
        return entry.compiled

    def leave(self, request: Request) -> bool:
        """Whether the scheduler has had it."""
        if not (grammar := request.sampling.grammar):
            return True
        entry = self._sent.get(grammar.name) or self._unsent[grammar.name]
        del entry.requests[request]
        if not entry.requests:
            self._unsent.pop(grammar.name, None)
        return entry.compiled

    def keep_texts(self, text_keys: set[str]) -> None:
        """Of the adapters' texts, the rank is to keep no others than these."""
        self._obsolete_texts = self._sent_texts - text_keys

    def next_order(self) -> Prepare | None:
        """One at a time, so that orders leave the workers' queue to the steps."""
        if not (self._unsent or self._obsolete_texts) or self._compiling:
            return None
        idle = [name for name, entry in self._sent.items() if not entry.requests]
        room = self._most_in_use - (len(self._sent) - len(idle))
        names = list(islice(self._unsent, max(room, 0)))
        if not names and not self._obsolete_texts:
            return None
        forgotten = self._surplus(idle)
        for name in forgotten:
            del self._sent[name]
        self._sent |= {name: self._unsent.pop(name) for name in names}
        self._compiling = len(names)
        text, self._unsent_text = self._unsent_text, None
        new_texts, forgotten_texts = self._update_texts()
        return Prepare([self._sent[name].grammar for name in names], forgotten, text, new_texts, forgotten_texts)

    def take(self, report: Prepared) -> list[Request]:
        """The requests that waited for it. After a fault, they have left."""
        self._compiling -= 1
        entry = self._sent.pop(report.name) if report.fault else self._sent[report.name]
        entry.compiled = True
        return list(entry.requests)

    def _update_texts(self) -> tuple[dict[str, TextInterface], list[str]]:
        """The adapters' texts that the rank lacks for its grammars, and those that none of them needs any more."""
        needed = {entry.grammar.text_key: entry.text for entry in self._sent.values() if entry.text}
        had, self._sent_texts, self._obsolete_texts = self._sent_texts, set(needed), set()
        return {key: text for key, text in needed.items() if key not in had}, list(had - needed.keys())

    def _surplus(self, idle: list[str]) -> list[str]:
        """Of the grammars that no request has, all but the latest, within the bounds on them and on their texts."""
        keys = {name: self._sent[name].grammar.text_key for name in reversed(idle[-SPARE_GRAMMARS:])}
        kept = {"", *islice(dict.fromkeys(filter(None, keys.values())), SPARE_TEXTS)} - self._obsolete_texts
        return [name for name in idle if keys.get(name) not in kept]


def for_adapter(grammar: Grammar, adapter: Adapter | None) -> Grammar:
    """Under another tokenizer, the same definition is another grammar."""
    key = adapter.text_key if adapter else ""
    return replace(grammar, name=f"{grammar.name} {key}" if key else grammar.name, text_key=key)


def failed_by_grammar(output: Output, fault: str) -> Output:
    output.finish, output.error, output.refused = "error", fault, fault != MATCHERS_LOST
    return output
