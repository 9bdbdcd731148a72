"""The Prometheus metrics. No label value comes from a client."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.decoding import METHODS
from sharpserve.engine.client.base import EngineClient
from sharpserve.engine.outputs import Finished, Token

_OUTCOMES = ("stop", "length", "cancelled", "error")
_LATENCY_BUCKETS = tuple(base * 10.0**power for power in range(-4, 3) for base in (1, 2.5, 5))
_SCORE_BUCKETS = tuple(tenths / 10 for tenths in range(1, 11))


class Metrics:
    def __init__(self, engine: EngineClient) -> None:
        self.registry = CollectorRegistry()
        self._method_metrics: dict[str, MethodMetrics] = {}
        self.registry.register(_SchedulerCollector(engine))
        self.registry.register(_TokenCollector(self._method_metrics))
        ProcessCollector(registry=self.registry)
        # A metric is registered once, and shared by the methods.
        self.get_counter, self.get_histogram = cache(self._create_counter), cache(self._create_histogram)
        self._responses = self.get_counter("http_responses", "HTTP responses.", "status")
        for method in METHODS:  # Export zeros before the first request.
            self.get_method_metrics(method)

    def get_method_metrics(self, method: str) -> "MethodMetrics":
        if method not in self._method_metrics:
            self._method_metrics[method] = MethodMetrics(self, method)
        return self._method_metrics[method]

    def record_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, "sharpserve", registry=self.registry)

    def _create_histogram(
        self, name: str, description: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        return Histogram(name, description, labels, "sharpserve", registry=self.registry, buckets=buckets)


class MethodMetrics:
    """One method's series, with the label bound in advance. Each choice counts as one request."""

    def __init__(self, metrics: Metrics, method: str) -> None:
        def bind_timer(name: str, description: str) -> Histogram:
            return metrics.get_histogram(f"{name}_seconds", description, _LATENCY_BUCKETS, "method").labels(
                method
            )

        def bind_counter(name: str, description: str) -> Counter:
            return metrics.get_counter(name, description, "method").labels(method)

        # Updated for every token, so they are plain numbers: prometheus_client's locks cost several µs.
        self.generated_token_count = self.changed_token_count = 0
        self.inter_token_bucket_counts = [0] * (len(_LATENCY_BUCKETS) + 1)
        self.inter_token_seconds = 0.0
        self._first_token = bind_timer("time_to_first_token", "From a request's arrival to its first token.")
        self._duration = bind_timer("request_duration", "From a request's arrival to its end.")
        self._queue = bind_timer("queue_time", "A request's time in the engine's queue.")
        self._prefill = bind_timer("prefill_time", "A request's time in prefill.")
        self._entropy = bind_timer("entropy_time", "A request's time computing contextual entropy.")
        self._adjustment = bind_timer("adjustment_time", "A request's time in its method, processing logits.")
        self._prompt_tokens = bind_counter("prompt_tokens", "Prompt tokens.")
        self._cached_tokens = bind_counter("cached_prompt_tokens", "Prompt tokens whose KV was reused.")
        self._preemptions = bind_counter("preemptions", "Preemptions, which free a request's KV pages.")
        self._draft_tokens = bind_counter("draft_tokens", "Draft tokens that were verified.")
        self._accepted_tokens = bind_counter("accepted_draft_tokens", "Draft tokens that were accepted.")
        self._entropy_hits = bind_counter("entropy_cache_hits", "Requests that reused cached entropy sums.")
        self._entropy_misses = bind_counter("entropy_cache_misses", "Requests with no cached entropy sums.")
        self._entropy_positions = bind_counter("entropy_positions", "Positions projected to compute entropy.")
        self._abstentions = bind_counter("withheld_answers", "Outputs that were refused for a low score.")
        requests = metrics.get_counter("requests", "Finished requests.", "method", "outcome")
        self._outcomes = {outcome: requests.labels(method, outcome) for outcome in _OUTCOMES}
        scores = metrics.get_histogram(
            "confidence", "Confidence scores.", _SCORE_BUCKETS, "method", "calibrated"
        )
        self._scores = {False: scores.labels(method, "false"), True: scores.labels(method, "true")}
        span_scores = metrics.get_histogram(
            "span_score", "Grounding scores of spans.", _SCORE_BUCKETS, "method"
        )
        self._span_scores = span_scores.labels(method)
        self._unsupported_spans = bind_counter("unsupported_spans", "Spans that scored below the threshold.")
        self._rewinds = bind_counter("rewinds", "Spans that the grounded method rejected.")

    def record_token(self, token: Token, latency: float, *, is_first: bool) -> None:
        self.generated_token_count += 1
        self.changed_token_count += token.is_changed
        if is_first:
            self._first_token.observe(latency)
        else:
            self.inter_token_bucket_counts[bisect_left(_LATENCY_BUCKETS, latency)] += 1
            self.inter_token_seconds += latency

    def record_confidence(self, confidence: Confidence) -> None:
        self._scores[confidence.calibrated].observe(confidence.score)

    def record_abstention(self) -> None:
        self._abstentions.inc()

    def record_span(self, score: float, *, is_unsupported: bool) -> None:
        self._span_scores.observe(score)
        self._unsupported_spans.inc(is_unsupported)

    def record_finish(self, finished: Finished, prompt_tokens: int, duration: float) -> None:
        stats = finished.stats
        self._outcomes[finished.reason].inc()
        self._duration.observe(duration)
        self._queue.observe(stats.queue_seconds)
        self._prefill.observe(stats.prefill_seconds)
        self._adjustment.observe(stats.adjustment_seconds)
        self._prompt_tokens.inc(prompt_tokens)
        self._cached_tokens.inc(stats.cached_tokens)
        self._preemptions.inc(stats.preemptions)
        self._draft_tokens.inc(stats.draft_tokens)
        self._accepted_tokens.inc(stats.accepted_draft_tokens)
        self._rewinds.inc(finished.num_rewinds)
        self._entropy_positions.inc(stats.entropy_positions)
        if stats.entropy_cache_hit is not None:
            self._entropy.observe(stats.entropy_seconds)
            (self._entropy_hits if stats.entropy_cache_hit else self._entropy_misses).inc()


class _TokenCollector(Collector):
    """Exports the per-token numbers of `MethodMetrics`. Scrapes and updates both run on the event loop."""

    def __init__(self, method_metrics: Mapping[str, MethodMetrics]) -> None:
        self._method_metrics = method_metrics
        self._creation_time = time.time()

    def collect(self) -> Iterator[Metric]:
        labels = ["method"]
        generated = CounterMetricFamily("sharpserve_generated_tokens", "Generated tokens.", labels=labels)
        changed = CounterMetricFamily(
            "sharpserve_changed_tokens", "Steps where the method changed the argmax.", labels=labels
        )
        latency = HistogramMetricFamily(
            "sharpserve_inter_token_latency_seconds", "From one output token to the next.", labels=labels
        )
        bounds = [*map(floatToGoString, _LATENCY_BUCKETS), "+Inf"]
        for method, series in self._method_metrics.items():
            generated.add_metric([method], series.generated_token_count, self._creation_time)
            changed.add_metric([method], series.changed_token_count, self._creation_time)
            buckets = list(zip(bounds, accumulate(series.inter_token_bucket_counts), strict=True))
            latency.add_metric([method], buckets, series.inter_token_seconds)
            latency.add_sample(f"{latency.name}_created", {"method": method}, self._creation_time)
        yield from (generated, changed, latency)


class _SchedulerCollector(Collector):
    """Reads the gauges from the engine at each scrape, so they are never stale."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if self._engine.state == "loading":
            return
        stats = self._engine.get_stats()
        for state, counts in (("running", stats.running), ("waiting", stats.waiting)):
            gauge = GaugeMetricFamily(f"sharpserve_requests_{state}", f"Requests {state}.", labels=["method"])
            for method in METHODS:
                gauge.add_metric([method], counts.get(method, 0))
            yield gauge
        for name, description, value in (
            ("kv_pages_used", "KV pages held by running requests.", stats.kv_pages_used),
            ("kv_pages_cached", "Free KV pages that hold a reusable prefix.", stats.kv_pages_cached),
            ("kv_pages_capacity", "KV pages in the pool.", stats.kv_pages_total),
            ("entropy_cache_used_bytes", "Bytes in the entropy cache.", stats.entropy_cache_bytes),
            ("entropy_cache_capacity_bytes", "The entropy cache's size.", stats.entropy_cache_capacity),
        ):
            yield GaugeMetricFamily(f"sharpserve_{name}", description, value)
