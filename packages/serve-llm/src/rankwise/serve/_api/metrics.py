"""Prometheus metrics, under the names that vLLM's dashboards read."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from starlette.types import Scope

from rankwise.serve._api.request_log import HUNG_UP, milliseconds
from rankwise.serve._engine.protocol import EngineRequest, Prefill, Stats
from rankwise.serve._frontend.output_processor import Delta
from rankwise.serve._frontend.replicas.replica_set import Engines, ReplicaSet

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]
_COUNTS = [factor * 10**power for power in range(6) for factor in (1, 2, 5)]
_ERROR_STATUSES = (400, 429, HUNG_UP, 500)  # these start at 0, so that a rate sees their first
_METHODS = ("GET", "POST", "HEAD", "OPTIONS")

_GAUGE, _TOTAL = GaugeMetricFamily, CounterMetricFamily
_FamilyKind = type[GaugeMetricFamily] | type[CounterMetricFamily]
_FROM_STATS: list[tuple[_FamilyKind, str, str, str]] = [
    (_GAUGE, "num_requests_running", "Sequences that hold KV blocks.", "running"),
    (_GAUGE, "num_requests_waiting", "Sequences that wait for room.", "waiting"),
    (_GAUGE, "kv_cache_usage_perc", "The share of KV blocks held, 0 to 1.", "cache_usage"),
    (_TOTAL, "num_preemptions", "Sequences preempted, to be redone.", "preemptions"),
    (_TOTAL, "prefix_cache_queries", "Prompt tokens looked up.", "prefix_queries"),
    (_TOTAL, "prefix_cache_hits", "Prompt tokens found in the cache.", "prefix_hits"),
    (_TOTAL, "worker_restarts", "Times that the workers were replaced.", "restarts"),
]


class _ReplicaSeries:
    """What the frontend measures of one replica's requests."""

    def __init__(
        self, labels: list[str], histogram: Callable[..., Histogram], ends: Counter
    ) -> None:
        self.labels = labels
        self.prompt_tokens = self.generated_tokens = 0  # a Counter's lock would cost each token

        def counts(name: str, text: str, buckets: Sequence[float] = _COUNTS) -> Histogram:
            return histogram(f"vllm:{name}", text, buckets=tuple(buckets)).labels(*labels)

        def times(name: str, text: str) -> Histogram:
            return counts(f"{name}_seconds", text, _SECONDS)

        self.successes = {reason: ends.labels(*labels, reason) for reason in ("stop", "length")}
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


class Metrics(Collector):
    def __init__(self, engine_client: Engines, model: str) -> None:
        self._engine_client, self._model = engine_client, model
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        # With one replica, the series keep the labels that they have always had.
        self._labels, values = ["model_name"], [[model]]
        if isinstance(engine_client, ReplicaSet):
            self._labels.append("engine")
            values = [[model, str(each.index)] for each in engine_client.replicas]

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, registry=registry)

        histogram = functools.partial(Histogram, labelnames=self._labels, registry=registry)
        once, labels = functools.cache(histogram), (*self._labels, "finished_reason")
        successes = counter("vllm:request_success", "Choices that finished.", *labels)
        self.replicas = [_ReplicaSeries(each, once, successes) for each in values]
        self._errors = counter(
            "vllm:request_errors", "Requests that failed, even midway.", "model_name", "status"
        )
        for status in _ERROR_STATUSES:
            self._errors.labels(model, status)
        self._http = counter(
            "http_requests", "Requests on any route.", "handler", "method", "status"
        )

    @property
    def prompt_tokens(self) -> int:
        return sum(each.prompt_tokens for each in self.replicas)

    @property
    def generated_tokens(self) -> int:
        return sum(each.generated_tokens for each in self.replicas)

    def count_request(self, scope: Scope, status: int) -> None:
        """A label is never a client's own text, which could make any number of them."""
        route = getattr(scope.get("route"), "path_format", "none")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._http.labels(route, method, f"{status // 100}xx").inc()
        if status >= 400 and scope["path"] != "/health":
            self._errors.labels(self._model, status).inc()

    def collect(self) -> Iterator[Metric]:
        """An engine's own numbers are as of its last report."""
        stats, measured = self._engine_client.stats_by_replica, self.replicas
        for kind, name, text, field in _FROM_STATS:
            yield self._family(kind, name, text, (getattr(each, field) for each in stats))
        taken, made = (x.prompt_tokens for x in measured), (x.generated_tokens for x in measured)
        yield self._family(_TOTAL, "prompt_tokens", "Prompt tokens taken in.", taken)
        yield self._family(_TOTAL, "generation_tokens", "Tokens generated.", made)
        yield self._steps(stats)
        if any(each.drafts.accepted for each in stats):
            yield from self._speculation(stats)
        if isinstance(self._engine_client, ReplicaSet):
            replicas = self._engine_client.replicas
            serving = (each.state == "serving" for each in replicas)
            yield self._family(_GAUGE, "replica_serving", "1 if it takes requests.", serving)
            moved = (each.moved_choices for each in replicas)
            yield self._family(_TOTAL, "moved_requests", "Choices that left on a failure.", moved)

    def _family(self, kind: _FamilyKind, name: str, text: str, values: Iterable[Any]) -> Metric:
        family = kind(f"vllm:{name}", text, labels=self._labels)
        for replica, value in zip(self.replicas, values, strict=True):
            family.add_metric(replica.labels, float(value))
        return family

    def _steps(self, stats: list[Stats]) -> Metric:
        name = "vllm:iteration_tokens_total"
        family = HistogramMetricFamily(name, "A step's.", labels=self._labels)
        for replica, own in zip(self.replicas, stats, strict=True):
            buckets = [(f"{2.0**i}", n) for i, n in enumerate(itertools.accumulate(own.steps))]
            family.add_metric(replica.labels, [*buckets, ("+Inf", sum(own.steps))], own.step_tokens)
        return family

    def _speculation(self, stats: list[Stats]) -> Iterator[Metric]:
        drafts = [each.drafts for each in stats]
        for name, text, values in (
            ("drafts", "Drafts checked.", [each.drafts for each in drafts]),
            ("draft_tokens", "Their tokens.", [each.tokens for each in drafts]),
            ("accepted_tokens", "Those accepted.", [sum(each.accepted) for each in drafts]),
        ):
            yield self._family(_TOTAL, f"spec_decode_num_{name}", text, values)
        name, labels = "vllm:spec_decode_num_accepted_tokens_per_pos", [*self._labels, "position"]
        family = CounterMetricFamily(name, "Those accepted, by place in the draft.", labels=labels)
        for replica, own in zip(self.replicas, drafts, strict=True):
            for position, count in enumerate(own.accepted):
                family.add_metric([*replica.labels, str(position)], count)
        yield family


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
        self._series = metrics.replicas[0]  # of the replica that gave the latest token

    def record(self, delta: Delta, request: EngineRequest, replica: int) -> None:
        self._series = metrics = self._metrics.replicas[replica]
        now = time.monotonic()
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
        metrics, decode = self._series, choice.latest - choice.first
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
        self._series.longest.observe(max(choice.tokens for choice in self._choices.values()))
        self._series.asked_choices.observe(len(self._choices))
        first = next(iter(self._choices.values()))
        return {
            "finish": ",".join(sorted(self._reasons)) or "none",
            "queue": milliseconds(first.prefill.queue_seconds),
            "prefill": milliseconds(first.prefill.seconds),
            "first_token": milliseconds(first.first - self._arrival),
            "decode": milliseconds(first.latest - first.first),
        }
