"""Sending an execution's inputs. An interrupted send reaches all actors or none, never some.

See `interrupts` for the rules that this code follows.
"""

import queue
from contextlib import nullcontext
from typing import Any

from rankwise.comm import ClosedError, PeerLostError, RankwiseError
from rankwise.comm.runtime.channels import Frames, encode, snapshot
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.graphs import InputSender
from rankwise.dag._actor.failures import is_lack_of_room
from rankwise.dag._driver.inputs import InputEncoder
from rankwise.dag._driver.interrupts import new_lock, reentrancy_error
from rankwise.dag._driver.monitor import TORN_DOWN, Monitor
from rankwise.dag._driver.nccl_lock import NcclSubmitLock
from rankwise.dag._driver.results import Collector, ResultRef
from rankwise.dag._planning.plan import Plan

_Reply = queue.SimpleQueue[Exception | None]


class Submitter(InputSender):
    def __init__(
        self, plan: Plan, monitor: Monitor, collector: Collector, max_unread_bytes: int
    ) -> None:
        super().__init__(monitor, collector.pending, new_lock(), PAUSE_SECONDS)
        self._monitor, self._collector = monitor, collector
        self._max_unread_bytes = max_unread_bytes
        edges = [edge for edge in plan._edges if edge.source is None]
        self._inputs = InputEncoder(edges)
        on_nccl = [a for group in plan.groups if group.backend == "nccl" for a in group.actors]
        self._nccl_lock = NcclSubmitLock(on_nccl, collector) if on_nccl else nullcontext()
        # The NCCL lock isn't safe to interrupt, so the sender thread takes it.
        self._is_relayed = bool(on_nccl)
        self._has_remote_outputs = any(
            e.target is None and e.transport == "zmq" for e in plan._edges
        )
        if self._inputs.takes_one_value and not (self._is_relayed or self._has_remote_outputs):
            self.allow_plain(ResultRef, collector, monitor.buffered.sizes)

    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ResultRef:
        messages, monitor = self._inputs.encode(args, kwargs), self._monitor
        if monitor.is_torn_down:
            raise ClosedError(TORN_DOWN)
        if monitor.buffered.sizes and (
            size := monitor.buffered.size_if_over(self._max_unread_bytes)
        ):
            raise RankwiseError(
                f"unread results take {size:,} bytes, over the limit of "
                f"{self._max_unread_bytes:,}; get() or drop some, or raise max_unread_bytes"
            )
        ref = ResultRef(self._collector)
        try:
            if self._is_relayed:
                self._relay(ref, messages)
            else:
                self.send(ref, messages)
        except BaseException:
            ref._is_cancelled = True
            if self._is_relayed or self.unsent is not None:
                # The rest goes out later, when the caller may have changed its tensors.
                for frames in {id(frames): frames for frames in messages}.values():
                    frames[:] = snapshot(frames)
                monitor.sender.post(self._run_relayed, None, [], queue.SimpleQueue())
            raise
        # One result never blocks its writer. More are read ahead, so that far actors keep working.
        if self._has_remote_outputs and len(self._collector.pending) > 1:
            self._collector.delegate(ref)
        return ref

    def _relay(self, ref: ResultRef, messages: list[Frames]) -> None:
        reply: _Reply = queue.SimpleQueue()
        self._monitor.sender.post(self._run_relayed, ref, messages, reply)
        while self._monitor.failure is None:  # after which the sender may have ended
            try:
                error = reply.get(timeout=PAUSE_SECONDS)
            except queue.Empty:
                continue
            if error is not None:
                raise error
            return

    def _run_relayed(self, ref: ResultRef | None, messages: list[Frames], reply: _Reply) -> None:
        try:
            with self._nccl_lock:
                self.send(ref, messages)
        except Exception as error:
            reply.put(error)
        else:
            reply.put(None)

    def _reentered(self) -> Exception:
        return reentrancy_error()

    def _drain(self, seconds: float) -> bool:
        return self._collector.drain(seconds)

    def _put_failed(self, error: BaseException, messages: list[Frames], port: int) -> None:
        """If the graph has failed, returns, and lets `get` raise."""
        if isinstance(error, ClosedError | PeerLostError):
            self._monitor.report(error)
            return
        if is_lack_of_room(error):
            messages[port] = encode(Failure.of(error, "the driver"))
        raise error
