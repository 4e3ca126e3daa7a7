"""Deciding when a wait is hopeless, and whom to blame.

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

# An `except` clause stores this as `Watch.ending` before it calls anything, since a second Ctrl-C
# can land in any call and would leave a half-done operation unmarked.
CUT_SHORT = "was interrupted"


class Absence(enum.Enum):
    DIED = "died or can't be reached"
    LEFT = "destroyed its communicator"


News = Mapping[int, Failure | Absence]


def judge(
    rank: int, call: Call, news: News, needed: Collection[int], missing: list[int]
) -> Exception | None:
    """The error that `news` means for a wait on `missing`, in a call that involves `needed`."""
    for report in news.values():
        if isinstance(report, Failure):
            return report.error()
    # A rank that left in good order has done its part, unless it is the one waited for.
    culprits = [peer for peer in needed if news.get(peer) is Absence.DIED] if missing else []
    culprits += [peer for peer in missing if peer in news]
    if not culprits:
        return None
    absence = news[culprits[0]]
    assert isinstance(absence, Absence)
    return PeerLostError(
        f"rank {culprits[0]} {absence.value} while rank {rank} was in {call}; "
        "look for the cause in its output, then make a new communicator",
        culprits[0],
    )


def by_blame(news: News) -> list[int]:
    """The ranks in `news`, with those that may only have followed another at the end."""

    def innocence(peer: int) -> int:
        report = news[peer]
        if isinstance(report, Failure):
            return 1 if peer in report.ranks else 3
        return 0 if report is Absence.DIED else 2

    return sorted(news, key=innocence)


class Watch(ABC):
    """One rank's view of its peers' health."""

    def __init__(self, rank: int, timeout: float) -> None:
        self.rank = rank
        self.timeout = timeout
        self.ending: str | None = None  # why this rank's communicator can't be used
        self.broken = False
        self._outcome: tuple[str, Failure | None] | None = None  # as `end` was first given it
        self._has_told = False
        self.unreported: Exception | None = None  # found in the background, for the next caller
        self._wait = (0.0, 0.0)  # when the latest wait began, and when it was last seen to go on
        _watches.add(weakref.ref(self, _watches.discard))

    @abstractmethod
    def _news(self) -> News: ...

    @abstractmethod
    def _tell(self, failure: Failure | None) -> None:
        """Tells the peers why this rank stops (None: it is done), and wakes all who wait."""

    def end(self, reason: str, failure: Failure | None) -> None:
        """The first call decides. A later one finishes what an interrupt cut short."""
        self._outcome = self._outcome or (reason, failure)
        reason, failure = self._outcome
        self.broken, self.ending = failure is not None, reason
        if not self._has_told:
            self._tell(failure)
            self._has_told = True

    def break_with(self, error: BaseException) -> None:
        reason = f"was broken by {type(error).__name__} ({describe(error)})"
        self.end(reason, Failure.for_peers(error, self.rank))

    def fail(self, error: Exception) -> None:
        """As `break_with`, for a thread that has no caller to tell."""
        if self.ending is None:
            self.unreported = error
            self.break_with(error)

    def check_open(self) -> None:
        if self.ending is not None:
            if not self._has_told:
                self.break_with(KeyboardInterrupt())
            error, self.unreported = self.unreported, None
            if error is not None:
                raise error
            raise ClosedError(f"rank {self.rank}'s communicator {self.ending}; make a new one")

    def check(
        self, call: Call, since: float, needed: Collection[int], missing: Callable[[], list[int]]
    ) -> None:
        """Raises if the wait that began at `since` should end."""
        self.check_open()
        # News first: a peer that did its part and then exited is no longer missing afterwards.
        news = self._news()
        absent = missing()
        if error := judge(self.rank, call, news, needed, absent):
            raise error
        if absent:
            self._wait = (since, now())
            if now() - since >= self.timeout:
                raise self.timed_out(call, absent)

    def abort(self) -> None:
        message = f"rank {self.rank} aborted the communicator; look for the cause in its output"
        self.unreported = None
        self.end("was aborted", Failure("lost", message, (self.rank,)))

    def gone(self) -> list[int]:
        """The peers that died, left or gave up."""
        return by_blame(self._news())

    def seconds_waited(self) -> float:
        """Zero unless a wait is under way."""
        since, seen = self._wait
        return seen - since if now() - seen < 10 * PAUSE_SECONDS else 0.0

    def timed_out(self, call: Call, missing: list[int]) -> CollectiveTimeoutError:
        awaited = name_ranks(missing) if missing else "the backend, though every rank is there"
        return CollectiveTimeoutError(
            f"rank {self.rank} waited {self.timeout:g} s in {call} for {awaited}; "
            "find what holds that up, or raise `timeout`",
            missing,
        )


# No WeakSet, whose callback is Python code, and so could swallow Ctrl-C.
_watches: set[weakref.ref[Watch]] = set()


def open_watches() -> list[Watch]:
    """One for each of this process's communicators that can still be used."""
    return [watch for ref in _watches.copy() if (watch := ref()) and watch.ending is None]
