"""A tiny model in which one input token gives NaN, beside its sound twin, and requests that are played on both."""

import random
import shutil
from collections import deque
from dataclasses import dataclass
from itertools import count

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from cypris_engine.request import Request
from cypris_engine.scheduling.lookahead import MOST_STEPS
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import Ban, Sampling
from tests.support.local_engine import LocalEngine, Result
from tests.support.models import VOCAB, edit_tensors

BAD = 0  # Padding is this token too, so on a card the spare row and page 0 are NaN in most steps.
GREEDY = Sampling(temperature=0)


def poison(folder, value=torch.nan):
    """The model's head must not be tied to its embedding."""
    table = load_file(folder / "model.safetensors")[name := "model.embed_tokens.weight"]
    table[BAD] = value
    edit_tensors(folder, {name: table})
    return folder


def text(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, VOCAB), k=length)


@dataclass
class Part:
    """A request, and how it is to end."""

    prompt: list
    sampling: Sampling
    max_tokens: int
    finish: str | None  # None: its client leaves once its first step is queued.
    adapted: bool = False


def sound(prompt, sampling=GREEDY, max_tokens=3, adapted=False):
    return Part(prompt, replace(sampling, logit_bias={BAD: -100.0}, logprobs=2), max_tokens, "length", adapted)


def spoiled(before, after, sampling=GREEDY, finish="error", adapted=False):
    return Part([*before, BAD, *after], sampling, 3, finish, adapted)


def spoiled_in_decode(prompt):
    """Its second token is BAD."""
    return Part(prompt, replace(GREEDY, logit_bias={BAD: 100.0}, bans=[Ban([BAD], end=1)]), 6, "error")


class Twins:
    def __init__(self, folder, sizes, value=torch.nan, lora=None, **options):
        poisoned = poison(shutil.copytree(folder, folder.with_name(f"{folder.name}-poisoned")), value)
        self.engine, self._twin = (LocalEngine(each, sizes, **options) for each in (poisoned, folder))
        self._adapters = {engine: lora and engine.load_adapter(lora) for engine in (self.engine, self._twin)}

    def play(self, *parts):
        """Each part ends as it should, and the sound ones give what they give where nothing is NaN.

        On the twin the others are taken out at the steps where they failed, since a batch's shape shifts the rounding.
        """
        results, failed_at = self._serve(self.engine, parts, {})
        assert [result.finish for result in results] == [part.finish for part in parts]
        assert all("not finite" in result.error for result in results if result.finish == "error")
        for part, result, expected in zip(parts, results, self._serve(self._twin, parts, failed_at)[0], strict=True):
            assert result.tokens == expected.tokens[: None if part.finish == "length" else len(result.tokens)]
            if part.finish == "length":
                assert _logprobs(result) == pytest.approx(_logprobs(expected), abs=1e-4)
        return results

    def _serve(self, engine, parts, taken_out_at):
        scheduler, under_way, failed_at = engine.scheduler, deque(), {}
        requests = [self._add(engine, number, part) for number, part in enumerate(parts)]
        results = [Result(list(part.prompt)) for part in parts]
        for turn in count():
            while len(under_way) < MOST_STEPS and (step := scheduler.schedule()):
                under_way.append(engine.start(step))
                for part, request in zip(parts, requests, strict=True):
                    if part.finish is None and request.row is not None:
                        scheduler.remove(request)
            if not under_way:
                break
            for _, output in scheduler.update(under_way.popleft()()):
                result = results[output.id]
                result.tokens += output.tokens
                result.scores += output.scores or []
                result.finish, result.error, result.cached_tokens = output.finish, output.error, output.cached_tokens
                if output.error:
                    failed_at[output.id] = turn
            for request in requests:
                if taken_out_at.get(request.id) == turn and not request.finished:
                    scheduler.remove(request, reusable=False)
        return results, failed_at

    def _add(self, engine, number, part):
        spec = TokenRequest(number, part.prompt, len(part.prompt), part.max_tokens, part.sampling)
        engine.scheduler.add(request := Request(b"", spec, self._adapters[engine] if part.adapted else None))
        return request


def _logprobs(result):
    return [logprob for score in result.scores for logprob in (score.logprob, *score.top_logprobs)]
