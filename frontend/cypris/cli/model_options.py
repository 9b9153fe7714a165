"""Reads the model's options, and folds vLLM's words for a task and its forms of a limit on images into them."""

import argparse
import contextlib
import json

from cypris.cli.flags import BOOLEANS, FILE, FLAG, FileValue, Given, build_group
from cypris.cli.legacy import drop_idle, drop_off, is_off
from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError

FOR_POOLING_AND_IMAGES = ("task", "pooler_config", "language_model_only", "limit_mm_per_prompt", "mm_processor_kwargs")
TASKS = {"embedding": "embed", "classify": "score"}
MOST_IMAGES = 2**16


def read_model(arguments: argparse.Namespace, given: dict[str, Given], notes: list[str]) -> ModelConfig:
    """`notes` gains what has no effect. The two options that were once ignored take any value."""
    drop_off(given, FOR_POOLING_AND_IMAGES)
    if task := _find_task(arguments, given.pop("task", None)):
        given["task"] = task
    if (switch := given.get("language_model_only")) and switch.word.lower() not in BOOLEANS:
        notes += drop_idle(given, ["language_model_only"], "it is neither true nor false")
    if limits := given.get("limit_mm_per_prompt"):
        if (count := _image_limit(limits.word)) is None:
            notes += drop_idle(given, ["limit_mm_per_prompt"], "it gives no number of images")
        else:
            given["limit_mm_per_prompt"] = limits._replace(word=json.dumps({"image": min(count, MOST_IMAGES)}))
    return build_group(ModelConfig, given)


def _find_task(arguments: argparse.Namespace, own: Given | None) -> Given | None:
    """Of --task, --convert and --runner, those of the best standing count. They must agree."""
    offers = [own] if own else []
    for flag in ("--convert", "--runner"):
        if word := getattr(arguments, flag):
            offers.append(Given(word, word.source, FILE) if isinstance(word, FileValue) else Given(word, flag, FLAG))
    offers = [each._replace(word=TASKS.get(each.word.lower(), each.word.lower())) for each in offers]
    offers = sorted((each for each in offers if not is_off(each.word, ("auto",))), key=lambda each: each.standing)
    best = None
    for offer in offers:
        pair = {offer.word, best.word if best else offer.word}
        narrows = "pooling" in pair and "generate" not in pair
        if best and len(pair) > 1 and not narrows and offer.standing == best.standing:
            raise StartupError(f"{best.source} and {offer.source} ask for different tasks: give only one")
        if not best or (narrows and best.word == "pooling"):
            best = offer
    return best


def _image_limit(word: str) -> int | None:
    """From image=4,video=0 or {"image": 4} or {"image": {"count": 4}}."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        if word.lstrip().startswith("{"):
            limit = json.loads(word)["image"]
        else:
            limit = dict(pair.split("=") for pair in word.lower().replace(" ", "").split(",") if pair)["image"]
        count = int(str(limit["count"] if isinstance(limit, dict) else limit).removesuffix(".0"))
        return count if count >= 0 else None
    return None
