"""What to do when an attempt is cut short. These only decide."""

from dataclasses import dataclass

from rankwise.train._config import FailureConfig, ScalingConfig


@dataclass(frozen=True)
class Setbacks:
    failures: int = 0
    preemptions: int = 0

    def after(self, was_preempted: bool) -> "Setbacks":
        return Setbacks(self.failures + (not was_preempted), self.preemptions + was_preempted)

    def exceed(self, config: FailureConfig) -> str | None:
        """The limit that is passed, if one is."""
        counts = {"max_failures": self.failures, "max_preemption_failures": self.preemptions}
        limits = (name for name, count in counts.items() if 0 <= getattr(config, name) < count)
        return next(limits, None)


def should_grow(config: ScalingConfig, world_size: int, standing_by: int, seconds: float) -> bool:
    """Asked just after a checkpoint, `seconds` into an attempt, so that little work is lost."""
    is_due = seconds >= config.elastic_resize_monitor_interval_s
    return is_due and standing_by > 0 and world_size < config.max_workers
