"""One of NCCL's communicators, which one thread may end while another is using it."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from rankwise.comm._gpus import Gpu

# A call that takes longer is waiting for a peer, and only the abort will end it.
_CALL_SECONDS = 0.2


class Handle:
    def __init__(self, communicator: Any, gpu: Gpu) -> None:
        self._communicator, self._gpu = communicator, gpu
        self._calling = threading.Lock()
        self._ending = threading.Lock()
        self._has_ended = False

    def call(self, function: Callable[..., None], *args: Any) -> None:
        """Runs `function(NCCL's communicator, *args)`."""
        with self._calling:
            if self._has_ended:
                raise RuntimeError("NCCL's communicator was closed")
            function(self._communicator, *args)

    def check(self) -> None:
        with self._ending:
            if not self._has_ended:
                self._communicator.check_async_error()

    def end(self, abort: bool) -> threading.Thread:
        """On a thread of its own, as it may block until the peers, or other handles, end too."""
        thread = threading.Thread(
            target=self._end, args=(abort,), name="rankwise-nccl-end", daemon=True
        )
        thread.start()
        return thread

    def _end(self, abort: bool) -> None:
        with self._ending:
            had_ended, self._has_ended = self._has_ended, True
        if had_ended:
            return
        with contextlib.suppress(RuntimeError):  # the GPU itself may be what failed
            self._gpu.adopt_thread()
        if is_idle := self._calling.acquire(timeout=_CALL_SECONDS):
            self._calling.release()
        if abort or not is_idle:
            self._communicator.abort()
        else:
            self._communicator.destroy()
