"""Serves the same requests alone and in all the circumstances that change how their tokens fall into steps."""

import random
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from cypris_proto.description import Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import Mirostat, Sampling
from tests.support.models import VOCAB

SIZES = Sizes(max_model_len=640, rows=24, step_tokens=384, page_size=16, pages=400)
OUTPUT, KEPT = 24, 20  # Tokens of a reply, and those that a request which goes on from it starts with.
PROMPT_TOP = 3


def _request(length, sampling):
    tokens = random.Random(length).choices(range(2, VOCAB), k=length)
    return TokenRequest(0, tokens, length, OUTPUT, replace(sampling, prompt_logprobs=PROMPT_TOP))


LONG = _request(541, Sampling(seed=1, top_p=0.9, repetition_penalty=1.2, logprobs=VOCAB))
SHORT = _request(2, Sampling(seed=2, mirostat=Mirostat(5, 0.1, 10), logprobs=40))


@dataclass(frozen=True)
class Subject:
    spec: TokenRequest
    adapter: object = None


class Circumstances:
    """Each method serves the subjects, and returns their results. Neighbours take turns with the `adapters`."""

    def __init__(self, engine, subjects=None, adapters=(None,)):
        self._engine, self._adapters = engine, adapters
        self._subjects = subjects or [Subject(LONG), Subject(SHORT)]

    def differences(self, expected=None, names=None):
        """By circumstance, where the results first differ from the `expected`, or else from those served alone."""
        expected = expected or self.alone()
        found = {}
        for name in names or ("in_small_chunks", "in_a_crowd", "from_the_cache", "as_prompts", "preempted", "resumed"):
            for index, (result, lone) in enumerate(zip(getattr(self, name)(expected), expected, strict=True)):
                if difference := first_difference(result, lone):
                    found[f"{name}, request {index}"] = difference
        return found

    def alone(self):
        self._engine.start_afresh()
        return [self._serve([subject])[0] for subject in self._subjects]

    def in_small_chunks(self, _):
        self._engine.start_afresh(step_tokens=37)
        return self._serve(self._subjects)

    def in_a_crowd(self, _):
        """Some neighbours share the first subject's prompt, and each leaves at its own time."""
        self._engine.start_afresh(step_tokens=201)
        rng, first = random.Random(0), self._subjects[0]
        samplings = Sampling(temperature=0), Sampling(seed=3, logprobs=64), Sampling(seed=4, typical_p=0.9, logprobs=1)

        def neighbour(index, start, adapter):
            tokens = start + rng.choices(range(2, VOCAB), k=rng.randint(1, 24))
            return Subject(TokenRequest(0, tokens, len(tokens), rng.randint(1, 20), samplings[index % 3]), adapter)

        others = [neighbour(index, [], self._adapters[index % len(self._adapters)]) for index in range(17)]
        twins = [neighbour(index, [] if self._is_recurrent else first.spec.tokens, first.adapter) for index in range(4)]
        return self._serve(others[:9] + self._subjects + twins + others[9:])[9 : 9 + len(self._subjects)]

    def from_the_cache(self, expected):
        """It still holds the crowd's pages: first of the prompts, and then of the replies."""
        results = self._serve([self._going_on(*each, 0) for each in zip(self._subjects, expected, strict=True)])
        assert self._is_recurrent or results[0].cached_tokens >= len(self._subjects[0].spec.tokens) - 32
        if any(map(first_difference, results, expected)):
            return results
        return self._serve([self._going_on(*each, KEPT) for each in zip(self._subjects, expected, strict=True)])

    def as_prompts(self, expected):
        """What was generated a token at a time is scored at once."""
        self._engine.start_afresh()
        return self._serve(
            [
                Subject(replace(own.spec, tokens=lone.tokens, prompt_len=len(lone.tokens), max_tokens=0), own.adapter)
                for own, lone in zip(self._subjects, expected, strict=True)
            ]
        )

    def preempted(self, _):
        self._engine.start_afresh(step_tokens=130)
        scheduler, calls = self._engine.scheduler, count()
        schedule = scheduler.schedule

        def schedule_after_preempting():
            if (call := next(calls)) in (2, 12, 17):
                scheduler.preempt(list(scheduler.running)[call % len(scheduler.running)])
            return schedule()

        scheduler.schedule = schedule_after_preempting
        results = self._serve(self._subjects)
        assert scheduler.preemptions >= 2
        return results

    def resumed(self, expected):
        """As after a crash: with the output so far, and an empty cache."""
        self._engine.start_afresh(step_tokens=300)
        return self._serve([self._going_on(*each, KEPT) for each in zip(self._subjects, expected, strict=True)])

    @property
    def _is_recurrent(self):
        return self._engine.description.layer_groups[-1].recurrent

    def _going_on(self, subject, lone, kept):
        spec, sampling = subject.spec, replace(subject.spec.sampling, prompt_logprobs=None)
        if kept and sampling.mirostat:
            sampling = replace(sampling, mirostat=replace(sampling.mirostat, mu=lone.mus[kept - 1]))
        return Subject(replace(spec, tokens=lone.tokens[: spec.prompt_len + kept], sampling=sampling), subject.adapter)

    def _serve(self, subjects):
        specs = [replace(subject.spec, id=index) for index, subject in enumerate(subjects)]
        return self._engine.serve(specs, adapters=[subject.adapter for subject in subjects])


def first_difference(result, lone):
    """`result` may score fewer positions, and list fewer alternatives. Both end with the same position."""
    assert result.scores and len(result.tokens) == len(lone.tokens), (result.finish, result.error)
    first = len(result.tokens) - len(result.scores)
    for position, score, wanted in zip(count(first), result.scores, lone.scores[-len(result.scores) :]):
        top = len(score.top_ids)
        wanted = replace(wanted, top_ids=wanted.top_ids[:top], top_logprobs=wanted.top_logprobs[:top])
        if score != wanted or result.tokens[position] != lone.tokens[position]:
            return f"position {position} has {score.logprob} for {wanted.logprob}, and ids {score.top_ids[:3]}"
    return None if result.mus == lone.mus[len(lone.mus) - len(result.mus) :] else "mirostat's numbers differ"
