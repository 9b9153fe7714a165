"""The recipe that an architecture has by itself, without the files of sentence-transformers."""

from typing import Any

import msgspec

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Size
from cypris_workers.models.bert import Bert
from cypris_workers.models.native import Native
from cypris_workers.pooling.labels import CLASSIFIER, Labels
from cypris_workers.pooling.recipe import Dense, Normalize, Recipe
from cypris_workers.pooling.sentence_files import score_activation

PLAIN_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")


class _ClassifierKeys(msgspec.Struct):
    id2label: dict[str, Any] | None = None
    num_labels: Size = 2
    pad_token_id: int | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None


def plain_recipe(labels: Labels, family: Native, task: str, *, has_files: bool) -> Recipe:
    name = labels.architecture
    if name.endswith(CLASSIFIER) and task != "embed":
        return _classifier(labels, family)
    is_known = not name or name.endswith(PLAIN_ENCODERS) or has_files
    if labels.is_encoder and not is_known and task != "embed":
        raise StartupError(f"the head of a {name} is not supported. --task embed serves the encoder under it")
    return Recipe(modes=("mean",)) if labels.sees_ahead else Recipe(modes=("lasttoken",), stages=(Normalize(),))


def _classifier(labels: Labels, family: Native) -> Recipe:
    try:
        keys = msgspec.convert(labels.raw, _ClassifierKeys)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json is not that of a {labels.architecture}: {error}") from None
    width, classes = family.hidden_size, len(keys.id2label) if keys.id2label else keys.num_labels
    if stated := keys.sentence_transformers.get("activation_fn") or keys.sbert_ce_default_activation_function:
        activation = score_activation(str(stated), "config.json")
    else:
        activation = "sigmoid" if classes == 1 else "none"
    if isinstance(family, Bert):
        first, between, second = family.CLASSIFIER
        stages = (Dense(first, width, width, between), Dense(second, width, classes))
        return Recipe(modes=("cls",), stages=stages, task="score", activation=activation)
    score = Dense("score", width, classes, bias=False)
    padding = None if labels.sees_ahead else keys.pad_token_id
    return Recipe(modes=("lasttoken",), stages=(score,), task="score", activation=activation, unread_end=padding)
