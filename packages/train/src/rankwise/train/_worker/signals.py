"""SIGTERM and SIGINT in a worker whose main thread runs the training function.

A Python handler waits for the main thread, which may be deep in native code, and the function may
set handlers of its own. So another thread also hears of each signal, through the wakeup descriptor.
"""

import _thread
import enum
import functools
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.failures import Deadline
from rankwise.comm.runtime.platform import SignalSocket, die_by_signal

_RELEASE_SECONDS = 1.0


class TrainingStopped(BaseException):
    """Ends the training function. A BaseException, so that `except Exception` can't catch it."""


class InterruptState(enum.Enum):
    SENT = enum.auto()  # the main thread is in native code, or the function has its own handler
    POSTPONED = enum.auto()
    RAISED = enum.auto()
    ENDED = enum.auto()


class AttemptSignals:
    """What the two signals do during one attempt."""

    def __init__(self, on_sigterm: Callable[[], object], is_stopped: Callable[[], bool]) -> None:
        self._on_sigterm, self._is_stopped = on_sigterm, is_stopped
        self.is_active = self.is_in_function = self.got_sigterm = False
        self.interrupt_state: InterruptState | None = None

    def activate(self) -> None:
        """Call it on the main thread. The handlers stay, and are fatal between attempts."""
        self.is_active = True
        _listener().attach(self)

    def catch_up(self) -> None:
        """Makes `got_sigterm` count every signal so far."""
        _listener().read()

    def interrupt(self) -> None:
        """Passes the driver's Ctrl-C on. Call it again, in case it had to be postponed."""
        if self.is_in_function and self.interrupt_state in (None, InterruptState.POSTPONED):
            self.interrupt_state = InterruptState.SENT
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def note_sigterm(self) -> None:
        if self.is_active and not self.got_sigterm:
            self.got_sigterm = True
            # On a new thread: a handler may have interrupted a write to the driver.
            _thread.start_new_thread(self._on_sigterm, ())

    def raise_interrupt(self) -> None:
        if not self.is_in_function or self.interrupt_state is not InterruptState.SENT:
            return
        if is_cleaning_up(sys.exception()):
            self.interrupt_state = InterruptState.POSTPONED
            return
        # The driver stops the ranks once all have their signal. Leaving before that would break
        # a peer's collective, and the peer would get that error in place of Ctrl-C.
        release = Deadline(_RELEASE_SECONDS)
        while not self._is_stopped() and not release.passed():
            time.sleep(0.001)
        self.interrupt_state = InterruptState.RAISED
        raise KeyboardInterrupt


def is_cleaning_up(handled: BaseException | None) -> bool:
    """Whether the function is already on its way out, so that Ctrl-C would cut a `finally` short.

    Gloo, NCCL and DDP report a lost peer as a plain RuntimeError.
    """
    seen = set()
    while handled is not None and id(handled) not in seen:
        if isinstance(handled, TrainingStopped | RankwiseError | RuntimeError):
            return True
        seen.add(id(handled))
        handled = handled.__context__
    return False


class _Listener:
    _attempt: AttemptSignals

    def __init__(self) -> None:
        self._pid, self._socket, self._reading = os.getpid(), SignalSocket(), threading.Lock()
        threading.Thread(target=self._listen, name="rankwise-signals", daemon=True).start()

    def attach(self, attempt: AttemptSignals) -> None:
        self._attempt = attempt
        self._socket.attach()
        signal.signal(signal.SIGTERM, _on_sigterm)
        signal.signal(signal.SIGINT, _on_sigint)
        # Ray starts its processes with SIGINT blocked.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    def _listen(self) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while poller.poll():
            self.read()

    def read(self) -> None:
        with self._reading:
            for number in self._socket.take():
                if number == signal.SIGTERM:
                    self._attempt.note_sigterm()
                elif number == signal.SIGINT and signal.getsignal(number) is _on_sigint:
                    self._die_unless_interrupted()

    def _die_unless_interrupted(self) -> None:
        """A SIGINT that the driver didn't send is this worker's death, which can be recovered."""
        if self._attempt.interrupt_state is None:
            die_by_signal(signal.SIGINT)

    def on_sigterm(self) -> None:
        if self._attempt.is_active and os.getpid() == self._pid:
            self._attempt.note_sigterm()
        else:
            die_by_signal(signal.SIGTERM)

    def on_sigint(self) -> None:
        if os.getpid() != self._pid:  # a forked child
            raise KeyboardInterrupt
        self._die_unless_interrupted()
        self._attempt.raise_interrupt()


_listener = functools.cache(_Listener)


# Plain functions, since libraries copy and pickle the handlers that they find.


def _on_sigterm(*_: object) -> None:
    _listener().on_sigterm()


def _on_sigint(*_: object) -> None:
    _listener().on_sigint()
