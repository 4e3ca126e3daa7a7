"""Calls into a user's own Ray actor, shaped like those into a WorkerGroup's object."""

import asyncio
import importlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rankwise.comm._errors import WorkerDiedError
from rankwise.comm.runtime.channels import encode, snapshot
from rankwise.comm.runtime.platform import connected_ray
from rankwise.comm.runtime.threads import SafeFuture, settle
from rankwise.comm.runtime.version import VERSION, check_version, version_probe
from rankwise.comm.runtime.workers import rpc
from rankwise.comm.runtime.workers.ray import ray_runtime

T = TypeVar("T")


def is_ray_actor(handle: object) -> bool:
    ray = connected_ray()
    return ray is not None and isinstance(handle, ray.actor.ActorHandle)


def call_ray_actor(handle: Any, function: Callable[..., T], *args: Any) -> Future[T]:
    """Runs `function(the actor's instance, *args)` as one of the actor's own calls."""

    probe, expected = version_probe(), VERSION

    # Pickled by value, so that an actor with another version can run it, and say which it has.
    def enter(instance: object, request: list[bytearray]) -> object:
        hostname, version = probe()
        if version and expected and version != expected:
            return hostname, version
        return importlib.import_module(__name__)._answer(instance, request)

    def outcome(reply: Future[Any]) -> Any:
        if (error := reply.exception()) is not None:
            raise WorkerDiedError(f"{handle} can't be called: {error}") from error
        if isinstance(reply.result(), tuple):
            check_version(str(handle), *reply.result())
        return rpc.outcome(snapshot(reply.result()), str(handle))

    future: Future[T] = SafeFuture()
    reply = handle.__ray_call__.remote(enter, snapshot(encode((function, args, {})))).future()
    reply.add_done_callback(lambda done: settle(future, outcome, done))
    return future


def _answer(instance: object, request: list[bytearray]) -> list[bytearray]:
    request = snapshot(request)  # Ray turns bytearrays into bytes
    loop = ray_runtime.actors_event_loop()
    if loop is None or asyncio._get_running_loop() is loop:
        return rpc.answer(request, instance)
    # Ray runs an async actor's `__ray_call__` on another thread than its methods.
    reply: Future[list[bytearray]] = Future()
    loop.call_soon_threadsafe(settle, reply, rpc.answer, request, instance)
    return reply.result()
