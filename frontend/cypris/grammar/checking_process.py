"""The process that compiles grammars to find their faults. Of the vocabulary, that takes only the control tokens."""

from collections.abc import Callable

from cypris.grammar.checker import COMPILING_SECONDS
from cypris.sandbox import answer_jobs
from cypris_proto.grammars import compile_grammar, fault_of, grammar_vocabulary


def _set_up(setup: tuple[int, list[tuple[int, str]]]) -> Callable[[str], str | None]:
    vocab_size, controls = setup
    vocabulary = grammar_vocabulary([b""] * vocab_size, controls)
    return lambda definition: fault_of(compile_grammar(vocabulary, definition))


if __name__ == "__main__":
    answer_jobs(_set_up, lambda _: COMPILING_SECONDS)
