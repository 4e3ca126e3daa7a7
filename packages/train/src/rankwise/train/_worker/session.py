"""One attempt at the training function, on a thread of its own.

The worker's main thread stays free, for the driver's calls and for signals.
"""

import _thread
import contextlib
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from rankwise.comm import ClosedError, PeerLostError
from rankwise.comm.runtime.channels import Peer, encode, open_writer
from rankwise.comm.runtime.collectives import open_watches
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure, wait_until
from rankwise.train._data import randomness  # noqa: F401  it notes the seeds that no user set
from rankwise.train._protocol import Event, Preempted, Raised, Returned, Seat, Status, Task
from rankwise.train._worker import output
from rankwise.train._worker.agreements import Agreements
from rankwise.train._worker.backlog import Backlog
from rankwise.train._worker.notice import Notice
from rankwise.train._worker.reporter import Reporter


class Unwind(BaseException):
    """Ends the training function. It is no Exception, so that `except Exception` lets it by."""


class Session:
    def __init__(self, task: Task, seat: Seat) -> None:
        self.task, self.seat = task, seat
        self.notice = Notice()
        self.agreements = Agreements(seat.ranks.world_rank, self.post)
        self.backlog = Backlog(task.most_checkpoints_ahead)
        self.reporter = Reporter(task, seat, self.post, self.backlog)
        self.is_stopped = self._has_dropped = False
        self._name = f"rank {seat.ranks.world_rank} (pid {os.getpid()} on {seat.metadata.hostname})"
        self._events = open_writer(Peer(-1, "the driver"), seat.events)
        self._posting = threading.RLock()
        self.thread = threading.Thread(target=self._run, name="rankwise-train", daemon=True)

    def post(self, event: Event) -> None:
        frames = encode(event)
        # If the driver has stopped listening, it has ended this attempt or is about to.
        with self._posting, contextlib.suppress(ClosedError, PeerLostError):
            # After one is dropped so are the rest, or the driver would count the rounds wrong.
            while not self._has_dropped and not self._events.put(frames, PAUSE_SECONDS):
                self._has_dropped = self.is_stopped
                self.backlog.note_held()

    def check_wanted(self) -> None:
        if self.is_stopped:
            raise Unwind

    def _run(self) -> None:
        try:
            with output.forwarded(self.post):
                try:
                    with self.task.context():
                        value = self.task.function()
                finally:
                    self.reporter.finish()
            self._post_return(value)
        except BaseException as error:
            self._post_failure(error)

    def _post_return(self, value: object) -> None:
        try:
            self.post(Returned(value, self.notice.was_given))
        except BaseException as error:  # the other ranks still get to finish
            self.post(Returned(None, self.notice.was_given, Failure.of(error, self._name)))

    def _post_failure(self, error: BaseException) -> None:
        try:
            self.post(Raised(Failure.of(error, self._name)))
        except BaseException:
            self.close()  # so that the driver doesn't wait for this rank
            raise

    def stop(self) -> None:
        self.is_stopped = True
        self.notice.release(None)
        self.agreements.stop()
        self.backlog.stop()
        for watch in open_watches():
            watch.abort()

    def ends_within(self, seconds: float) -> bool:
        self.thread.join(seconds)
        return not self.thread.is_alive()

    def close(self) -> None:
        with self._posting:
            self._events.close()


_session: Session | None = None


def current() -> Session:
    if _session is None:
        raise RuntimeError("this works only inside a training function that Rankwise runs")
    return _session


# The driver calls the rest.


def begin(task: Task, seat: Seat) -> None:
    global _session
    if _session is not None:
        _session.close()
    _session = Session(task, seat)
    signal.signal(signal.SIGTERM, _on_sigterm)
    _session.thread.start()


def _on_sigterm(*_: object) -> None:
    session = current()
    if session.thread.is_alive() and os.getpid() == session.seat.metadata.pid:
        # Not from here: this may have interrupted another write to the channel.
        _thread.start_new_thread(session.post, (Preempted(),))
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def on_session(method: Callable[..., Any], *args: Any) -> Any:
    return _session and method(_session, *args)


def status() -> Status:
    frame = _session and sys._current_frames().get(_session.thread.ident or 0)
    if not frame or not current().thread.is_alive():
        return Status(False, 0.0, "")
    frames = traceback.extract_stack(frame)
    users = next((i for i, each in enumerate(frames) if each.filename == __file__), -1) + 1
    waited = max((watch.seconds_waited() for watch in open_watches()), default=0.0)
    stack = "".join(traceback.format_list(frames[users:])).rstrip()
    return Status(True, waited, stack, time.process_time(), current().backlog.seconds_since_held())


def has_ended(seconds: float) -> bool:
    """Waits for the training function, and frees what it held."""
    if _session is not None:
        if not wait_until(_session.ends_within, seconds):
            return False
        gc.collect()  # a model in a reference cycle would keep its device memory
    return True
