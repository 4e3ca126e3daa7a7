"""Compares the ranks' calls on the host, then queues them on torch's current stream.

NCCL runs a communicator's calls one after another, whatever their streams. So that a send and a
receive needn't wait for each other or for a collective, each (sender, receiver) pair has an NCCL
communicator of its own, made at its first send. A send is queued only once its receive is, since a
waiting kernel would block anything that synchronises the device.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.backends.nccl import library
from rankwise.comm._collectives.backends.nccl.handle import NcclHandle
from rankwise.comm._collectives.backends.nccl.ops import NcclOps
from rankwise.comm._collectives.backends.nccl.pending import PendingCall
from rankwise.comm._collectives.backends.nccl.watchdog import NcclWatchdog
from rankwise.comm._collectives.calls import Call, PeerSlice
from rankwise.comm._collectives.control.agreement import Agreement
from rankwise.comm._collectives.control.plane import ControlPlane
from rankwise.comm._errors import CollectiveMismatchError
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import Gpu
from rankwise.comm.runtime.rendezvous import Rendezvous
from rankwise.comm.runtime.threads import start_call, wait_for_any

_CHECK_VARIABLE = "RANKWISE_NCCL_CHECK_CALLS"
_SENDER, _RECEIVER = 0, 1


class NcclTransport:
    def __init__(self, rendezvous: Rendezvous, gpu: Gpu) -> None:
        self._library, self._gpu = library.load(), gpu
        self.checks_calls = _checks_calls()
        self.holds_tensors = True
        rank, size = rendezvous.rank, rendezvous.world_size
        self._ops = NcclOps(self._library.nccl, gpu, rank, size)
        self._pairs: dict[tuple[int, int], NcclHandle] = {}  # by this rank's role, and the peer
        self.watch = ControlPlane(rendezvous)
        self._peers = list(self.watch.connections)
        self._agreement = Agreement(self.watch)
        self.watchdog = NcclWatchdog(self.watch, self._agreement, gpu)
        try:
            start, settings = Call(calls.CONNECT), [self._library.major, int(self.checks_calls)]
            _check_alike(self._agreement.on_collective(start, settings))
            ids = self._agreement.on_collective(start, [] if rank else self._library.new_id())
            self._world = self._connect(
                PendingCall(start, self._peers), lambda: self._join(size, ids[0], rank)
            )
        except BaseException as error:
            self.watch.end("failed to start", Failure.for_peers(error, rank))
            self.close()
            raise

    def collective(
        self, call: Call, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice] | None
    ) -> None:
        if call.kind == calls.BARRIER:
            self.synchronize()
            self._agreement.on_collective(call, [])
            return
        if self._is_checked():
            self._agreement.on_collective(call, [])
        if call.count:
            launch = (self._ops.collective, self._world, call, send, recv, slices)
            self._queue(PendingCall(call, self._peers, (send, recv)), *launch)

    def gather(self, kind: int, numbers: list[int]) -> list[list[int]]:
        return self._agreement.on_collective(Call(kind), numbers)

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        is_first = self._is_first(_SENDER, peer)
        if is_first or self._is_checked():
            unique_id = self._library.new_id() if is_first else []
            self._agreement.on_send(call, unique_id, peer)
            if is_first:
                self._pair_up(call, _SENDER, peer, unique_id)
        self._transfer(call, _SENDER, peer, tensor)

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None:
        is_first = self._is_first(_RECEIVER, peer)
        if is_first or self._is_checked():
            unique_id = self._agreement.on_recv(call, peer)
            self.watch.announce(call, [], peer)
            if is_first:
                self._pair_up(call, _RECEIVER, peer, unique_id)
        self._transfer(call, _RECEIVER, peer, tensor)

    def synchronize(self) -> None:
        """Waits for the current stream, on which a replayed graph may wait for any peer."""
        self._await_stream(self._peers)

    def finish(self) -> None:
        """Waits for the current stream. The watchdog already follows each call on it."""
        self._await_stream([])

    def _await_stream(self, peers: list[int]) -> None:
        pending = PendingCall(Call(calls.DEVICE_WAIT), peers)
        with self.watchdog.watching(pending):
            pending.end = self._gpu.stream().record_event()
        self.watchdog.await_one(pending)

    def close(self) -> None:
        self.watchdog.stop()
        self.watch.close()

    def _is_checked(self) -> bool:
        return self.checks_calls and not torch.cuda.is_current_stream_capturing()

    def _is_first(self, role: int, peer: int) -> bool:
        if (role, peer) not in self._pairs and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"the first transfer with rank {peer} connects the two, which a CUDA graph can't "
                "capture; run the code once before capturing it"
            )
        return (role, peer) not in self._pairs

    def _transfer(self, call: Call, role: int, peer: int, tensor: Tensor) -> None:
        if call.count:
            pending = PendingCall(call, [peer], [tensor])
            self._queue(pending, self._transfer_op(role), self._pairs[role, peer], tensor, 1 - role)

    def _transfer_op(self, role: int) -> Callable[..., None]:
        return self._ops.send if role == _SENDER else self._ops.recv

    def _queue(self, pending: PendingCall, launch: Callable[..., None], *args: Any) -> None:
        if torch.cuda.is_current_stream_capturing():
            self.watchdog.was_captured = True
            launch(*args)
            return
        if not self.holds_tensors:
            pending.tensors = ()
        with self.watchdog.watching(pending):
            launch(*args)
            pending.end = self._gpu.stream().record_event()

    def _pair_up(self, call: Call, role: int, peer: int, unique_id: list[int]) -> None:
        stream = self._gpu.stream()

        def connect() -> NcclHandle:
            handle = self._join(2, unique_id, role)
            # NCCL's first transfer blocks until the peer makes its own, so it is made here.
            with torch.cuda.stream(stream):
                byte = torch.empty(1, dtype=torch.uint8, device=self._gpu.device)
                self._transfer_op(role)(handle, byte, 1 - role)
            return handle

        self._pairs[role, peer] = self._connect(PendingCall(call, [peer]), connect)

    def _join(self, size: int, unique_id: list[int], rank: int) -> NcclHandle:
        self._gpu.adopt_thread()
        communicator = self._library.connect(size, unique_id, rank)
        return self.watchdog.adopt(NcclHandle(communicator, self._gpu, self.watch))

    def _connect(self, pending: PendingCall, connect: Callable[[], NcclHandle]) -> NcclHandle:
        """Runs `connect` on another thread, which is abandoned if a peer never joins."""
        future = start_call("rankwise-nccl-connect", connect)
        with self.watchdog.watching(pending):
            while not wait_for_any([future], PAUSE_SECONDS):
                self.watch.check_open()
            return future.result()


def _checks_calls() -> bool:
    text = os.environ.get(_CHECK_VARIABLE, "1")
    if text not in ("0", "1"):
        raise ValueError(f"{_CHECK_VARIABLE} must be 0 or 1, not {text!r}")
    return text == "1"


def _check_alike(settings: list[list[int]]) -> None:
    for rank, (major, checks) in enumerate(settings):
        if [major, checks] != settings[0]:
            raise CollectiveMismatchError(
                f"the ranks disagree: rank 0 has CuPy {settings[0][0]} and {_CHECK_VARIABLE}="
                f"{settings[0][1]}, and rank {rank} has {major} and {checks}. Make them the same"
            )
