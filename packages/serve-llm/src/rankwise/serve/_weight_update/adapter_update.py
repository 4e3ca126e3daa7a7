"""Receiving a pushed LoRA adapter. It goes to the frontend, as one that is read from disk does."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from rankwise.comm import SetupError
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import free_memory
from rankwise.comm.runtime.resharding import AdapterMetadata, Done, Part, UpdateRequest
from rankwise.comm.runtime.threads import start_call
from rankwise.serve._models.loaders.checkpoint import Header
from rankwise.serve._weight_update.frontend_receiver import open_receiver
from rankwise.serve._weight_update.protocol import PushEvent, StartPush
from rankwise.serve._weight_update.validation import shard_problem


class AdapterLoader(Protocol):
    """Each method raises a SetupError if it refuses."""

    def check_merged(self) -> None: ...

    def check(self, adapter: AdapterMetadata) -> object: ...

    def load(self, adapter: AdapterMetadata, tensors: Mapping[str, Tensor]) -> str: ...


def check_adapter(requests: Sequence[UpdateRequest], loader: AdapterLoader) -> None:
    """All that can be known before the tensors are here."""
    assert requests[0].adapter is not None
    loader.check(requests[0].adapter)
    if problem := shard_problem(requests, str, _mismatch):
        raise SetupError(f"the pushed adapter {problem}")


def _mismatch(headers: Mapping[str, Header]) -> str | None:
    for name, (shape, dtype) in headers.items():
        if min(shape, default=0) < 1 or "float" not in dtype:
            return f"has {name:.200} as {shape} of {dtype}, which is no matrix of floats"
    # The frontend's copy and the engine's.
    needed = 2 * torch.float32.itemsize * sum(math.prod(shape) for shape, _ in headers.values())
    if needed > (free := free_memory()):
        return f"needs {needed:,} bytes, and the server's host has {free:,}; free some memory"
    return None


class AdapterUpdate:
    """Runs on a thread of its own, and tells `on_event` what the engine tells of new weights."""

    def __init__(
        self,
        requests: Sequence[UpdateRequest],
        loader: AdapterLoader,
        silence_seconds: float,
        on_event: Callable[[PushEvent], None],
    ) -> None:
        self._requests, self._loader = requests, loader
        self._silence_seconds, self._on_event = silence_seconds, on_event
        self._abort_reason: Failure | None = None
        start_call("rankwise-adapter-update", self._run)

    def abort(self, reason: Failure) -> None:
        """Has no effect once the adapter has arrived."""
        self._abort_reason = self._abort_reason or reason

    def _run(self) -> None:
        try:
            outcome = self._receive()
        except Exception as error:
            outcome = Failure("refused" if isinstance(error, SetupError) else "broken", str(error))
        self._on_event(outcome)

    def _receive(self) -> Done | Failure:
        requests = self._requests
        shapes = {shard.name: shard.shape for each in requests for shard in each.shards}
        tensors = {name: torch.empty(shape, dtype=torch.float32) for name, shape in shapes.items()}
        wanted = [Part(name, tuple((0, size) for size in shape)) for name, shape in shapes.items()]
        held = [[Part(shard.name, shard.box) for shard in each.shards] for each in requests]
        push = StartPush([each.place for each in requests], held)
        targets = [(part.box, tensors[part.name]) for part in wanted]
        receiver, routes = open_receiver(push, wanted, targets, "float32", self._silence_seconds)
        with contextlib.closing(receiver):
            self._on_event(routes)
            while not (self._abort_reason or receiver.is_complete(PAUSE_SECONDS)):
                pass
        assert requests[0].adapter is not None
        return self._abort_reason or Done(self._loader.load(requests[0].adapter, tensors))
