"""Tagged messages, which may be received in any order and from any rank.

A communicator's messages come in order, so each has a header here. While a receive is open, a
thread for each possible sender reads that rank's messages, and keeps those that nobody has asked
for yet. A receive belongs to the thread that takes it out of `_open`, so there is no lock.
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
from rankwise.comm._collectives.control.watch import Absence, News, judge
from rankwise.comm._collectives.torch.errors import ClosedError, for_torch
from rankwise.comm._collectives.torch.executor import Executor
from rankwise.comm._collectives.torch.outcome import Outcome
from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.tensors import DTYPES
from rankwise.comm.runtime.threads import SerialExecutors

# Whose a message is (0 for the user's), and its tag.
Label = tuple[int, int]

# While messages are kept, a new receive may be for one of them, and must not wait for long.
_SHORT_PAUSE_SECONDS = 0.002


class Receive(Outcome):
    def __init__(self, tensor: Tensor, peer: int | None, label: Label) -> None:
        super().__init__()
        self.tensor, self.peer, self.label = tensor, peer, label
        self.call = Call(calls.RECV, tensor.numel(), dtype_code(tensor))
        self.source = -1 if peer is None else peer
        self.awaited_since: float | None = None

    def start_deadline(self) -> None:
        """A receive that nobody waits for may stay open for ever, as one for a stop signal does."""
        if self.awaited_since is None:
            self.awaited_since = now()


class Mailbox:
    def __init__(self, executor: Executor) -> None:
        self._executor, self._comm = executor, executor.comm
        self.watch = executor.watch
        transport: Any = self._comm._transport
        self._has_message: Callable[[int, float], bool] = transport.has_message
        self.rank = self._comm.rank
        self.peers = [peer for peer in range(self._comm.world_size) if peer != self.rank]
        self._senders, self._readers = SerialExecutors(), SerialExecutors()
        self._open: dict[Receive, bool] = {}  # oldest first
        self._kept: dict[int, dict[Label, deque[Tensor]]] = {peer: {} for peer in self.peers}
        self._woken: set[int] = set()
        self._left: set[int] = set()  # peers that have left, and whose messages are all read
        self._is_stopped = False

    def send(self, tensor: Tensor, peer: int, label: Label) -> Outcome:
        peer, outcome = self._comm._check_peer(peer), Outcome()
        header = torch.tensor([*label, dtype_code(tensor), tensor.numel()], device="cpu")
        job = self._comm.for_background(
            lambda: [self._comm.send(each, peer) for each in (header, tensor)]
        )

        def send() -> None:
            try:
                job()
            except BaseException as error:
                outcome.finish(self._executor.fail(error))
            else:
                outcome.finish()

        try:
            self.watch.check_open()
            self._senders.submit(f"torch-send-{peer}", send)
            return outcome
        except BaseException as error:
            raise self._executor.fail(error) from None

    def receive(self, tensor: Tensor, peer: int | None, label: Label) -> Receive:
        senders = self.peers if peer is None else [self._comm._check_peer(peer)]
        if not senders:
            raise ValueError("a group of one rank has no other to receive from")
        check_writable(tensor)
        receive = Receive(tensor, peer, label)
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

    def _open_to(self, peer: int) -> list[Receive]:
        return [receive for receive in self._open.copy() if receive.peer in (peer, None)]

    def _serve(self, peer: int) -> None:
        self._woken.discard(peer)
        kept = self._kept[peer]
        try:
            while self._deliver_kept(peer):
                if self._has_message(peer, _SHORT_PAUSE_SECONDS if kept else PAUSE_SECONDS):
                    self._read(peer)
                elif self._is_stopped:
                    closed = ClosedError(f"rank {self.rank}'s process group was destroyed")
                    self._refuse(self._open_to(peer), closed)
                else:
                    self._look_around(peer)
        except BaseException as error:
            failure = self._executor.fail(error)
            self._refuse(self._open_to(peer), failure)

    def _deliver_kept(self, peer: int) -> bool:
        """Returns whether a receive may still wait for `peer`."""
        kept, receives = self._kept[peer], self._open_to(peer)
        for receive in receives if kept else ():
            if receive.label in kept and self._open.pop(receive, False):
                message = kept[receive.label].popleft()
                if not kept[receive.label]:
                    del kept[receive.label]
                sent = Call(calls.SEND, message.numel(), dtype_code(message))
                self._deliver(receive, peer, sent, functools.partial(_copy, message))
        return any(receive in self._open for receive in receives)

    def _read(self, peer: int) -> None:
        def read_into(tensor: Tensor) -> Tensor:
            self._comm.recv(tensor.shape, tensor.dtype, peer, lambda *_: tensor)
            return tensor

        owner, tag, dtype, count = read_into(torch.empty(4, dtype=torch.int64)).tolist()
        label, kept = (owner, tag), self._kept[peer]
        for receive in self._open_to(peer) if label not in kept else ():
            if receive.label == label and self._open.pop(receive, False):
                self._deliver(receive, peer, Call(calls.SEND, count, dtype), read_into)
                return
        message = read_into(torch.empty(count, dtype=DTYPES[dtype]))
        kept.setdefault(label, deque()).append(message)

    def _deliver(
        self, receive: Receive, peer: int, sent: Call, fill: Callable[[Tensor], object]
    ) -> None:
        try:
            calls.check_received(peer, sent, self.rank, receive.call)
            fill(receive.tensor)
        except BaseException as error:
            receive.finish(self._executor.fail(error))
            raise
        receive.source = peer
        receive.finish()

    def _look_around(self, peer: int) -> None:
        """Ends the receives that wait for `peer` in vain."""
        self.watch.check_open()
        # In this order, so that what a rank sent before it left is seen.
        receives, news = self._open_to(peer), self.watch._news()
        if self._has_message(peer, 0.0):
            return
        if news.get(peer) is Absence.LEFT:
            self._left.add(peer)
        for receive in receives:
            senders = self.peers if receive.peer is None else [peer]
            if any(receive.label in self._kept[sender] for sender in senders):
                continue  # that sender's thread is about to deliver it
            if receive in self._open and (error := self._judge(receive, peer, news)):
                if receive.awaited_since is not None:
                    raise error
                self._refuse([receive], for_torch(error))

    def _judge(self, receive: Receive, peer: int, news: News) -> Exception | None:
        senders, since = [peer], receive.awaited_since
        if receive.peer is None:
            senders = [each for each in self.peers if each not in self._left] or self.peers
        error = judge(self.rank, receive.call, news, [peer], [peer] if peer in senders else [])
        if error is None and since is not None:
            self.watch._wait = (since, now())  # a trainer asks how long each rank has waited
            if now() - since >= self._executor.timeout:
                return self.watch.timed_out(receive.call, senders)
        return error

    def _refuse(self, receives: list[Receive], error: BaseException) -> None:
        for receive in receives:
            if self._open.pop(receive, False):
                receive.finish(error)


@torch.inference_mode()
def _copy(message: Tensor, tensor: Tensor) -> None:
    tensor.copy_(message.view(tensor.shape))
