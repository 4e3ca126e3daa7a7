"""One kind of handle for Ray's actors and a WorkerGroup's objects."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rankwise.comm.runtime.workers import ObjectHandle, call_ray_actor, is_ray_actor
from rankwise.dag._graph.nodes import MethodCall

T = TypeVar("T")


class Actor:
    """Equal to the handle that it wraps. Its members are private: the public ones are methods."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._hash = hash(handle)

    def __getattr__(self, name: str) -> "Method":
        if name.startswith("__"):
            raise AttributeError(name)
        if isinstance(self._handle, ObjectHandle):
            return Method(self, name, 1)
        # What `@ray.method(num_returns=...)` said.
        return Method(self, name, getattr(getattr(self._handle, name), "_num_returns", 1))

    def _call(self, function: Callable[..., T], *args: Any) -> Future[T]:
        if isinstance(self._handle, ObjectHandle):
            return self._handle.execute_async(function, *args)
        return call_ray_actor(self._handle, function, *args)

    def _rank(self, default: int) -> int:
        """The number that errors give it: a worker's rank in its group."""
        return self._handle.worker.rank if isinstance(self._handle, ObjectHandle) else default

    def _title(self, index: int) -> str:
        return (
            f"{'rank' if isinstance(self._handle, ObjectHandle) else 'actor'} {self._rank(index)}"
        )

    def __eq__(self, other: object) -> bool:
        return bool(self._handle == (other._handle if isinstance(other, Actor) else other))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self._handle)


class Method:
    def __init__(self, actor: Actor, name: str, num_returns: int) -> None:
        self._actor, self._name, self._num_returns = actor, name, num_returns

    def options(self, *, num_returns: int) -> "Method":
        """With more than one, the method returns that many values, and `bind` a node for each."""
        return Method(self._actor, self._name, num_returns)

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """The node for this call's result. Arguments that aren't nodes are constants."""
        if not isinstance(self._num_returns, int) or self._num_returns < 1:
            raise ValueError(
                f"{self._name} must return 1 or more values in a graph, not {self._num_returns!r}"
            )
        outputs = MethodCall(self._actor, self._name, args, kwargs, self._num_returns).outputs
        return outputs[0] if self._num_returns == 1 else list(outputs)


def actor(handle: Any) -> Actor:
    """Lets a graph use a Ray actor, or an object from `WorkerGroup.create`."""
    if isinstance(handle, Actor):
        return handle
    if not (isinstance(handle, ObjectHandle) or is_ray_actor(handle)):
        raise TypeError(
            f"expected a Ray actor's handle or one from WorkerGroup.create, not {handle!r}"
        )
    return Actor(handle)
