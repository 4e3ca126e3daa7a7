"""Giving `LLM`'s engine new weights from this process: a push with one rank, and no HTTP."""

import queue
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rankwise.comm import ClosedError, PeerLostError
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.resharding import (
    BoxedTensor,
    ChunkSender,
    Done,
    ModelOrState,
    Payload,
    UpdateRequest,
    held_shards,
    is_peft,
    payload_of,
)
from rankwise.comm.runtime.threads import start_call, wait_for_futures
from rankwise.serve._errors import reason_of
from rankwise.serve._frontend.pushed_adapters import PushedAdapters
from rankwise.serve._frontend.service import Service
from rankwise.serve._weight_update.adapter_update import check_adapter
from rankwise.serve._weight_update.protocol import AbortPush, PushEvent, StartPush
from rankwise.serve._weight_update.validation import validate_update

# How long an interrupt is delayed, so that the update is called off before it is raised.
_ABORT_SECONDS = 1.0

_Events = queue.SimpleQueue[PushEvent | AbortPush | Exception]


class WeightUpdater:
    def __init__(self, service: Service, model_name: str) -> None:
        self._service, self._model_name = service, model_name
        self._adapters = PushedAdapters(service, [model_name])
        self._lock = threading.Lock()  # one update at a time

    def run(self, model: ModelOrState, partial: bool, adapter: str | None) -> str:
        if adapter is None and self._service.own_adapter is not None and is_peft(model):
            adapter = self._model_name
        payload = payload_of(model, partial, adapter)
        # On this thread, since gathering takes part in the caller's collectives.
        state = {name: _gathered(tensor) for name, tensor in payload.state.items()}
        # The rest is on another, where no interrupt can leave a lock held or a push open.
        events, future = _Events(), None
        abort = AbortPush(Failure("broken", "the update was interrupted"))
        try:
            future = start_call("rankwise-llm-update", self._update, state, payload, events)
            return future.result()
        except BaseException:
            events.put(abort)
            if future is not None:
                wait_for_futures([future], _ABORT_SECONDS)
            raise

    def _update(self, state: Mapping[str, Tensor], payload: Payload, events: _Events) -> str:
        client, held = self._service.engine_client, held_shards(state)
        shards = [shard for shard, _ in held]
        kind = payload.partial, payload.merged, payload.adapter
        requests = [UpdateRequest("", 0, 1, 1, Place.here(), shards, *kind)]
        with self._lock:
            client.on_push = events.put
            if client.failure is not None:
                raise client.failure.error()
            if payload.adapter is None:
                command = validate_update(requests, self._service.weights)
                return self._push(command, [(x.box, tensor) for x, tensor in held], events)
            check_adapter(requests, self._adapters)
            copies = {x.name: tensor.to("cpu", torch.float32, copy=True) for x, tensor in held}
            if not events.empty():  # training may have gone on during the copying
                raise ClosedError("the update was called off")
            return self._adapters.load(payload.adapter, copies)

    def _push(self, command: StartPush, held: list[BoxedTensor], events: _Events) -> str:
        """Returns only once the engine is done with this push, so that the next may start."""
        send, sender = self._service.engine_client.send, None
        send(command)
        try:
            while not isinstance(event := _next_event(events, sender), Done):
                if isinstance(event, Failure):  # perhaps only an echo of the sender's
                    raise (_failure_of(sender, PAUSE_SECONDS) or event).error()
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, AbortPush):
                    send(event)
                elif event is not None:
                    sender = ChunkSender(held, event[0])
        finally:
            if sender is not None:
                sender.close()
        return event.version


def _next_event(
    events: _Events, sender: ChunkSender | None
) -> PushEvent | AbortPush | Exception | None:
    try:
        return events.get(timeout=PAUSE_SECONDS)
    except queue.Empty:
        failure = _failure_of(sender)
        return AbortPush(failure) if failure else None


def _failure_of(sender: ChunkSender | None, seconds: float = 0.0) -> Failure | None:
    try:
        if sender is not None:
            sender.check(seconds)
    except (PeerLostError, ClosedError):
        pass  # a worker is gone, or has failed the push; the engine says which
    except Exception as error:
        return Failure("broken", f"the weights can't be sent: {reason_of(error)}")
    return None


def _gathered(tensor: Any) -> Tensor:
    """A DTensor's whole, in host memory, so that a GPU holds only one at a time."""
    whole: Tensor = tensor.detach()
    return tensor.detach().full_tensor().cpu() if hasattr(tensor, "full_tensor") else whole
