"""Tagged messages, which may be received in any order and from any rank.

A communicator delivers in order and has no tags, so each message gets a header here. While a
receive is open, a thread for each possible sender reads that rank's messages, and buffers those
that match no receive yet. The thread that pops a receive from `_open` owns it, so there is no lock.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.calls import Call
from rankwise.comm._collectives.checks import check_writable, dtype_code
from rankwise.comm._collectives.control.watch import PeerExit, PeerStatuses, peer_error
from rankwise.comm._collectives.torch.errors import TorchClosedError, for_torch
from rankwise.comm._collectives.torch.executor import CollectiveExecutor
from rankwise.comm._collectives.torch.outcome import Outcome
from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.tensors import DTYPES
from rankwise.comm.runtime.threads import SerialExecutors

# A message's namespace (0 for the user, 1 for `monitored_barrier`), and its tag.
MessageTag = tuple[int, int]

# While messages are buffered, poll often: a new receive may match one of them.
_SHORT_PAUSE_SECONDS = 0.002


class RecvRequest(Outcome):
    def __init__(self, tensor: Tensor, peer: int | None, label: MessageTag) -> None:
        super().__init__()
        self.tensor, self.peer, self.label = tensor, peer, label
        self.call = Call(calls.RECV, tensor.numel(), dtype_code(tensor))
        self.source = -1 if peer is None else peer
        self.awaited_since: float | None = None

    def start_deadline(self) -> None:
        """Called at the first wait. Until then a receive may stay open, as for a stop signal."""
        if self.awaited_since is None:
            self.awaited_since = now()


class Mailbox:
    def __init__(self, executor: CollectiveExecutor) -> None:
        self._executor, self._comm = executor, executor.comm
        self.watch = executor.watch
        transport: Any = self._comm._transport
        self._has_message: Callable[[int, float], bool] = transport.has_message
        self.rank = self._comm.rank
        self.peers = [peer for peer in range(self._comm.world_size) if peer != self.rank]
        self._senders, self._readers = SerialExecutors(), SerialExecutors()
        self._open: dict[RecvRequest, bool] = {}  # oldest first
        self._buffered: dict[int, dict[MessageTag, deque[Tensor]]] = {
            peer: {} for peer in self.peers
        }
        self._woken: set[int] = set()
        self._left: set[int] = set()  # peers that have left, and whose messages are all read
        self._is_stopped = False

    def send(self, tensor: Tensor, peer: int, label: MessageTag) -> Outcome:
        peer, outcome = self._comm._check_peer(peer), Outcome()
        header = torch.tensor([*label, dtype_code(tensor), tensor.numel()], device="cpu")
        job = self._comm.for_background(
            lambda: [self._comm.send(each, peer) for each in (header, tensor)]
        )

        try:
            self.watch.check_open()
            self._senders.submit(f"torch-send-{peer}", self._executor.settle, outcome, job)
            return outcome
        except BaseException as error:
            raise self._executor.fail(error) from None

    def receive(self, tensor: Tensor, peer: int | None, label: MessageTag) -> RecvRequest:
        senders = self.peers if peer is None else [self._comm._check_peer(peer)]
        if not senders:
            raise ValueError("a group of one rank has no other to receive from")
        check_writable(tensor)
        receive = RecvRequest(tensor, peer, label)
        if tensor.is_cuda:  # the readers write on a stream of their own
            torch.cuda.current_stream(tensor.device).synchronize()
        try:
            self.watch.check_open()
            self._open[receive] = True
            for sender in senders:
                if sender not in self._woken:
                    self._woken.add(sender)
                    self._readers.submit(f"torch-recv-{sender}", self._serve, sender)
            return receive
        except BaseException as error:
            raise self._executor.fail(error) from None

    def drain(self) -> None:
        self._senders.drain()

    def stop(self, wait_seconds: float) -> None:
        self._is_stopped = True
        self._senders.stop(wait_seconds)
        self._readers.stop(wait_seconds)

    def _open_to(self, peer: int) -> list[RecvRequest]:
        return [receive for receive in self._open.copy() if receive.peer in (peer, None)]

    def _serve(self, peer: int) -> None:
        self._woken.discard(peer)
        buffered = self._buffered[peer]
        try:
            while self._deliver_buffered(peer):
                if self._has_message(peer, _SHORT_PAUSE_SECONDS if buffered else PAUSE_SECONDS):
                    self._read(peer)
                elif self._is_stopped:
                    closed = TorchClosedError(f"rank {self.rank}'s process group was destroyed")
                    self._fail_receives(self._open_to(peer), closed)
                else:
                    self._check_peer_health(peer)
        except BaseException as error:
            failure = self._executor.fail(error)
            self._fail_receives(self._open_to(peer), failure)

    def _deliver_buffered(self, peer: int) -> bool:
        """Returns whether a receive may still wait for `peer`."""
        buffered, receives = self._buffered[peer], self._open_to(peer)
        for receive in receives if buffered else ():
            if receive.label in buffered and self._open.pop(receive, False):
                message = buffered[receive.label].popleft()
                if not buffered[receive.label]:
                    del buffered[receive.label]
                sent = Call(calls.SEND, message.numel(), dtype_code(message))
                self._deliver(receive, peer, sent, functools.partial(_copy, message))
        return any(receive in self._open for receive in receives)

    def _read(self, peer: int) -> None:
        def read_into(tensor: Tensor) -> Tensor:
            self._comm.recv(tensor.shape, tensor.dtype, peer, lambda *_: tensor)
            return tensor

        owner, tag, dtype, count = read_into(torch.empty(4, dtype=torch.int64)).tolist()
        label, buffered = (owner, tag), self._buffered[peer]
        for receive in self._open_to(peer) if label not in buffered else ():
            if receive.label == label and self._open.pop(receive, False):
                self._deliver(receive, peer, Call(calls.SEND, count, dtype), read_into)
                return
        message = read_into(torch.empty(count, dtype=DTYPES[dtype]))
        buffered.setdefault(label, deque()).append(message)

    def _deliver(
        self, receive: RecvRequest, peer: int, sent: Call, fill: Callable[[Tensor], object]
    ) -> None:
        try:
            calls.check_received(peer, sent, self.rank, receive.call)
            fill(receive.tensor)
        except BaseException as error:
            receive.finish(self._executor.fail(error))
            raise
        receive.source = peer
        receive.finish()

    def _check_peer_health(self, peer: int) -> None:
        """Fails the receives that `peer` can no longer satisfy, or that have timed out."""
        self.watch.check_open()
        # In this order, so that what a rank sent before it left is seen.
        receives, statuses = self._open_to(peer), self.watch.peer_statuses()
        if self._has_message(peer, 0.0):
            return
        if statuses.get(peer) is PeerExit.LEFT:
            self._left.add(peer)
        for receive in receives:
            senders = self.peers if receive.peer is None else [peer]
            if any(receive.label in self._buffered[sender] for sender in senders):
                continue  # that sender's thread is about to deliver it
            if receive in self._open and (error := self._receive_error(receive, peer, statuses)):
                if receive.awaited_since is not None:
                    raise error
                self._fail_receives([receive], for_torch(error))

    def _receive_error(
        self, receive: RecvRequest, peer: int, statuses: PeerStatuses
    ) -> Exception | None:
        senders, since = [peer], receive.awaited_since
        if receive.peer is None:
            senders = [each for each in self.peers if each not in self._left] or self.peers
        error = peer_error(
            self.rank, receive.call, statuses, [peer], [peer] if peer in senders else []
        )
        if error is None and since is not None:
            self.watch._wait = (since, now())  # a trainer asks how long each rank has waited
            if now() - since >= self._executor.timeout:
                return self.watch.timed_out(receive.call, senders)
        return error

    def _fail_receives(self, receives: list[RecvRequest], error: BaseException) -> None:
        for receive in receives:
            if self._open.pop(receive, False):
                receive.finish(error)


@torch.inference_mode()
def _copy(message: Tensor, tensor: Tensor) -> None:
    tensor.copy_(message.view(tensor.shape))
