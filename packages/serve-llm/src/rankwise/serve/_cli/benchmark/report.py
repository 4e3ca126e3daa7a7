"""A benchmark's arithmetic. Times are in seconds, and the result's keys are vLLM's."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rankwise.serve._cli.benchmark.arguments import number_within, one_of, pairs
from rankwise.serve._cli.benchmark.options import BenchOptions

_TITLES = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_WIDTH = 52


@dataclass
class Measurement:
    """One request."""

    index: int
    start: float  # when it was sent, which is after any wait for --max-concurrency
    queue_time: float = 0.0
    end: float = 0.0
    token_times: list[float] = field(default_factory=list)  # of the chunks that held a token
    text: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    error: str = ""

    def latencies(self, metric: str) -> list[float]:
        """Empty where the metric is not defined, as TPOT for an answer of one token."""
        times, gaps = self.token_times, (self.output_tokens or 0) - 1
        match metric:
            case "ttft":
                return [(times[0] if times else self.end) - self.start]
            case "tpot":
                return [(self.end - times[0]) / gaps] if times and gaps > 0 else []
            case "itl":
                return [later - earlier for earlier, later in itertools.pairwise(times)]
        return [self.end - self.start]


@dataclass(frozen=True)
class ReportSettings:
    metrics: Sequence[str]
    percentiles: Sequence[float]
    goodput: Mapping[str, float]  # limits, in ms

    @classmethod
    def of(cls, options: BenchOptions) -> "ReportSettings":
        metrics, percentiles = (
            text.replace(",", " ").split()
            for text in (options.percentile_metrics, options.metric_percentiles)
        )
        goodput = {
            one_of(name, ("ttft", "tpot", "e2el"), "--goodput"): number_within(
                limit, 0, math.inf, "--goodput"
            )
            for name, limit in pairs(options.goodput, ":", "--goodput").items()
        }
        return cls(
            [one_of(metric, _TITLES, "--percentile-metrics") for metric in metrics],
            [number_within(each, 0, 100, "--metric-percentiles") for each in percentiles],
            goodput,
        )


def summarize(measured: Sequence[Measurement], settings: ReportSettings) -> dict[str, Any]:
    """Needs one measurement at least. Failed requests count towards the duration alone."""
    good = [each for each in measured if not each.error]
    start = min(each.start for each in measured)
    duration = max(each.end for each in measured) - start
    inputs = sum(each.input_tokens or 0 for each in good)
    outputs = sum(each.output_tokens or 0 for each in good)
    in_time = sum(_meets(each, settings.goodput) for each in good)
    result = {
        "duration": duration,
        "completed": len(good),
        "failed": len(measured) - len(good),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(good) / duration,
        "request_goodput": in_time / duration if settings.goodput else None,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        "max_output_tokens_per_s": _peak_tokens_a_second(good, start),
        "max_concurrent_requests": _peak_concurrency(good),
    }
    for metric in settings.metrics:
        if values := [1000 * value for each in good for value in each.latencies(metric)]:
            figures = {"mean": np.mean(values), "median": np.median(values), "std": np.std(values)}
            figures |= {f"p{each:g}": np.percentile(values, each) for each in settings.percentiles}
            result |= {f"{name}_{metric}_ms": float(value) for name, value in figures.items()}
    return result


def _meets(measurement: Measurement, limits: Mapping[str, float]) -> bool:
    return all(
        1000 * value <= limit
        for metric, limit in limits.items()
        for value in measurement.latencies(metric)
    )


def _peak_tokens_a_second(measured: Sequence[Measurement], start: float) -> float:
    """A chunk may hold several tokens, so each counts as an equal share of its answer's."""
    seconds: dict[int, float] = {}
    for each in measured:
        for time in each.token_times:
            second = int(time - start)
            share = (each.output_tokens or 0) / len(each.token_times)
            seconds[second] = seconds.get(second, 0) + share
    return max(seconds.values(), default=0.0)


def _peak_concurrency(measured: Sequence[Measurement]) -> int:
    changes = sorted(change for each in measured for change in ((each.start, 1), (each.end, -1)))
    return max(itertools.accumulate(change for _, change in changes), default=0)


def details(measured: Sequence[Measurement]) -> dict[str, list[Any]]:
    ordered = sorted(measured, key=lambda each: each.index)
    return {
        "input_lens": [each.input_tokens or 0 for each in ordered],
        "output_lens": [each.output_tokens or 0 for each in ordered],
        "start_times": [each.start for each in ordered],
        "queue_times": [each.queue_time for each in ordered],
        "ttfts": [sum(each.latencies("ttft")) for each in ordered],
        "itls": [each.latencies("itl") for each in ordered],
        "latencies": [each.end - each.start for each in ordered],
        "generated_texts": [each.text for each in ordered],
        "errors": [each.error for each in ordered],
    }


def table(result: Mapping[str, Any], settings: ReportSettings) -> str:
    def row(label: str, value: float) -> str:
        return f"{label + ':':<40} {value:{'.2f' if isinstance(value, float) else ''}}"

    lines = [" Serving Benchmark Result ".center(_WIDTH, "=")]
    lines += [row(label, result[key]) for key, label in _TOTALS.items() if result[key] is not None]
    names = ["mean", "median", *(f"p{each:g}" for each in settings.percentiles)]
    for metric in settings.metrics:
        if f"mean_{metric}_ms" in result:
            lines.append(_TITLES[metric].center(_WIDTH, "-"))
            for name in names:
                label = f"{name.capitalize()} {metric.upper()} (ms)"
                lines.append(row(label, result[f"{name}_{metric}_ms"]))
    return "\n".join([*lines, "=" * _WIDTH])


def failure_lines(measured: Sequence[Measurement], most: int = 10) -> list[str]:
    counts = Counter(each.error for each in measured if each.error).most_common()
    lines = [f"{count} failed: {reason}" for reason, count in counts[:most]]
    if rest := sum(count for _, count in counts[most:]):
        lines.append(f"{rest} failed for other reasons, which --save-detailed keeps")
    return lines
