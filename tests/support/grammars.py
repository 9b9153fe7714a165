"""Grammars as a worker gets them, and a walk through one without a model."""

import numpy as np

from cypris_proto.sampling import Grammar
from cypris_workers.grammars.messages import Line, mask_words

# It starts cheaply. Then each of a rule's 3,000 options is an item of the parser's.
COSTLY_TO_FOLLOW = 'start: "x" "y" option\noption: ' + " | ".join(f'"a" "{number}"' for number in range(3000))
COSTLY_TO_COMPILE = {"properties": {f"p{number}": {"type": "string", "maxLength": number} for number in range(16000)}}


def as_grammar(constraint, end_tokens=(1,), **settings):
    return Grammar(constraint.name, constraint.definition(), list(end_tokens), **settings)


def allowed_after(matchers, vocab_size, tokens, grammar=None):
    """The tokens that may come next, or the fault. With a grammar, the tokens are the whole output."""
    masks = np.zeros((1, mask_words(vocab_size)), np.int32)
    faults = matchers.fill([Line(0, tokens, grammar)], masks)
    return faults.get(0) or np.unpackbits(masks.view(np.uint8), bitorder="little").nonzero()[0].tolist()
