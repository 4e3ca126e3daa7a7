"""Noticing that a Ray actor is lost, for a caller that waits for it outside of Ray's calls.

It is pinged first, since a probe takes a process on its node.
"""

import contextlib
from concurrent.futures import Future
from typing import Any, Protocol

from rankwise.comm._errors import ClosedError, WorkerDiedError
from rankwise.comm.runtime.failures import Deadline
from rankwise.comm.runtime.platform import connected_ray
from rankwise.comm.runtime.workers.handles import ObjectHandle, WorkerHandle
from rankwise.comm.runtime.workers.ray import ray_runtime
from rankwise.comm.runtime.workers.ray.freeze_detector import FreezeDetector

ActorLocation = tuple[str, int]  # its node's id, and its pid

_DIED = "died or can't be reached"


class ActorWatch(Protocol):
    def poll(self) -> str | None:
        """How the actor was lost, if it was. It never blocks; call it every second or so."""


def own_actor_location() -> ActorLocation | None:
    """None unless this process is one of Ray's workers."""
    return ray_runtime.node_and_pid() if ray_runtime.is_worker() else None


def watch_actor(handle: Any, location: ActorLocation, timeout: float) -> ActorWatch:
    """`timeout` is for a user's own actor. A worker has its group's."""
    if isinstance(handle, ObjectHandle):
        return _WorkerWatch(handle.worker)
    return _UserActorWatch(handle, location, timeout)


class _WorkerWatch:
    """The launcher kills a worker that stays frozen during a call."""

    def __init__(self, worker: WorkerHandle) -> None:
        self._worker = worker
        self._ping: Future[int] | None = None

    def poll(self) -> str | None:
        if self._ping is not None:
            if not self._ping.done():
                return None
            if isinstance(self._ping.exception(), WorkerDiedError):
                return _DIED
        with contextlib.suppress(ClosedError):
            self._ping = self._worker.execute_async(int)
        return None


class _UserActorWatch:
    """The actor and its state are the user's, so it is never killed."""

    def __init__(self, handle: Any, location: ActorLocation, timeout: float) -> None:
        self._handle, self._location, self._timeout = handle, location, timeout
        self._ping: Future[Any] | None = None
        self._detector: FreezeDetector | None = None  # while a ping is late
        self._next_probe = Deadline(0.0)

    def poll(self) -> str | None:
        if (ray := connected_ray()) is None:
            return None
        if self._ping is not None:
            if not self._ping.done():
                is_frozen = self._is_frozen(ray)
                return f"was frozen for over {self._timeout:g} s" if is_frozen else None
            if isinstance(self._ping.exception(), ray.exceptions.ActorDiedError):
                return _DIED
        self._detector = None
        with contextlib.suppress(ray.exceptions.RayError):  # as when its queue of calls is full
            self._ping = self._handle.__ray_ready__.remote().future()
        return None

    def _is_frozen(self, ray: Any) -> bool:
        if self._detector is None:
            self._detector = FreezeDetector(ray, ray.put(self._location), self._timeout)
        elif not self._next_probe.passed():
            return False
        self._next_probe = Deadline(self._detector.interval)
        return self._detector.is_frozen()
