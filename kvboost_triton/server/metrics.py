"""What /metrics reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvboost_triton import GenerationResult

SECONDS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300
_ONLY_GROW = "_tokens", "_hits", "_misses", "_retries", "_steps", "evictions", "preemptions"


class _Snapshot(Collector):
    def __init__(self, stats: Mapping[str, float]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        for name, value in self._stats.items():
            kind = CounterMetricFamily if name.endswith(_ONLY_GROW) else GaugeMetricFamily
            yield kind(f"kvboost_{name}", name.replace("_", " "), value)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("kvboost_requests", "HTTP requests", ["route", "status"], registry=registry)
        self._answers = Counter("kvboost_answers", "finished choices", ["exact"], registry=registry)
        self._tokens = Counter("kvboost_generated_tokens", "tokens of finished choices", registry=registry)
        self._first = Histogram(
            "kvboost_first_token_seconds", "until a first token", buckets=SECONDS, registry=registry
        )
        self._whole = Histogram("kvboost_answer_seconds", "until a last token", buckets=SECONDS, registry=registry)

    def finished(self, result: GenerationResult) -> None:
        self._answers.labels(str(result.exact).lower()).inc()
        self._tokens.inc(result.generated_tokens)
        self._first.observe(result.ttft_ms / 1000)
        self._whole.observe(result.total_ms / 1000)

    def render(self, stats: Mapping[str, float]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Snapshot(stats))
