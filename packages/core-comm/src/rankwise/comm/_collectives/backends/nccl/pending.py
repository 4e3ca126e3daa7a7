"""The calls that the GPU has yet to finish."""

import collections
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.calls import Call
from rankwise.comm.runtime.platform import Gpu, now


@dataclass(eq=False)
class PendingCall:
    call: Call
    peers: Sequence[int]
    tensors: Sequence[Tensor] = ()  # held, so that their memory isn't reused
    since: float = field(default_factory=now)
    end: torch.cuda.Event | None = None  # None while the call is being queued
    is_done: bool = False

    @property
    def queue(self) -> int:
        """Calls with the same queue id finish in order."""
        kind = self.call.kind
        return kind if kind in (calls.SEND, calls.RECV, calls.DEVICE_WAIT) else calls.ALLREDUCE


class PendingCalls:
    """Only `poll`, `poll_all` and `add` call CUDA, which may block behind a stuck kernel."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._calls: collections.deque[PendingCall] = collections.deque()
        self._lock = threading.Lock()
        self._progress_at: dict[int, float] = {}  # by queue

    def add(self, pending: PendingCall) -> None:
        # Poll only the oldest, so that adding a call costs the same however many are pending.
        while (oldest := self._oldest()) and self.poll(oldest):
            pass
        with self._lock:
            self._calls.append(pending)

    def poll(self, pending: PendingCall) -> bool:
        if not pending.is_done and pending.end is not None and self._gpu.has_reached(pending.end):
            pending.is_done, pending.tensors = True, ()
            self._progress_at[pending.queue] = now()
        return pending.is_done

    def poll_all(self) -> None:
        for pending in self.unfinished():
            self.poll(pending)

    def unfinished(self) -> list[PendingCall]:
        """Oldest first, as of the latest polls."""
        with self._lock:
            self._calls = collections.deque(each for each in self._calls if not each.is_done)
            return list(self._calls)

    def waiting_since(self, pending: PendingCall) -> float:
        """When the call's deadline began. Each call that finishes ahead of it renews that."""
        progress = self._progress_at.copy()
        queues = progress if pending.queue == calls.DEVICE_WAIT else [pending.queue]
        return max([pending.since, *(progress.get(queue, 0.0) for queue in queues)])

    def clear(self) -> None:
        with self._lock:
            self._calls.clear()

    def _oldest(self) -> PendingCall | None:
        with self._lock:
            while self._calls and self._calls[0].is_done:
                self._calls.popleft()
            return self._calls[0] if self._calls else None
