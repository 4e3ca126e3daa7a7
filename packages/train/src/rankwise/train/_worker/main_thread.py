"""Undoes what a training function leaves on the main thread, which the next attempt uses too."""

import asyncio
import faulthandler
import functools
import signal
import sys

import torch
from torch.utils.data._utils import signal_handling

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_SIGNALS = [int(each) for each in signal.valid_signals()]
_loop_between_attempts = functools.cache(asyncio.new_event_loop)  # for a backend's hooks


class MainThreadState:
    """The state as it is now. Making one also gives the thread a new event loop."""

    def __init__(self) -> None:
        self._handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self._blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        self._idle_timers = [timer for timer in _TIMERS if not any(signal.getitimer(timer))]
        self._trace, self._profile = sys.gettrace(), sys.getprofile()
        self._is_grad_enabled, self._device = torch.is_grad_enabled(), torch.get_default_device()
        # A DataLoader's handler would raise in mid-step when a job-wide SIGTERM ends its workers,
        # before the function could save. Without one, the loader finds dead workers as it waits.
        signal_handling._SIGCHLD_handler_set = True
        # `get_event_loop` makes none after an earlier `asyncio.run`, nor with Ray's uvloop.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def restore(self) -> None:
        """If one of the function's handlers raises in here, call it again."""
        for timer in self._idle_timers:  # first, as a signal that has lost its handler is fatal
            signal.setitimer(timer, 0)
        faulthandler.cancel_dump_traceback_later()
        if not self._loop.is_running():
            self._loop.close()  # this resets the signals that it handled
            asyncio.set_event_loop(_loop_between_attempts())
        for number in signal.sigpending() - self._blocked:
            signal.sigtimedwait([number], 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)
        for number, handler in self._handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
        if sys.gettrace() is not self._trace:
            sys.settrace(self._trace)
        if sys.getprofile() is not self._profile:
            sys.setprofile(self._profile)
        torch.set_grad_enabled(self._is_grad_enabled)
        if torch.get_default_device() != self._device:
            torch.set_default_device(None if self._device.type == "cpu" else self._device)
