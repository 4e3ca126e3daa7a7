"""When to give up on workers that keep failing."""

from rankwise.comm import RankwiseError

WINDOW_SECONDS = 600.0  # restarts longer ago than this don't count


class RestartBudget:
    def __init__(self, most: int) -> None:
        self._most = most
        self._times: list[float] = []

    def count(self, cause: Exception, now: float, spare: int = 0) -> None:
        """Records a restart, or raises if that exceeds the limit plus `spare`."""
        self._times = [then for then in self._times if now - then < WINDOW_SECONDS]
        if len(self._times) < self._most + spare:
            self._times.append(now)
        elif self._times:
            count = len(self._times) + 1
            raise RankwiseError(f"the workers failed {count} times; the last time, {cause}")
        else:
            raise cause

    def forgive(self, then: float) -> None:
        """Takes back the restart that was counted at `then`."""
        self._times = [each for each in self._times if each != then]
