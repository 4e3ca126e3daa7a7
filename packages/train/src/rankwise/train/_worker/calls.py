"""The calls in which a rank waits for the others, through the driver."""

import pickle
from typing import TypeVar

import cloudpickle

from rankwise.comm.runtime.failures import Deadline
from rankwise.train._worker import session
from rankwise.train._worker.protocol import CollectiveCalled, DriverCall, RoundsAwaited

T = TypeVar("T")


def barrier() -> None:
    """Waits until every rank has called it."""
    _collective(session.current(), "barrier", None)


def broadcast_from_rank_zero(data: T) -> T:
    """Gives every rank the `data` of rank 0, which must be picklable. It is a barrier too."""
    running = session.current()
    is_source = running.assignment.ranks.world_rank == 0
    # As bytes, since the driver may lack the modules or the device that the value needs.
    own = cloudpickle.dumps(data) if is_source else None
    pickled = _collective(running, "broadcast_from_rank_zero", own)
    return data if pickled is None else pickle.loads(pickled)


def await_rounds(running: session.Session, seconds: float | None) -> None:
    """Waits until the rounds of this rank's reports are published, or until `seconds` pass."""
    deadline = Deadline(seconds)
    # Its own uploads come first, or the time that they take would be blamed on other ranks.
    while not running.reporter.await_uploads(deadline.pause()):
        running.raise_if_stopped()
        if deadline.passed():
            return
    made = running.broadcaster.calls_made
    request = RoundsAwaited(
        made[RoundsAwaited], _reports(running), made[CollectiveCalled], seconds is not None
    )
    _call(running, request, deadline)


def _collective(running: session.Session, name: str, pickled: bytes | None) -> bytes | None:
    number = running.broadcaster.calls_made[CollectiveCalled]
    request = CollectiveCalled(number, _reports(running), name, pickled)
    return _call(running, request, Deadline(None))


def _reports(running: session.Session) -> int:
    return running.reporter.round - running.task.first_round


def _call(running: session.Session, request: DriverCall, deadline: Deadline) -> bytes | None:
    running.raise_if_stopped()
    answer = running.broadcaster.call(request, running.reporter.check_uploads, deadline)
    running.raise_if_stopped()
    return answer
