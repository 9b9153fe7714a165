"""The histograms of requests. They are cheap enough to update for every token, unlike prometheus_client's."""

from bisect import bisect_left
from itertools import accumulate

SECONDS = [round(scale * 10.0**power, 4) for power in range(-3, 3) for scale in (1, 2.5, 5, 7.5)]
TOKENS = [float(scale * 10**power) for power in range(6) for scale in (1, 2, 5)]
CHOICES = [1.0, 2.0, 5.0, 10.0, 20.0]


class Histogram:
    def __init__(self, name: str, meaning: str, bounds: list[float]) -> None:
        self.name, self.meaning, self._bounds = name, meaning, bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, total: float, count: int = 1) -> None:
        """So many values, which share the total equally."""
        self._counts[bisect_left(self._bounds, total / count)] += count
        self.sum += total

    def buckets(self) -> list[tuple[str, int]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


class Histograms:
    def __init__(self) -> None:
        self.all: list[Histogram] = []
        self.first_token = self._add("time_to_first_token_seconds", "From arrival to the first token.", SECONDS)
        self.between_tokens = self._add("inter_token_latency_seconds", "From one token to the next.", SECONDS)
        self.per_token = self._add("time_per_output_token_seconds", "A request's mean time per token.", SECONDS)
        self.latency = self._add("e2e_request_latency_seconds", "From arrival to the end.", SECONDS)
        self.queue_time = self._add("request_queue_time_seconds", "From arrival to admission.", SECONDS)
        self.prefill_time = self._add("request_prefill_time_seconds", "From admission to the first token.", SECONDS)
        self.decode_time = self._add("request_decode_time_seconds", "From the first token to the last.", SECONDS)
        self.prompt_len = self._add("request_prompt_tokens", "Tokens in a prompt.", TOKENS)
        self.output_len = self._add("request_generation_tokens", "Tokens in an output.", TOKENS)
        self.n = self._add("request_params_n", "Choices that a client asked for, for one prompt.", CHOICES)
        self.best_of = self._add("request_params_best_of", "Sequences that those were chosen from.", CHOICES)

    def _add(self, name: str, meaning: str, bounds: list[float]) -> Histogram:
        self.all.append(Histogram(name, meaning, bounds))
        return self.all[-1]
