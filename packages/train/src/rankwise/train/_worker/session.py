"""One attempt at the training function, on the worker's main thread.

Meanwhile, another thread answers the driver's calls.
"""

import contextlib
import contextvars
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

from rankwise.comm import ClosedError, PeerLostError
from rankwise.comm.runtime.channels import Peer, encode, open_writer
from rankwise.comm.runtime.collectives import open_watches
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.threads import wait_for_futures
from rankwise.comm.runtime.workers import run_on_main_thread
from rankwise.train._worker import output, protocol
from rankwise.train._worker.broadcast import Broadcaster
from rankwise.train._worker.garbage import GarbageCollector
from rankwise.train._worker.main_thread import MainThreadState
from rankwise.train._worker.preemption import PreemptionFlag
from rankwise.train._worker.reporter import Reporter
from rankwise.train._worker.signals import AttemptSignals, InterruptState, TrainingStopped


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
        self._signals = AttemptSignals(self._post_preempted, lambda: self.is_stopped)

    def start(self) -> None:
        self.ended: Future[None] = run_on_main_thread(self._run)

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
            self._signals.activate()
            output.redirect()
            try:
                value = contextvars.copy_context().run(self._call)
            finally:
                self._finish()
            self._post_return(value)
        except BaseException as error:
            self._post_failure(error)
        finally:
            self._signals.is_active = False

    def _call(self) -> Any:
        before, pid = MainThreadState(), os.getpid()
        try:
            try:
                self._signals.is_in_function = True
                self.raise_if_stopped()
                with self.task.context():
                    return self.task.function()
            finally:
                self._signals.is_in_function = False
                if os.getpid() != pid:
                    _exit_forked_child(sys.exception())
                before.restore()
        except BaseException:
            before.restore()  # again, in case a timer went off just as the function ended
            raise

    def _finish(self) -> None:
        try:
            self.reporter.finish()
        finally:
            output.mark_end()
            # The function's own handler may have ended it. The driver must hear the reason first.
            self._signals.catch_up()
            if self._signals.got_sigterm:
                self._post_preempted()

    def _post_preempted(self) -> None:
        self.post(protocol.Preempted())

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

    def interrupt(self) -> InterruptState | None:
        """Has the function raise KeyboardInterrupt, at the next `stop`. Can be repeated."""
        self._signals.interrupt()
        return InterruptState.ENDED if self.ended.done() else self._signals.interrupt_state

    def stop(self) -> None:
        self.is_stopped = True
        self.preemption.resume(None)
        self.broadcaster.stop()
        self.reporter.backpressure.stop()
        for watch in open_watches():
            watch.abort()

    def ends_within(self, seconds: float) -> bool:
        return wait_for_futures([self.ended], seconds)

    def close(self) -> None:
        with self._posting:
            self._events.close()


def _exit_forked_child(error: BaseException | None) -> NoReturn:
    """A child that leaves the function must not go on to speak for its parent."""
    code = error.code if isinstance(error, SystemExit) else error
    try:
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        sys.stdout.flush()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))


_session: Session | None = None
_garbage = functools.cache(GarbageCollector)


def current() -> Session:
    if _session is None:
        raise RuntimeError("this works only inside a training function that Rankwise runs")
    return _session


# The driver calls the functions below.


def begin(task: protocol.TrainTask, assignment: protocol.RankAssignment) -> None:
    global _session
    if _session is not None:
        _session.close()
    _garbage()  # the first call notes the memory in use
    _session = Session(task, assignment)
    _session.start()


def on_session(method: Callable[..., Any], *args: Any) -> Any:
    return _session and method(_session, *args)


def status() -> protocol.TrainStatus:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if not frame or _session is None or _session.ended.done():
        return protocol.TrainStatus(False, 0.0, "")
    output.keep_crash_reports()
    frames = traceback.extract_stack(frame)
    own = [(each.filename, each.name) for each in frames]
    first = own.index((__file__, "_call")) + 1 if (__file__, "_call") in own else 0
    waits = [watch.seconds_waited() for watch in open_watches()]
    waited = max([_session.broadcaster.seconds_waited(), *waits])
    stack = "".join(traceback.format_list(frames[first:])).rstrip()
    since_blocked = current().reporter.backpressure.seconds_since_blocked()
    return protocol.TrainStatus(True, waited, stack, time.process_time(), since_blocked)


def has_ended(seconds: float) -> bool:
    """Waits for the training function, and frees what it held."""
    if _session is not None:
        if not _session.ends_within(seconds):
            return False
        _garbage().collect()
    return True
