"""Runs an actor's methods on the loop's thread, with the state of the actor's own thread."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import torch

from rankwise.comm.runtime.platform import own_device

# By the instance's id. Entries are never removed: an instance lives as long as its process.
_locks: dict[int, threading.Lock] = {}
_own_loops: dict[int, asyncio.AbstractEventLoop] = {}


class ActorContext:
    """Captures thread-local state, so it must be made on the thread of ordinary actor calls."""

    def __init__(self, instance: object) -> None:
        self._instance = instance
        # Shared by all graphs on this actor, and never held while waiting for a channel.
        self.lock = _locks.setdefault(id(instance), threading.Lock())
        self.variables = contextvars.copy_context()
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._default_device = torch.get_default_device()
        self._threads = torch.get_num_threads()
        uses_cuda = torch.cuda.is_initialized()
        self._cuda_stream = torch.cuda.current_stream(own_device()) if uses_cuda else None
        self._event_loop: asyncio.AbstractEventLoop | None = None
        with contextlib.suppress(RuntimeError):
            self._event_loop = asyncio.get_running_loop()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            if self._inference:
                modes.enter_context(torch.inference_mode())
            if self._default_device.type != "cpu":
                modes.enter_context(self._default_device)
            if self._cuda_stream is not None:
                torch.cuda.set_device(self._cuda_stream.device)
                torch.cuda.set_stream(self._cuda_stream)
            torch.set_grad_enabled(self._grad)
            if torch.get_num_threads() != self._threads:
                torch.set_num_threads(self._threads)
            yield

    def record_stream(self, values: list[Any]) -> list[Any]:
        """Makes tensors that were allocated on another CUDA stream safe to use on the actor's."""
        if self._cuda_stream is not None:
            for value in values:
                if isinstance(value, torch.Tensor) and value.device == self._cuda_stream.device:
                    value.record_stream(self._cuda_stream)
        return values

    def method(self, name: str) -> Callable[..., Any]:
        method: Callable[..., Any] | None = getattr(self._instance, name, None)
        if not callable(method):
            raise AttributeError(f"{type(self._instance).__name__} has no method {name!r}")
        # A plain decorator around an async method returns a coroutine too.
        if any(map(inspect.iscoroutinefunction, (method, inspect.unwrap(method)))):
            return lambda *args, **kwargs: self._await(method(*args, **kwargs))
        return method

    def _await(self, result: Any) -> Any:
        """Uses the actor's event loop if it has one, since its asyncio objects are bound to it."""
        if not inspect.iscoroutine(result):
            return result
        if self._event_loop is not None:
            outcome = asyncio.run_coroutine_threadsafe(_outcome(result), self._event_loop).result()
        else:
            if id(self._instance) not in _own_loops:
                _own_loops[id(self._instance)] = asyncio.new_event_loop()
            outcome = _own_loops[id(self._instance)].run_until_complete(_outcome(result))
        value, error = outcome
        if error is not None:
            raise error
        return value


async def _outcome(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    """Returns the error, since a task's SystemExit or KeyboardInterrupt would stop the loop."""
    try:
        return await coroutine, None
    except BaseException as error:
        return None, error
