"""Prometheus metrics, under the names that vLLM's dashboards read."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from starlette.types import Scope

from rankwise.serve._api.request_log import HUNG_UP, milliseconds
from rankwise.serve._engine.protocol import EngineRequest, Prefill
from rankwise.serve._frontend.engine_client import EngineClient
from rankwise.serve._frontend.output_processor import Delta

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]
_COUNTS = [factor * 10**power for power in range(6) for factor in (1, 2, 5)]
_LABELS = ["model_name"]
_ERROR_STATUSES = (400, 429, HUNG_UP, 500)  # these start at 0, so that a rate sees their first
_METHODS = ("GET", "POST", "HEAD", "OPTIONS")


class Metrics(Collector):
    def __init__(self, engine_client: EngineClient, model: str) -> None:
        self._engine_client, self._model = engine_client, model
        self.prompt_tokens = self.generated_tokens = 0  # a Counter's lock would cost each token
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"vllm:{name}", text, [*_LABELS, *labels], registry=registry)

        def counts(name: str, text: str, buckets: Sequence[float] = _COUNTS) -> Histogram:
            name = f"vllm:{name}"
            return Histogram(name, text, _LABELS, registry=registry, buckets=buckets).labels(model)

        def times(name: str, text: str) -> Histogram:
            return counts(f"{name}_seconds", text, _SECONDS)

        successes = counter("request_success", "Choices that finished.", "finished_reason")
        self.successes = {reason: successes.labels(model, reason) for reason in ("stop", "length")}
        self._errors = counter("request_errors", "Requests that failed, even midway.", "status")
        for status in _ERROR_STATUSES:
            self._errors.labels(model, status)
        labels = ["handler", "method", "status"]
        self._http = Counter("http_requests", "Requests on any route.", labels, registry=registry)
        self.first_token = times("time_to_first_token", "From arrival to the first token.")
        self.between_tokens = times("inter_token_latency", "From one token to the next.")
        self.per_token = times("request_time_per_output_token", "A choice's mean of that.")
        self.whole = times("e2e_request_latency", "From arrival to the last token.")
        self.queue = times("request_queue_time", "In the engine, before the first step.")
        self.prefill = times("request_prefill_time", "From the first step to the first token.")
        self.decode = times("request_decode_time", "From the first token to the last.")
        self.inference = times("request_inference_time", "From the first step to the last token.")
        self.prompt_length = counts("request_prompt_tokens", "A choice's prompt.")
        self.answer_length = counts("request_generation_tokens", "A choice's tokens.")
        self.longest = counts("request_max_num_generation_tokens", "A request's longest choice.")
        self.asked_choices = counts("request_params_n", "The choices of a request.")
        self.asked_tokens = counts("request_params_max_tokens", "The tokens allowed a choice.")

    def count_request(self, scope: Scope, status: int) -> None:
        """A label is never a client's own text, which could make any number of them."""
        route = getattr(scope.get("route"), "path_format", "none")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._http.labels(route, method, f"{status // 100}xx").inc()
        if status >= 400 and scope["path"] != "/health":
            self._errors.labels(self._model, status).inc()

    def collect(self) -> Iterator[Metric]:
        """The engine's own numbers are as of its last report."""
        stats, gauge, total = self._engine_client.stats, GaugeMetricFamily, CounterMetricFamily
        usage = stats.cache_usage
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Sequences that hold KV blocks.", stats.running),
            (gauge, "num_requests_waiting", "Sequences that wait for room.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of KV blocks held, 0 to 1.", usage),
            (total, "prompt_tokens", "Prompt tokens taken in.", self.prompt_tokens),
            (total, "generation_tokens", "Tokens generated.", self.generated_tokens),
            (total, "num_preemptions", "Sequences preempted, to be redone.", stats.preemptions),
            (total, "prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_queries),
            (total, "prefix_cache_hits", "Prompt tokens found in the cache.", stats.prefix_hits),
            (total, "worker_restarts", "Times that the workers were replaced.", stats.restarts),
        ):
            family = kind(f"vllm:{name}", text, labels=_LABELS)
            family.add_metric([self._model], value)
            yield family
        steps = HistogramMetricFamily("vllm:iteration_tokens_total", "A step's.", labels=_LABELS)
        buckets = [(f"{2.0**i}", n) for i, n in enumerate(itertools.accumulate(stats.steps))]
        steps.add_metric([self._model], [*buckets, ("+Inf", sum(stats.steps))], stats.step_tokens)
        yield steps


@dataclass
class _ChoiceTimes:
    prefill: Prefill
    first: float
    latest: float
    tokens: int = 0


class RequestTimer:
    """Measures one request, for the metrics and for its line in the log."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._arrival = metrics, time.monotonic()
        self._choices: dict[int, _ChoiceTimes] = {}
        self._reasons: set[str] = set()

    def record(self, delta: Delta, request: EngineRequest) -> None:
        metrics, now = self._metrics, time.monotonic()
        if delta.prefill is None:
            choice = self._choices[delta.index]
            metrics.between_tokens.observe(now - choice.latest)
            choice.latest = now
        else:
            choice = self._choices[delta.index] = _ChoiceTimes(delta.prefill, now, now)
            metrics.first_token.observe(now - self._arrival)
            metrics.prompt_tokens += 0 if request.sampling.choice else len(request.prompt)
        if delta.token is not None:
            choice.tokens += 1
            metrics.generated_tokens += 1
        if delta.finish_reason:
            self._reasons.add(delta.finish_reason)
            metrics.successes[delta.finish_reason].inc()
            self._observe(choice, request)

    def _observe(self, choice: _ChoiceTimes, request: EngineRequest) -> None:
        metrics, decode = self._metrics, choice.latest - choice.first
        metrics.whole.observe(choice.latest - self._arrival)
        metrics.queue.observe(choice.prefill.queue_seconds)
        metrics.prefill.observe(choice.prefill.seconds)
        metrics.decode.observe(decode)
        metrics.inference.observe(choice.prefill.seconds + decode)
        metrics.per_token.observe(decode / max(choice.tokens - 1, 1))
        metrics.prompt_length.observe(len(request.prompt))
        metrics.answer_length.observe(choice.tokens)
        metrics.asked_tokens.observe(request.max_length - len(request.prompt))

    def finish(self) -> dict[str, str]:
        """Returns the first choice's times, for the log."""
        if not self._choices:
            return {}
        self._metrics.longest.observe(max(choice.tokens for choice in self._choices.values()))
        self._metrics.asked_choices.observe(len(self._choices))
        first = next(iter(self._choices.values()))
        return {
            "finish": ",".join(sorted(self._reasons)) or "none",
            "queue": milliseconds(first.prefill.queue_seconds),
            "prefill": milliseconds(first.prefill.seconds),
            "first_token": milliseconds(first.first - self._arrival),
            "decode": milliseconds(first.latest - first.first),
        }
