"""The engine's metrics. They live in the core so that every frontend shows the same ones."""

import logging
import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from cypris_engine.metrics.gauges import Gauges, Levels
from cypris_engine.metrics.histograms import Histograms
from cypris_engine.request import Request
from cypris_proto.config import EngineConfig
from cypris_proto.engine_messages import Asked, Ended, EndReason

THROUGHPUT_SECONDS = 10.0

Scalar = tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, float]  # With a name and a meaning.

log = logging.getLogger(__name__)


class Metrics(Collector):
    """Counts run on from one model to the next. All bear the name of the latest."""

    def __init__(self, config: EngineConfig, model_name: str = "") -> None:
        self.is_ready = self.is_stalled = False
        self.worker_restarts = self.not_finite = 0
        self._gauges: Gauges | None = None
        self._config, self._model_name = config, model_name
        self._earlier: Counter[str] = Counter()  # The counts of models that are gone.
        self._prompt_tokens = self._cached_tokens = self._restored_tokens = self._generated_tokens = 0
        self._finished: Counter[str] = Counter(stop=0, length=0, abort=0, error=0)
        self._window = (time.monotonic(), self._counts())  # When it began, and the counts then.
        self._rates = (0.0, 0.0)  # Of prompt and output tokens, in the last window.
        self._histograms = Histograms()
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)

    @property
    def successes(self) -> int:
        return self._finished["stop"] + self._finished["length"]

    def watch(self, gauges: Gauges) -> None:
        self._gauges, self._model_name = gauges, gauges.model_name

    def stop_watching(self) -> None:
        assert self._gauges
        self._earlier.update(self._gauges.counts())
        self._gauges = None

    def record_tokens(self, request: Request, count: int, now: float) -> None:
        times = request.times
        self._generated_tokens += count
        if times.first_token:
            self._histograms.between_tokens.observe(now - times.last_token, count or 1)
        else:
            times.first_token = now
            if request.part != "later" and not request.earlier_output:  # Else its start has been counted.
                self._record_start(request)
        times.last_token = now

    def record_finish(self, request: Request, reason: EndReason) -> None:
        if request.part:  # Its frontend reports the end of the whole series.
            return
        times = request.times
        ended = Ended(
            reason,
            prompt_len=request.prompt_len - request.virtual_tokens,
            output_len=len(request.tokens) - request.prompt_len,
            seconds=times.last_token - times.arrived,
            decode_seconds=times.last_token - times.first_token,
        )
        self.record_end(ended, request.earlier_output)

    def record_asked(self, asked: Asked) -> None:
        if asked.prompts > 0:
            self._histograms.n.observe(asked.n * asked.prompts, asked.prompts)
            self._histograms.best_of.observe(asked.best_of * asked.prompts, asked.prompts)

    def record_end(self, ended: Ended, earlier_output: int = 0) -> None:
        """The times are those of its last attempt."""
        self._finished[ended.reason] += 1
        if ended.reason in ("abort", "error"):
            return
        self._histograms.latency.observe(
            max(0.0, ended.seconds)
        )  # A stop string may end an attempt before its first token.
        self._histograms.decode_time.observe(ended.decode_seconds)
        self._histograms.prompt_len.observe(ended.prompt_len)
        self._histograms.output_len.observe(ended.output_len)
        if (intervals := ended.output_len - earlier_output - 1) > 0:
            self._histograms.per_token.observe(ended.decode_seconds / intervals)

    def roll_throughput(self, now: float) -> None:
        """Close the throughput window if it is due, and log it if anything happened."""
        began, before = self._window
        if (seconds := now - began) < THROUGHPUT_SECONDS:
            return
        self._window = (now, self._counts())
        new, levels = self._window[1] - before, self._levels()
        self._rates = (new["prompt"] / seconds, new["generated"] / seconds)
        drafted = new["drafted"]
        drafts = f", {new['accepted'] / drafted:.0%} of {drafted} drafts accepted" if drafted else ""
        if any(self._rates) and not self._config.disable_log_stats:
            log.info(
                "%.0f prompt and %.0f output tokens/s, %d running, %d waiting, KV cache %.0f%% used%s",
                *self._rates,
                levels.running,
                levels.waiting,
                100 * levels.cache,
                drafts,
            )

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        prefix, labels, values = f"{self._config.metrics_prefix}:", ["model_name"], [self._model_name]
        for kind, name, meaning, value in self._scalars() + _of_speculation(self._counts()):
            scalar = kind(prefix + name, meaning, labels=labels)
            scalar.add_metric(values, value)
            yield scalar

        finished = CounterMetricFamily(
            prefix + "request_success", "Requests that ended.", labels=[*labels, "finished_reason"]
        )
        for reason, count in self._finished.items():
            finished.add_metric([*values, reason], count)
        yield finished

        for name, meaning, own, value in self._gauges.infos() if self._gauges else ():
            info = GaugeMetricFamily(prefix + name, meaning, labels=[*labels, *own])
            info.add_metric([*values, *map(str, own.values())], value)
            yield info

        for histogram in self._histograms.all:
            family = HistogramMetricFamily(prefix + histogram.name, histogram.meaning, labels=labels)
            family.add_metric(values, histogram.buckets(), histogram.sum)
            yield family

    def _record_start(self, request: Request) -> None:
        times = request.times
        self._prompt_tokens += request.prompt_len - request.virtual_tokens
        self._cached_tokens += request.cached_tokens
        self._restored_tokens += min(request.pages.restored_tokens, request.cached_tokens)
        self._histograms.first_token.observe(times.first_token - times.arrived)
        self._histograms.queue_time.observe(times.admitted - times.arrived)
        self._histograms.prefill_time.observe(times.first_token - times.admitted)

    def _counts(self) -> Counter[str]:
        counts = Counter(prompt=self._prompt_tokens, generated=self._generated_tokens)
        counts.update(self._earlier)
        counts.update(self._gauges.counts() if self._gauges else {})
        return counts

    def _levels(self) -> Levels:
        return self._gauges.levels() if self._gauges else Levels()

    def _scalars(self) -> list[Scalar]:
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        levels, counts = self._levels(), self._counts()
        device_hits = (self._cached_tokens - self._restored_tokens) / max(1, self._prompt_tokens)
        host_hits = self._restored_tokens / max(1, self._prompt_tokens)
        return [
            (gauge, "num_requests_running", "Requests that hold a row.", levels.running),
            (gauge, "num_requests_waiting", "Requests in the queue.", levels.waiting),
            (gauge, "num_requests_swapped", "Always 0: a preempted request waits in the queue.", 0),
            (gauge, "engine_ready", "1 while a model is served, without a stall or a drain.", self.is_ready),
            (gauge, "engine_stalled", "1 while the workers have long been silent.", self.is_stalled),
            (gauge, "kv_cache_usage_perc", "The share of KV pages in use, 0 to 1.", levels.cache),
            (gauge, "gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", levels.cache),
            (gauge, "gpu_prefix_cache_hit_rate", "The share of prompt tokens found on the device.", device_hits),
            (gauge, "cpu_cache_usage_perc", "The share of the swap space that holds pages, 0 to 1.", levels.swap),
            (gauge, "cpu_prefix_cache_hit_rate", "The share of prompt tokens found in the swap space.", host_hits),
            (gauge, "avg_prompt_throughput_toks_per_s", "Recent prompt tokens per second.", self._rates[0]),
            (gauge, "avg_generation_throughput_toks_per_s", "Recent output tokens per second.", self._rates[1]),
            (counter, "prompt_tokens", "Prompt tokens, cached ones included.", self._prompt_tokens),
            (counter, "generation_tokens", "Output tokens.", self._generated_tokens),
            (counter, "prefix_cache_queries", "Prompt tokens looked up in the cache.", self._prompt_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found in the cache.", self._cached_tokens),
            (counter, "num_preemptions", "Requests sent back to the queue for want of pages.", counts["preemptions"]),
            (counter, "images_encoded", "Images that went through the vision tower.", counts["images"]),
            (counter, "worker_restarts", "Times that the workers were started again.", self.worker_restarts),
            (counter, "requests_not_finite", "Requests that failed on NaN or infinite output.", self.not_finite),
        ]


def _of_speculation(counts: Counter[str]) -> list[Scalar]:
    if "drafted" not in counts:
        return []
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    checks, drafted, accepted, emitted = (counts[name] for name in ("verifications", "drafted", "accepted", "emitted"))
    acceptance, efficiency = accepted / max(1, drafted), emitted / max(1, drafted + checks)
    return [
        (counter, "spec_decode_num_drafts", "Times that a step verified a request's drafts.", checks),
        (counter, "spec_decode_num_draft_tokens", "Drafted tokens.", drafted),
        (counter, "spec_decode_num_accepted_tokens", "Drafted tokens that the model accepted.", accepted),
        (counter, "spec_decode_num_emitted_tokens", "Tokens that those verifications gave.", emitted),
        (gauge, "spec_decode_draft_acceptance_rate", "Accepted tokens over drafted ones.", acceptance),
        (gauge, "spec_decode_efficiency", "Emitted tokens over the most that there could have been.", efficiency),
    ]
