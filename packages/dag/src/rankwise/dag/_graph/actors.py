"""One kind of handle for Ray's actors and a WorkerGroup's objects."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rankwise.comm.runtime.workers import ObjectHandle, call_ray_actor

T = TypeVar("T")


class Actor:
    """Equal to the handle it wraps. Members are private, so as not to hide the actor's methods."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._hash = hash(handle)

    def _call(self, function: Callable[..., T], *args: Any) -> Future[T]:
        if isinstance(self._handle, ObjectHandle):
            return self._handle.execute_async(function, *args)
        return call_ray_actor(self._handle, function, *args)

    def _rank(self, default: int) -> int:
        """The rank that errors report: a worker's rank in its group, or else `default`."""
        return self._handle.worker.rank if isinstance(self._handle, ObjectHandle) else default

    def _title(self, index: int) -> str:
        kind = "rank" if isinstance(self._handle, ObjectHandle) else "actor"
        return f"{kind} {self._rank(index)}"

    def __eq__(self, other: object) -> bool:
        return bool(self._handle == (other._handle if isinstance(other, Actor) else other))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self._handle)
