"""Failure detection: decides when a wait can no longer succeed, and which rank to blame.

The first rank to give up tells the others why. They raise the same error, so nobody blames a rank
that only left because of the real culprit.
"""

import enum
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping

from rankwise.comm._collectives.calls import Call
from rankwise.comm._errors import (
    ClosedError,
    CollectiveTimeoutError,
    PeerLostError,
    describe,
    name_ranks,
)
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import now

# An `except` clause stores this as `Watch.closed_reason` before it calls anything, since a second
# Ctrl-C can land in any call and would leave a half-done operation unmarked.
INTERRUPTED = "was interrupted"


class PeerExit(enum.Enum):
    DIED = "died or can't be reached"
    LEFT = "destroyed its communicator"


PeerStatuses = Mapping[int, Failure | PeerExit]


def peer_error(
    rank: int, call: Call, statuses: PeerStatuses, needed: Collection[int], missing: list[int]
) -> Exception | None:
    """The error, if any, for `rank` in `call`, which involves `needed` and awaits `missing`."""
    for report in statuses.values():
        if isinstance(report, Failure):
            return report.error()
    # A rank that left in good order has done its part, unless it is the one waited for.
    culprits = [peer for peer in needed if statuses.get(peer) is PeerExit.DIED] if missing else []
    culprits += [peer for peer in missing if peer in statuses]
    if not culprits:
        return None
    how = statuses[culprits[0]]
    assert isinstance(how, PeerExit)
    return PeerLostError(
        f"rank {culprits[0]} {how.value} while rank {rank} was in {call}; "
        "look for the cause in its output, then make a new communicator",
        culprits[0],
    )


def by_blame(statuses: PeerStatuses) -> list[int]:
    """The ranks, the likeliest cause first. Ranks that only relayed a failure come last."""

    def blame_order(peer: int) -> int:
        report = statuses[peer]
        if isinstance(report, Failure):
            return 1 if peer in report.ranks else 3
        return 0 if report is PeerExit.DIED else 2

    return sorted(statuses, key=blame_order)


class Watch(ABC):
    """One rank's view of its peers' health."""

    def __init__(self, rank: int, timeout: float) -> None:
        self.rank = rank
        self.timeout = timeout
        self.closed_reason: str | None = None  # why this rank's communicator can't be used
        self.broken = False
        self._outcome: tuple[str, Failure | None] | None = None  # the first `end` call's arguments
        self._has_notified = False
        self.unreported: Exception | None = None  # found in the background, for the next caller
        self._wait = (0.0, 0.0)  # when the latest wait began, and when it was last checked
        _watches.add(weakref.ref(self, _watches.discard))

    @abstractmethod
    def peer_statuses(self) -> PeerStatuses: ...

    @abstractmethod
    def _notify_peers(self, failure: Failure | None) -> None:
        """Tells the peers why this rank stops (None: it is done), and wakes all who wait."""

    def end(self, reason: str, failure: Failure | None) -> None:
        """Closes the communicator. Later calls only finish what an interrupt cut short."""
        self._outcome = self._outcome or (reason, failure)
        reason, failure = self._outcome
        self.broken, self.closed_reason = failure is not None, reason
        if not self._has_notified:
            self._notify_peers(failure)
            self._has_notified = True

    def break_with(self, error: BaseException) -> None:
        reason = f"was broken by {type(error).__name__} ({describe(error)})"
        self.end(reason, Failure.for_peers(error, self.rank))

    def fail(self, error: Exception) -> None:
        """Like `break_with`, for a background thread. The next caller gets the error."""
        if self.closed_reason is None:
            self.unreported = error
            self.break_with(error)

    def check_open(self) -> None:
        if self.closed_reason is not None:
            if not self._has_notified:
                self.break_with(KeyboardInterrupt())
            error, self.unreported = self.unreported, None
            if error is not None:
                raise error
            raise ClosedError(
                f"rank {self.rank}'s communicator {self.closed_reason}; make a new one"
            )

    def check(
        self, call: Call, since: float, needed: Collection[int], missing: Callable[[], list[int]]
    ) -> float:
        """Raises if the wait that began at `since` should end. Returns when it now counts from."""
        self.check_open()
        # Statuses first: a peer that did its part and then exited must not count as missing.
        statuses = self.peer_statuses()
        absent = missing()
        if error := peer_error(self.rank, call, statuses, needed, absent):
            raise error
        if absent:
            self._wait = (since, now())
            if now() - since >= self.timeout:
                return self._on_timeout(call, absent)
        return since

    def _on_timeout(self, call: Call, absent: list[int]) -> float:
        raise self.timed_out(call, absent)

    def abort(self) -> None:
        message = f"rank {self.rank} aborted the communicator; look for the cause in its output"
        self.unreported = None
        self.end("was aborted", Failure("lost", message, (self.rank,)))

    def gone(self) -> list[int]:
        """The peers that died, left or gave up."""
        return by_blame(self.peer_statuses())

    def seconds_waited(self) -> float:
        """How long the current wait has lasted, or zero if there is none."""
        since, seen = self._wait
        return seen - since if now() - seen < 10 * PAUSE_SECONDS else 0.0

    def timed_out(self, call: Call, missing: list[int]) -> CollectiveTimeoutError:
        awaited = name_ranks(missing) if missing else "the backend (no rank is missing)"
        return CollectiveTimeoutError(
            f"rank {self.rank} waited {self.timeout:g} s in {call} for {awaited}; "
            "find what holds that up, or raise `timeout`",
            missing,
        )


# Not a WeakSet, whose callback is Python code, and so could swallow Ctrl-C.
_watches: set[weakref.ref[Watch]] = set()


def open_watches() -> list[Watch]:
    """One for each of this process's communicators that can still be used."""
    return [watch for ref in _watches.copy() if (watch := ref()) and watch.closed_reason is None]
