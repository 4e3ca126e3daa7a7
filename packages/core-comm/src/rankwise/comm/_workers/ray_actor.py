"""Calls into a user's own Ray actor, shaped like those into a WorkerGroup's object."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rankwise.comm._channels.codec import encode, snapshot
from rankwise.comm._errors import WorkerDiedError
from rankwise.comm._serial import settle
from rankwise.comm._waiting import SafeFuture
from rankwise.comm._workers import ray_runtime, resident

T = TypeVar("T")


def is_ray_actor(handle: object) -> bool:
    ray = ray_runtime.running()
    return ray is not None and isinstance(handle, ray.actor.ActorHandle)


def call_ray_actor(handle: Any, function: Callable[..., T], *args: Any) -> Future[T]:
    """Runs `function(the actor's instance, *args)` as one of the actor's own calls."""

    def outcome(reply: Future[list[bytearray]]) -> Any:
        if (error := reply.exception()) is not None:
            raise WorkerDiedError(f"{handle} can't be called: {error}") from error
        return resident.outcome(snapshot(reply.result()), str(handle))

    future: Future[T] = SafeFuture()
    reply = handle.__ray_call__.remote(_answer, snapshot(encode((function, args, {})))).future()
    reply.add_done_callback(lambda done: settle(future, outcome, done))
    return future


def _answer(instance: object, request: list[bytearray]) -> list[bytearray]:
    request = snapshot(request)  # Ray turns bytearrays into bytes
    loop = ray_runtime.actors_event_loop()
    if loop is None or asyncio._get_running_loop() is loop:
        return resident.answer(request, instance)
    # Ray runs an async actor's `__ray_call__` on another thread than its methods.
    reply: Future[list[bytearray]] = Future()
    loop.call_soon_threadsafe(settle, reply, resident.answer, request, instance)
    return reply.result()
