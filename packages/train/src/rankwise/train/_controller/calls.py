"""Decides how each rank's wait for the others ends: in a collective, or for rounds of reports.

It only decides. The EventQueue feeds it, and sends its answers.
"""

import collections
import math
from collections.abc import Sequence

from rankwise.comm import CollectiveMismatchError, PeerLostError
from rankwise.train._worker.protocol import (
    CollectiveCalled,
    Disconnected,
    DriverAnswer,
    Raised,
    Reported,
    Returned,
    RoundsAwaited,
)

_LISTING = "get_all_reported_checkpoints"
_REMEDY = "every rank must make the same calls of train.collective, in the same order"


class CallMatcher:
    def __init__(self, names: Sequence[str]) -> None:
        """`names` has each rank's, for errors."""
        self._names = names
        self._waiting: dict[int, dict[int, CollectiveCalled]] = collections.defaultdict(dict)
        self._failed: dict[int, Exception] = {}  # by number, for the ranks that come late
        self._left: dict[int, Returned | Raised | Disconnected] = {}
        self._reports: list[float] = [0] * len(names)  # infinite once the rank has returned
        self._round_waiters: list[tuple[int, RoundsAwaited]] = []

    def arrive(self, rank: int, call: CollectiveCalled) -> list[DriverAnswer]:
        self._waiting[call.number][rank] = call
        return self._settle(call.number) + self._break_deadlocks()

    def leave(self, rank: int, how: Returned | Raised | Disconnected) -> list[DriverAnswer]:
        self._left.setdefault(rank, how)
        return [answer for number in list(self._waiting) for answer in self._settle(number)]

    def _settle(self, number: int) -> list[DriverAnswer]:
        calls = self._waiting[number]
        if error := self._failed.get(number) or self._why_hopeless(calls):
            self._failed[number] = error
        elif len(calls) < len(self._names):
            return []
        del self._waiting[number]
        if error:
            return [DriverAnswer(rank, CollectiveCalled, number, error) for rank in calls]
        values = dict.fromkeys(calls, calls[0].pickled) | {0: None}  # rank 0 has its own
        return [DriverAnswer(rank, CollectiveCalled, number, each) for rank, each in values.items()]

    def _why_hopeless(self, calls: dict[int, CollectiveCalled]) -> Exception | None:
        callers = {call.name: rank for rank, call in calls.items()}
        if len(callers) > 1:
            each = (f"{self._names[rank]} called {name}" for name, rank in sorted(callers.items()))
            return CollectiveMismatchError(f"{', but '.join(each)}; {_REMEDY}")
        (name,) = callers
        absent = (rank for rank in self._left if rank not in calls)  # the first is the likely cause
        return next((self._absence(rank, name) for rank in absent), None)

    def _absence(self, rank: int, call: str) -> Exception:
        how, name = self._left[rank], self._names[rank]
        if isinstance(how, Returned):
            return CollectiveMismatchError(f"{name} returned without calling {call}; {_REMEDY}")
        fate = f"raised {how.failure.message}" if isinstance(how, Raised) else "died"
        return PeerLostError(f"{call} can't complete, as {name} {fate}", rank)

    def count(self, rank: int, event: Reported | Returned) -> None:
        """Notes an event that the driver has taken."""
        self._reports[rank] += 1 if isinstance(event, Reported) else math.inf

    def await_rounds(self, rank: int, wait: RoundsAwaited) -> list[DriverAnswer]:
        self._round_waiters.append((rank, wait))
        return self._break_deadlocks()

    @property
    def has_round_waiters(self) -> bool:
        return bool(self._round_waiters)

    def release_round_waiters(self) -> list[DriverAnswer]:
        """Call this when the complete rounds have been published, or a rank has failed."""
        failed = (rank for rank, how in self._left.items() if not isinstance(how, Returned))
        error = next((self._absence(rank, _LISTING) for rank in failed), None)
        complete = min(self._reports)
        done = [each for each in self._round_waiters if error or each[1].reports <= complete]
        return [self._end(rank, wait, error) for rank, wait in done]

    def _break_deadlocks(self) -> list[DriverAnswer]:
        """A rank may wait for the report of another, which waits for it in a collective."""
        answers = []
        for rank, wait in list(self._round_waiters):
            blocked = (
                f"{self._names[other]} waits in {call.name} after {call.reports}"
                for number, calls in self._waiting.items()
                for other, call in calls.items()
                if number >= wait.collectives and call.reports < wait.reports
            )
            if not wait.has_timeout and (culprit := next(blocked, None)):
                error = CollectiveMismatchError(
                    f"{_LISTING} waits for report {wait.reports} of each rank, "
                    f"but {culprit}; call report equally often on every rank"
                )
                answers.append(self._end(rank, wait, error))
        return answers

    def _end(self, rank: int, wait: RoundsAwaited, error: Exception | None) -> DriverAnswer:
        self._round_waiters.remove((rank, wait))
        return DriverAnswer(rank, RoundsAwaited, wait.number, error)
