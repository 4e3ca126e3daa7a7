"""A lock-free future for an operation's success or error, so that Ctrl-C can leak no lock."""

from collections.abc import Callable

from rankwise.comm.runtime.failures import wait_until
from rankwise.comm.runtime.threads import Notifier


class Outcome:
    def __init__(self) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._is_known = False
        self._listeners: dict[Callable[[], object], bool] = {}
        self._finished = Notifier()

    def finish(self, error: BaseException | None = None) -> None:
        """Runs the listeners before any waiter goes on."""
        self.error, self._is_known = error, True
        try:
            for listener in self._listeners.copy():
                if self._listeners.pop(listener, False):
                    listener()
        finally:
            self.is_done = True
            self._finished.notify_all()

    def add_listener(self, listener: Callable[[], object]) -> bool:
        """False if already finished, and then `listener` isn't called. Listeners must not block."""
        self._listeners[listener] = True
        return not (self._is_known and self._listeners.pop(listener, False))

    def wait(self, seconds: float | None = None) -> bool:
        return self.is_done or wait_until(self.pause, seconds)

    def pause(self, seconds: float) -> bool:
        self._finished.wait(seconds, lambda: self.is_done)
        return self.is_done

    def result(self) -> None:
        if self.wait() and self.error is not None:
            raise self.error


SUCCESS = Outcome()
SUCCESS.finish()
