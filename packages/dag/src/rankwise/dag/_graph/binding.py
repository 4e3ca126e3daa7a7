"""`actor.method.bind(...)`, which adds a method call to a graph."""

from typing import Any

from rankwise.comm.runtime.workers import ObjectHandle, is_ray_actor
from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.nodes import MethodCall


class BindableActor(Actor):
    """What `dag.actor` returns. Any attribute is taken to be one of the actor's methods."""

    def __getattr__(self, name: str) -> "ActorMethod":
        if name.startswith("__"):
            raise AttributeError(name)
        if isinstance(self._handle, ObjectHandle):
            return ActorMethod(self, name, 1)
        # Set by `@ray.method(num_returns=...)`.
        return ActorMethod(self, name, getattr(getattr(self._handle, name), "_num_returns", 1))


class ActorMethod:
    def __init__(self, actor: Actor, name: str, num_returns: int) -> None:
        self._actor, self._name, self._num_returns = actor, name, num_returns

    def options(self, *, num_returns: int) -> "ActorMethod":
        """Declares that the method returns `num_returns` values. `bind` gives a node for each."""
        return ActorMethod(self._actor, self._name, num_returns)

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """The node for this call's result. Arguments that aren't nodes are constants."""
        if not isinstance(self._num_returns, int) or self._num_returns < 1:
            raise ValueError(
                f"{self._name} must return 1 or more values in a graph, not {self._num_returns!r}"
            )
        outputs = MethodCall(self._actor, self._name, args, kwargs, self._num_returns).outputs
        return outputs[0] if self._num_returns == 1 else list(outputs)


def actor(handle: Any) -> BindableActor:
    """Lets a graph use a Ray actor, or an object from `WorkerGroup.create`."""
    if isinstance(handle, BindableActor):
        return handle
    if not (isinstance(handle, ObjectHandle) or is_ray_actor(handle)):
        raise TypeError(
            f"expected a Ray actor's handle or one from WorkerGroup.create, not {handle!r}"
        )
    return BindableActor(handle)
