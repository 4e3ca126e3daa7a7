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
from rankwise.train._worker import output, protocol
from rankwise.train._worker.broadcast import Broadcaster
from rankwise.train._worker.preemption import PreemptionFlag
from rankwise.train._worker.reporter import Reporter


class TrainingStopped(BaseException):
    """Ends the training function. A BaseException, so that `except Exception` can't catch it."""


class Session:
    def __init__(self, task: protocol.TrainTask, assignment: protocol.RankAssignment) -> None:
        self.task, self.assignment = task, assignment
        rank = assignment.ranks.world_rank
        self.preemption = PreemptionFlag()
        self.broadcaster = Broadcaster(rank, self.post)
        self.reporter = Reporter(task, assignment.attempt, self.post)
        self.is_stopped = self._has_dropped = False
        self._name = f"rank {rank} (pid {os.getpid()} on {assignment.metadata.hostname})"
        self._events = open_writer(Peer(-1, "the driver"), assignment.events)
        self._posting = threading.RLock()
        self.thread = threading.Thread(target=self._run, name="rankwise-train", daemon=True)

    def post(self, event: protocol.WorkerEvent) -> None:
        frames = encode(event)
        # If the driver has stopped listening, it has ended this attempt or is about to.
        with self._posting, contextlib.suppress(ClosedError, PeerLostError):
            # Once an event is dropped, drop all later ones, or the driver would miscount rounds.
            while not self._has_dropped and not self._events.put(frames, PAUSE_SECONDS):
                self._has_dropped = self.is_stopped
                self.reporter.backpressure.note_blocked()

    def raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise TrainingStopped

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
        preempted = self.preemption.was_seen
        try:
            self.post(protocol.Returned(value, preempted))
        except BaseException as error:  # the other ranks still get to finish
            self.post(protocol.Returned(None, preempted, Failure.of(error, self._name)))

    def _post_failure(self, error: BaseException) -> None:
        try:
            self.post(protocol.Raised(Failure.of(error, self._name)))
        except BaseException:
            self.close()  # so that the driver doesn't wait for this rank
            raise

    def stop(self) -> None:
        self.is_stopped = True
        self.preemption.resume(None)
        self.broadcaster.stop()
        self.reporter.backpressure.stop()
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


# The driver calls the functions below.


def begin(task: protocol.TrainTask, assignment: protocol.RankAssignment) -> None:
    global _session
    if _session is not None:
        _session.close()
    _session = Session(task, assignment)
    signal.signal(signal.SIGTERM, _on_sigterm)
    _session.thread.start()


def _on_sigterm(*_: object) -> None:
    session = current()
    if session.thread.is_alive() and os.getpid() == session.assignment.metadata.pid:
        # Post from a new thread: this handler may have interrupted a write to the channel.
        _thread.start_new_thread(session.post, (protocol.Preempted(),))
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def on_session(method: Callable[..., Any], *args: Any) -> Any:
    return _session and method(_session, *args)


def status() -> protocol.TrainStatus:
    frame = _session and sys._current_frames().get(_session.thread.ident or 0)
    if not frame or not current().thread.is_alive():
        return protocol.TrainStatus(False, 0.0, "")
    frames = traceback.extract_stack(frame)
    first = next((i for i, each in enumerate(frames) if each.filename == __file__), -1) + 1
    waited = max((watch.seconds_waited() for watch in open_watches()), default=0.0)
    stack = "".join(traceback.format_list(frames[first:])).rstrip()
    since_blocked = current().reporter.backpressure.seconds_since_blocked()
    return protocol.TrainStatus(True, waited, stack, time.process_time(), since_blocked)


def has_ended(seconds: float) -> bool:
    """Waits for the training function, and frees what it held."""
    if _session is not None:
        if not wait_until(_session.ends_within, seconds):
            return False
        gc.collect()  # a model in a reference cycle would keep its device memory
    return True
