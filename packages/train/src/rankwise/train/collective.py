"""Collectives for small values. They go through the driver, and so work on every backend."""

from rankwise.train._worker.calls import barrier, broadcast_from_rank_zero

__all__ = ["barrier", "broadcast_from_rank_zero"]
