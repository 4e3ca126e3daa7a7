"""Prometheus metrics, under the names that vLLM's dashboards read."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from rankwise.serve._frontend.engine_client import EngineClient
from rankwise.serve._frontend.output_processor import Delta

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]
_LABELS = ["model_name"]


class Metrics(Collector):
    def __init__(self, engine_client: EngineClient, model: str) -> None:
        self._engine_client, self._model = engine_client, model
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"vllm:{name}", text, [*_LABELS, *labels], registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            name = f"vllm:{name}_seconds"
            return Histogram(name, text, _LABELS, registry=registry, buckets=_SECONDS).labels(model)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens taken in.").labels(model)
        self.generated = counter("generation_tokens", "Tokens generated.").labels(model)
        successes = counter("request_success", "Choices that finished.", "finished_reason")
        self.successes = {reason: successes.labels(model, reason) for reason in ("stop", "length")}
        self.first_token = histogram("time_to_first_token", "From arrival to the first token.")
        self.between_tokens = histogram("inter_token_latency", "From one token to the next.")
        self.whole = histogram("e2e_request_latency", "From arrival to the last token.")

    def collect(self) -> Iterator[Metric]:
        """The engine's own numbers, as of its last report."""
        stats, gauge, total = self._engine_client.stats, GaugeMetricFamily, CounterMetricFamily
        usage = stats.cache_usage
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Sequences that hold KV blocks.", stats.running),
            (gauge, "num_requests_waiting", "Sequences that wait for room.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of KV blocks held, 0 to 1.", usage),
            (total, "num_preemptions", "Sequences preempted, to be redone.", stats.preemptions),
            (total, "prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_queries),
            (total, "prefix_cache_hits", "Prompt tokens found in the cache.", stats.prefix_hits),
        ):
            family = kind(f"vllm:{name}", text, labels=_LABELS)
            family.add_metric([self._model], value)
            yield family


class RequestTimer:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._arrival = metrics, time.monotonic()
        self._latest: dict[int, float] = {}

    def record(self, delta: Delta) -> None:
        metrics, now = self._metrics, time.monotonic()
        waited = metrics.between_tokens if delta.index in self._latest else metrics.first_token
        waited.observe(now - self._latest.get(delta.index, self._arrival))
        self._latest[delta.index] = now
        metrics.generated.inc(delta.token is not None)
        if delta.finish_reason:
            metrics.successes[delta.finish_reason].inc()
            metrics.whole.observe(now - self._arrival)
