"""Handing a job with GPU tensors to another thread, whose current streams are not the caller's."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from rankwise.comm.runtime.platform import Gpu

T = TypeVar("T")


def gpus_of(tensors: Sequence[Tensor]) -> list[Gpu]:
    if not (tensors and torch.cuda.is_initialized()):
        return []
    gpus = map(Gpu, range(torch.cuda.device_count()))
    return [gpu for gpu in gpus if any(map(gpu.holds, tensors))]


def on_current_streams(job: Callable[..., T], gpus: list[Gpu]) -> Callable[..., T]:
    """Wraps `job` to use the caller's current streams. For a caller that blocks until it ends."""
    if not gpus:
        return job
    streams = [gpu.stream() for gpu in gpus]

    def run(*args: object) -> T:
        with _using(streams):
            return job(*args)

    return run


def after_queued_work(job: Callable[..., T], gpus: list[Gpu]) -> Callable[..., T]:
    """Wraps `job` to start after the work queued so far, and return once the GPU finishes it."""
    if not gpus:
        return job
    events = [gpu.stream().record_event() for gpu in gpus]

    def run(*args: object) -> T:
        with contextlib.ExitStack() as borrowed:
            # On the default stream, a copy would wait for all that the caller queues later, too.
            streams = [borrowed.enter_context(gpu.own_stream()) for gpu in gpus]
            for stream, event in zip(streams, events, strict=True):
                stream.wait_event(event)
            with _using(streams):
                result = job(*args)
            for stream in streams:
                stream.synchronize()
        return result

    return run


def _using(streams: list[torch.cuda.Stream]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for stream in streams:
        stack.enter_context(torch.cuda.stream(stream))
    return stack
