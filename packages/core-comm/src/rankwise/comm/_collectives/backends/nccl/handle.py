"""An NCCL communicator that one thread may abort while another is using it.

CuPy's communicators are blocking, and NCCL forbids aborting those while a thread is inside a call.
So an abort waits for the call, and exits the process if the call never returns.
"""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from rankwise.comm._collectives.control.watch import Watch
from rankwise.comm.runtime.failures import wait_until
from rankwise.comm.runtime.platform import Gpu, now
from rankwise.comm.runtime.threads import start_call, wait_for_futures

# An abort waits for a call until its deadline, within these bounds. The peers are aborting too, so
# a longer wait won't help.
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 10.0
_LOG_SECONDS = 1.0
_EXIT_STATUS = os.EX_SOFTWARE


class NcclHandle:
    def __init__(self, communicator: Any, gpu: Gpu, watch: Watch) -> None:
        self._communicator, self._gpu, self.watch = communicator, gpu, watch
        self._calling = threading.RLock()
        self._called_at = 0.0
        self._closing = threading.Lock()
        self._has_ended = False

    @contextlib.contextmanager
    def calling(self) -> Iterator[Any]:
        """Yields NCCL's communicator. Keep the block short, since an abort has to wait for it."""
        with self._calling:
            if self._has_ended:
                raise RuntimeError("NCCL's communicator was closed")
            self._called_at = now()
            yield self._communicator

    def check(self) -> None:
        with self._closing:
            if not self._has_ended:
                self._communicator.check_async_error()

    def end(self, abort: bool) -> threading.Thread:
        """Aborts or destroys on a new thread: it may block until peers or other handles do too."""
        thread = threading.Thread(
            target=self._end, args=(abort,), name="rankwise-nccl-end", daemon=True
        )
        thread.start()
        return thread

    def _end(self, abort: bool) -> None:
        with self._closing:
            had_ended, self._has_ended = self._has_ended, True
        if had_ended:
            return
        was_idle = self._calling.acquire(blocking=False)
        if not was_idle:
            self._await_call()
        self._calling.release()
        with contextlib.suppress(RuntimeError):  # the GPU itself may be what failed
            self._gpu.adopt_thread()
        if abort or not was_idle:  # that call's kernel may wait for peers that are gone
            self._communicator.abort()
        else:
            self._communicator.destroy()

    def _await_call(self) -> None:
        left = self._called_at + self.watch.timeout - now()
        seconds = min(max(left, _LEAST_SECONDS), _MOST_SECONDS)
        if not wait_until(lambda pause: self._calling.acquire(timeout=pause), seconds):
            _end_process(
                f"rank {self.watch.rank}'s communicator {self.watch.closed_reason}, and a call has "
                f"been inside NCCL for {now() - self._called_at:.0f} s. NCCL can't be aborted "
                "then, so this process ends; fix that cause, and set NCCL_DEBUG=WARN to see more"
            )


def _end_process(reason: str) -> NoReturn:
    def log() -> None:
        logging.getLogger("rankwise.comm").critical(reason)
        sys.stdout.flush()

    try:
        # On another thread, since a log that nobody reads would block this one.
        wait_for_futures([start_call("rankwise-nccl-exit", log)], _LOG_SECONDS)
    finally:
        os._exit(_EXIT_STATUS)
