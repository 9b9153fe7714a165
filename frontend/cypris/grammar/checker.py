"""Proves that a grammar compiles within the limits before it goes to the engine."""

import re
import signal
import threading
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

from cypris.errors import ApiError, BadRequestError
from cypris.grammar.constraint import Constraint
from cypris.postponing import wait_or_postpone
from cypris.sandbox import MOST_MEMORY, Sandbox, StoppedError
from cypris_proto.description import TextInterface
from cypris_proto.sampling import Grammar
from cypris_proto.spelling import control_tokens

MOST_CHARACTERS = 2**20
COMPILING_SECONDS = 2  # Of processor time.
KEPT_VERDICTS = 1024

_REWORDINGS = {
    r"Unimplemented keys: \[(.*?)\]": r"these keywords are not supported: \1",
    r"Unknown format: (\S*)": r'the "format" \1 is not supported',
    r"oneOf constraints are not supported.*": '"oneOf" is supported only if its options plainly differ; use "anyOf"',
    r"Resource ('.*') is not present.*": r'a "$ref" must point into the schema itself, and \1 does not',
    r"panic: assertion failed: grammar.symbols.*": "it is too large: a grammar may have about 65,000 symbols",
    r"recursion limit exceeded.*": "it is nested too deeply: JSON may have 120 levels",
}


class _Fault(NamedTuple):
    problem: str
    part: str  # The name of the constraint that has it.


class Checker:
    def __init__(self, text: TextInterface) -> None:
        self._end_tokens = [token for token in text.end_tokens if token < text.vocab_size]
        self._sandbox = Sandbox("cypris.grammar.checking_process", lambda: (text.vocab_size, control_tokens(text)))
        self._verdicts: OrderedDict[str, _Fault | None] = OrderedDict()  # By name, least recently used first.
        self._lock = threading.Lock()

    def grammar(self, constraint: Constraint) -> Grammar:
        """Raises, naming the field of the part that is at fault. It blocks, so the body must say that it `is_slow`."""
        if len(definition := constraint.definition()) > MOST_CHARACTERS:
            problem = f"as a grammar it has {len(definition)} characters, and the limit is {MOST_CHARACTERS}"
            raise BadRequestError(constraint.field, problem)
        judge = partial(self._verdict, constraint, definition)
        if fault := judge() if constraint.name in self._verdicts else wait_or_postpone(judge):
            raise BadRequestError(constraint.closure()[fault.part].field, fault.problem)
        return Grammar(constraint.name, definition, self._end_tokens)

    def close(self) -> None:
        self._sandbox.close()

    def _verdict(self, constraint: Constraint, definition: str) -> _Fault | None:
        try:
            fault = self._verdicts[constraint.name]
        except KeyError:
            fault = self._find_fault(constraint, definition)
        with self._lock:
            self._verdicts[constraint.name] = fault
            self._verdicts.move_to_end(constraint.name)
            if len(self._verdicts) > KEPT_VERDICTS:
                self._verdicts.popitem(last=False)
        return fault

    def _find_fault(self, constraint: Constraint, definition: str) -> _Fault | None:
        """The whole stopped at its first faulty part, so those before that one compile within the limit together."""
        try:
            if not (problem := self._sandbox.ask(definition)):
                return None
            for part in list(constraint.closure().values())[:-1]:
                if own := self._sandbox.ask(part.definition()):
                    return _Fault(_reworded(own), part.name)
        except StoppedError as error:
            if error.status == -signal.SIGKILL:  # From outside, so it says nothing of the grammar.
                raise ApiError(500, "the process that compiles grammars was killed; send the request again") from None
            limit = f"{COMPILING_SECONDS} s" if error.timed_out else f"{MOST_MEMORY // 2**20} MiB, or of the stack"
            problem = f"it is too costly: compiling it ran over the limit of {limit}, and was stopped; simplify it"
        return _Fault(_reworded(problem), constraint.name)


def _reworded(problem: str) -> str:
    for theirs, ours in _REWORDINGS.items():
        problem = re.sub(theirs, ours, problem)
    return problem
