"""Failure and scaling policies. They only decide, and the controller acts."""

import re
from dataclasses import dataclass

from rankwise.comm.runtime.failures import Failure
from rankwise.train._config import FailureConfig, ScalingConfig


@dataclass(frozen=True)
class FailureCounts:
    failures: int = 0
    preemptions: int = 0

    def after(self, was_preempted: bool) -> "FailureCounts":
        return FailureCounts(self.failures + (not was_preempted), self.preemptions + was_preempted)

    def exceeded_limit(self, config: FailureConfig) -> str | None:
        """The name of the FailureConfig limit that is exceeded, if any."""
        counts = {"max_failures": self.failures, "max_preemption_failures": self.preemptions}
        limits = (name for name, count in counts.items() if 0 <= getattr(config, name) < count)
        return next(limits, None)


class ReuseDetector:
    """Detects errors that may come from calling the function twice in one process, as with a
    second `set_start_method`. An error is suspect until a fresh process has raised it too."""

    def __init__(self) -> None:
        self._raised_when_new: set[tuple[str, ...]] = set()

    def may_explain(self, failure: Failure, was_reused: bool) -> bool:
        # Compare the type and the stack, since the message may hold a step or a time.
        kind = failure.message.partition(":")[0]
        signature = (kind, *re.findall(r'^ *File ".*", line \d+', failure.trace, re.MULTILINE))
        if not was_reused:
            self._raised_when_new.add(signature)
        return signature not in self._raised_when_new and not failure.is_echo


def should_grow(config: ScalingConfig, world_size: int, spares: int, seconds: float) -> bool:
    """Asked `seconds` into an attempt, when little work would be lost: just after a checkpoint, or
    while state is kept."""
    is_due = seconds >= config.elastic_resize_monitor_interval_s
    return is_due and spares > 0 and world_size < config.max_workers
