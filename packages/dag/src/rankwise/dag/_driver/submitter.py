"""Sending an execution's inputs. An interrupted send reaches all actors or none, never some.

See `interrupts` for the rules that this code follows.
"""

import queue
from contextlib import nullcontext
from typing import Any

from rankwise.comm import ClosedError, PeerLostError, RankwiseError
from rankwise.comm.runtime.channels import Frames, Writer, encode, snapshot
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.dag._driver.inputs import InputEncoder, InputMessages
from rankwise.dag._driver.interrupts import new_lock, reentrancy_error
from rankwise.dag._driver.monitor import TORN_DOWN, Monitor
from rankwise.dag._driver.nccl_lock import NcclSubmitLock
from rankwise.dag._driver.results import Collector, ResultRef
from rankwise.dag._planning.plan import Plan
from rankwise.dag._protocol import EXECUTION

_Reply = queue.SimpleQueue[Exception | None]


class Submitter:
    def __init__(
        self, plan: Plan, monitor: Monitor, collector: Collector, max_unread_bytes: int
    ) -> None:
        self._monitor, self._collector = monitor, collector
        self._max_unread_bytes = max_unread_bytes
        edges = [edge for edge in plan._edges if edge.source is None]
        self._inputs = InputEncoder(edges)
        on_nccl = [a for group in plan.groups if group.backend == "nccl" for a in group.actors]
        self._nccl_lock = NcclSubmitLock(on_nccl, collector) if on_nccl else nullcontext()
        # ZeroMQ's calls and the NCCL lock aren't safe to interrupt, so the sender thread uses them.
        self._is_relayed = bool(on_nccl) or "zmq" in [edge.transport for edge in edges]
        self._lock = new_lock()
        # The execution being sent, its messages, the current one's index and its writer's position.
        self._progress: tuple[ResultRef, InputMessages, int, int] | None = None

    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ResultRef:
        messages, monitor = self._inputs.encode(args, kwargs), self._monitor
        if monitor.is_torn_down:
            raise ClosedError(TORN_DOWN)
        if size := monitor.buffered.size_if_over(self._max_unread_bytes):
            raise RankwiseError(
                f"unread results take {size:,} bytes, over the limit of "
                f"{self._max_unread_bytes:,}; get() or drop some, or raise max_unread_bytes"
            )
        ref = ResultRef(self._collector)
        try:
            if self._is_relayed:
                self._relay(ref, messages)
            else:
                self._submit(ref, messages)
        except BaseException:
            ref._is_cancelled = True
            if self._is_relayed or self._progress is not None:
                # The rest goes out later, when the caller may have changed its tensors.
                for frames in {id(frames): frames for frames, _ in messages}.values():
                    frames[:-1] = snapshot(frames[:-1])
                monitor.sender.post(self._run_relayed, None, [], queue.SimpleQueue())
            raise
        return ref

    def _relay(self, ref: ResultRef, messages: InputMessages) -> None:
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

    def _run_relayed(self, ref: ResultRef | None, messages: InputMessages, reply: _Reply) -> None:
        try:
            with self._nccl_lock:
                self._submit(ref, messages)
        except Exception as error:
            reply.put(error)
        else:
            reply.put(None)

    def _submit(self, ref: ResultRef | None, messages: InputMessages) -> None:
        """Finishes sending any interrupted execution, and then sends `ref`'s, if given."""
        lock = self._lock
        if lock._is_owned():
            raise reentrancy_error()
        try:
            lock.acquire()
            if self._progress is not None:
                self._resume(*self._progress)
            if ref is not None and not ref._is_cancelled:
                ref._number = number = self._monitor.submitted
                ref._tag = EXECUTION.pack(number)
                self._send(ref, messages, 0)
            lock.release()
        except BaseException:
            try:  # noqa: SIM105 (a second interrupt could land in `suppress`)
                lock.release()
            except RuntimeError:  # it was not taken
                pass
            raise

    def _resume(self, ref: ResultRef, messages: InputMessages, index: int, position: int) -> None:
        writers = self._monitor.writers
        if self._monitor.failure is None:
            index += writers[messages[index][1]].position() != position
            if index:
                self._send(ref, messages, index)
        self._progress = None

    def _send(self, ref: ResultRef, messages: InputMessages, index: int) -> None:
        """Sends the messages from `index` on. If the graph fails, stops and lets `get` raise."""
        monitor, collector = self._monitor, self._collector
        writers, count = monitor.writers, len(messages)
        while index < count and monitor.failure is None:
            frames, port = messages[index]
            frames[-1], writer = ref._tag, writers[port]
            self._progress = ref, messages, index, writer.position()
            try:
                if writer.put(frames, 0.0) or self._put_after_pause(writer, frames):
                    index += 1
                elif ref._is_cancelled and not index:
                    break
            except (ClosedError, PeerLostError) as symptom:
                monitor.report(symptom)
            except (RankwiseError, MemoryError) as error:  # there is no room for this value
                messages[index] = [*encode(Failure.of(error, "the driver")), b""], port
                raise
        if index == count:
            collector.pending.append(ref)
            monitor.submitted = ref._number + 1
            if collector.is_remote:
                collector.delegate(ref)
        self._progress = None

    def _put_after_pause(self, writer: Writer, frames: Frames) -> bool:
        # Actors can't take input while their results have nowhere to go.
        return not self._collector.drain() and writer.put(frames, PAUSE_SECONDS)
