"""From the engine's vectors to embeddings and scores."""

import math
from array import array
from collections.abc import Sequence
from operator import mul

from cypris.embeddings.run import PoolingRun
from cypris_proto.pooling import ScoreActivation

Score = float | list[float]  # A list, from a classifier with several labels.


def embedding(run: PoolingRun, index: int) -> "array[float]":
    values, pooling = array("f", run.vectors[index])[: run.request.dimensions], run.pooling
    normalizes = len(values) < pooling.width if pooling.normalized else run.request.normalize
    return array("f", _unit(values)) if normalizes else values


def scores(run: PoolingRun) -> list[Score]:
    """One for each text: a cross-encoder's own, or the cosine between the embeddings of the query and the text."""
    vectors = (array("f", vector) for vector in run.vectors[run.first_text :])
    if run.pooling.task == "score":
        activation = run.pooling.activation if run.request.use_activation else "none"
        activated = (_activate(logits, activation) for logits in vectors)
        return [labels[0] if len(labels) == 1 else labels for labels in activated]
    queries = run.vectors[: run.first_text]
    return [_cosine(array("f", queries[index % len(queries)]), vector) for index, vector in enumerate(vectors)]


def _unit(values: Sequence[float]) -> list[float]:
    length = math.hypot(*values) or 1.0
    return [value / length for value in values]


def _cosine(one: Sequence[float], other: Sequence[float]) -> float:
    return float(sum(map(mul, one, other))) / (math.hypot(*one) * math.hypot(*other) or 1.0)


def _activate(logits: Sequence[float], activation: ScoreActivation) -> list[float]:
    if activation == "sigmoid":
        return [math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit))) for logit in logits]
    if activation == "softmax":
        top = max(logits)
        total = sum(weights := [math.exp(logit - top) for logit in logits])
        return [weight / total for weight in weights]
    return list(logits)
