"""A real signal at a chosen time."""

import contextlib
import signal


@contextlib.contextmanager
def alarm(seconds, handler):
    """Runs `handler` on the main thread after `seconds`. Then puts back pytest's own alarm."""
    before = signal.signal(signal.SIGALRM, handler)
    left, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, left)
        signal.signal(signal.SIGALRM, before)
