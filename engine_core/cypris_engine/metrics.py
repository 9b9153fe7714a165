"""The engine's metrics. They live in the core so that every frontend shows the same ones."""

import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from cypris_engine.request import Request
from cypris_engine.scheduler import Scheduler
from cypris_proto.config import EngineConfig
from cypris_proto.description import Sizes
from cypris_proto.engine_messages import Ended, EndReason

THROUGHPUT_SECONDS = 10.0
SECONDS = [round(scale * 10.0**power, 4) for power in range(-3, 3) for scale in (1, 2.5, 5, 7.5)]
TOKENS = [float(scale * 10**power) for power in range(6) for scale in (1, 2, 5)]

log = logging.getLogger(__name__)


class Histogram:
    """Cheap enough to update for every token, which prometheus_client's locking one is not."""

    def __init__(self, name: str, meaning: str, bounds: list[float]) -> None:
        self.name, self.meaning, self._bounds = name, meaning, bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, int]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


class Metrics(Collector):
    def __init__(
        self, config: EngineConfig, model_name: str, sizes: Sizes, scheduler: Scheduler, count_held: Callable[[], int]
    ) -> None:
        """`count_held` counts the requests that wait outside the scheduler."""
        self._count_waiting: Callable[[], int] = lambda: len(scheduler.waiting) + count_held()
        self._config, self._model_name, self._sizes, self._scheduler = config, model_name, sizes, scheduler
        self._prompt_tokens = self._cached_tokens = self._restored_tokens = self._generated_tokens = 0
        self._finished: Counter[str] = Counter(stop=0, length=0, abort=0, error=0)
        self._window = (time.monotonic(), 0, 0)  # When it began, and the two token counts then.
        self._rates = (0.0, 0.0)
        self._first_token = Histogram("time_to_first_token_seconds", "From arrival to the first token.", SECONDS)
        self._between_tokens = Histogram("inter_token_latency_seconds", "From one token to the next.", SECONDS)
        self._per_token = Histogram("time_per_output_token_seconds", "A request's mean time per token.", SECONDS)
        self._latency = Histogram("e2e_request_latency_seconds", "From arrival to the end.", SECONDS)
        self._queue_time = Histogram("request_queue_time_seconds", "From arrival to admission.", SECONDS)
        self._prefill_time = Histogram("request_prefill_time_seconds", "From admission to the first token.", SECONDS)
        self._decode_time = Histogram("request_decode_time_seconds", "From the first token to the last.", SECONDS)
        self._prompt_len = Histogram("request_prompt_tokens", "Tokens in a prompt.", TOKENS)
        self._output_len = Histogram("request_generation_tokens", "Tokens in an output.", TOKENS)
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)

    def record_tokens(self, request: Request, count: int, now: float) -> None:
        self._generated_tokens += count
        if request.first_token_at:
            self._between_tokens.observe(now - request.last_token_at)
        elif request.part == "later":
            request.first_token_at = now
        else:
            request.first_token_at = now
            self._prompt_tokens += request.prompt_len
            self._cached_tokens += request.cached_tokens
            self._restored_tokens += request.restored_tokens
            self._first_token.observe(now - request.arrived_at)
            self._queue_time.observe(request.admitted_at - request.arrived_at)
            self._prefill_time.observe(now - request.admitted_at)
        request.last_token_at = now

    def record_finish(self, request: Request, reason: EndReason) -> None:
        if not request.part:
            generated, last = len(request.tokens) - request.prompt_len, request.last_token_at
            seconds, decoding = last - request.arrived_at, last - request.first_token_at
            self.record_end(Ended(reason, request.prompt_len, generated, seconds, decoding))

    def record_end(self, ended: Ended) -> None:
        self._finished[ended.reason] += 1
        if ended.reason in ("abort", "error"):
            return
        self._latency.observe(ended.seconds)
        self._decode_time.observe(ended.decode_seconds)
        self._prompt_len.observe(ended.prompt_len)
        self._output_len.observe(ended.output_len)
        if ended.output_len > 1:
            self._per_token.observe(ended.decode_seconds / (ended.output_len - 1))

    def roll_throughput(self, now: float) -> None:
        """Close the throughput window if it is due, and log it if anything happened."""
        began, prompt_tokens, generated_tokens = self._window
        if (seconds := now - began) < THROUGHPUT_SECONDS:
            return
        self._window = (now, self._prompt_tokens, self._generated_tokens)
        self._rates = (
            (self._prompt_tokens - prompt_tokens) / seconds,
            (self._generated_tokens - generated_tokens) / seconds,
        )
        if any(self._rates) and not self._config.disable_log_stats:
            log.info(
                "%.0f prompt and %.0f output tokens/s, %d running, %d waiting, KV cache %.0f%% used",
                *self._rates,
                len(self._scheduler.running),
                self._count_waiting(),
                100 * self._cache_usage(),
            )

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        prefix, labels, values = f"{self._config.metrics_prefix}:", ["model_name"], [self._model_name]
        for kind, name, meaning, value in self._scalars():
            scalar = kind(prefix + name, meaning, labels=labels)
            scalar.add_metric(values, value)
            yield scalar

        finished = CounterMetricFamily(
            prefix + "request_success", "Requests that ended.", labels=[*labels, "finished_reason"]
        )
        for reason, count in self._finished.items():
            finished.add_metric([*values, reason], count)
        yield finished

        sizes = self._sizes
        shape = {"block_size": sizes.page_size, "num_gpu_blocks": sizes.pages, "num_cpu_blocks": sizes.host_pages}
        cache = GaugeMetricFamily(prefix + "cache_config_info", "The KV cache's shape.", labels=[*labels, *shape])
        cache.add_metric([*values, *map(str, shape.values())], 1)
        yield cache

        for histogram in vars(self).values():
            if isinstance(histogram, Histogram):
                family = HistogramMetricFamily(prefix + histogram.name, histogram.meaning, labels=labels)
                family.add_metric(values, histogram.buckets(), histogram.sum)
                yield family

    def _scalars(self) -> list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, float]]:
        gauge, counter, scheduler = GaugeMetricFamily, CounterMetricFamily, self._scheduler
        device_hits = (self._cached_tokens - self._restored_tokens) / max(1, self._prompt_tokens)
        host_hits = self._restored_tokens / max(1, self._prompt_tokens)
        swap_usage = len(scheduler.cache.swap_space.slot_of) / max(1, self._sizes.host_pages)
        return [
            (gauge, "num_requests_running", "Requests that hold a row.", len(scheduler.running)),
            (gauge, "num_requests_waiting", "Requests in the queue.", self._count_waiting()),
            (gauge, "kv_cache_usage_perc", "The share of KV pages in use, 0 to 1.", self._cache_usage()),
            (gauge, "gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", self._cache_usage()),
            (gauge, "gpu_prefix_cache_hit_rate", "The share of prompt tokens found on the device.", device_hits),
            (gauge, "cpu_cache_usage_perc", "The share of the swap space that holds pages, 0 to 1.", swap_usage),
            (gauge, "cpu_prefix_cache_hit_rate", "The share of prompt tokens found in the swap space.", host_hits),
            (gauge, "avg_prompt_throughput_toks_per_s", "Recent prompt tokens per second.", self._rates[0]),
            (gauge, "avg_generation_throughput_toks_per_s", "Recent output tokens per second.", self._rates[1]),
            (counter, "prompt_tokens", "Prompt tokens, cached ones included.", self._prompt_tokens),
            (counter, "generation_tokens", "Output tokens.", self._generated_tokens),
            (counter, "prefix_cache_queries", "Prompt tokens looked up in the cache.", self._prompt_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found in the cache.", self._cached_tokens),
            (counter, "num_preemptions", "Requests sent back to the queue for want of pages.", scheduler.preemptions),
        ]

    def _cache_usage(self) -> float:
        pool = self._scheduler.cache.pool
        return 1 - pool.available / pool.total
