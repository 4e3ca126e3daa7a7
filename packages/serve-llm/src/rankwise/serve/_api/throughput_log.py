"""A line in the log every few seconds while the server is busy, and no timer while it is idle."""

import asyncio
import time

from rankwise.serve._api.metrics import Metrics
from rankwise.serve._engine.protocol import DraftStats
from rankwise.serve._frontend.replicas.replica_set import Engines, ReplicaSet
from rankwise.serve._log import logger

INTERVAL_SECONDS = 5.0


class ThroughputLog:
    def __init__(self, metrics: Metrics, engine_client: Engines) -> None:
        self._metrics, self._engine_client = metrics, engine_client
        self._start: tuple[float, int, int] | None = None  # the interval's time and token totals

    def wake(self) -> None:
        if self._start is None:
            metrics = self._metrics
            self._start = time.monotonic(), metrics.prompt_tokens, metrics.generated_tokens
            asyncio.get_running_loop().call_later(INTERVAL_SECONDS, self._write, *self._start)

    def _write(self, start: float, prompt_tokens: int, generated_tokens: int) -> None:
        stats, seconds = self._engine_client.stats, time.monotonic() - start
        generated = self._metrics.generated_tokens - generated_tokens
        self._start = None
        if not (generated or stats.running or stats.waiting):
            return
        logger.info(
            "Throughput: prompts %.1f tokens/s, generation %.1f tokens/s; %d running, %d waiting; "
            "KV cache %.1f%% used; prefix cache hits %.1f%%%s",
            (self._metrics.prompt_tokens - prompt_tokens) / seconds,
            generated / seconds,
            stats.running,
            stats.waiting,
            100 * stats.cache_usage,
            100 * stats.prefix_hits / max(stats.prefix_queries, 1),
            _acceptance(stats.drafts) + _replicas(self._engine_client),
        )
        self.wake()


def _acceptance(drafts: DraftStats) -> str:
    if not drafts.tokens:
        return ""
    return f"; draft tokens accepted {100 * sum(drafts.accepted) / drafts.tokens:.1f}%"


def _replicas(engines: Engines) -> str:
    if not isinstance(engines, ReplicaSet):
        return ""
    return f"; {len(engines.serving())} of {len(engines.replicas)} replicas serve"
