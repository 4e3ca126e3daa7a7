"""Sending an execution's inputs: to all of their actors or, after an interrupt, perhaps to none.

See `interrupts` for the rules that this code follows.
"""

import contextlib
import queue
from typing import Any

from rankwise.comm import ClosedError, PeerLostError, RankwiseError
from rankwise.comm.runtime.channels import Frames, Writer, encode, snapshot
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.dag._driver.inputs import Inputs, Messages
from rankwise.dag._driver.interrupts import new_lock, reentered
from rankwise.dag._driver.monitor import TORN_DOWN, Monitor
from rankwise.dag._driver.results import Collector, ResultRef
from rankwise.dag._driver.turns import Turn
from rankwise.dag._planning.model import Plan
from rankwise.dag._protocol import EXECUTION

_Reply = queue.SimpleQueue[Exception | None]


class Submitter:
    def __init__(
        self, plan: Plan, monitor: Monitor, collector: Collector, max_unread_bytes: int
    ) -> None:
        self._monitor, self._collector = monitor, collector
        self._max_unread_bytes = max_unread_bytes
        edges = [edge for edge in plan._edges if edge.source is None]
        self._inputs = Inputs(edges)
        on_nccl = [a for group in plan.groups if group.backend == "nccl" for a in group.actors]
        self._turn = Turn(on_nccl, collector) if on_nccl else contextlib.nullcontext()
        # Neither ZeroMQ's calls nor taking turns can bear an interrupt, so the sender does those.
        self._is_relayed = bool(on_nccl) or "zmq" in [edge.transport for edge in edges]
        self._lock = new_lock()
        # The execution being sent, the index of the message that is, and its writer's position.
        self._progress: tuple[ResultRef, Messages, int, int] | None = None

    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ResultRef:
        messages, monitor = self._inputs.messages(args, kwargs), self._monitor
        if monitor.is_torn_down:
            raise ClosedError(TORN_DOWN)
        if size := monitor.unread.size_if_over(self._max_unread_bytes):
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
            ref._is_withdrawn = True
            if self._is_relayed or self._progress is not None:
                # The rest goes out later, when the caller may have changed its tensors.
                for frames in {id(frames): frames for frames, _ in messages}.values():
                    frames[:-1] = snapshot(frames[:-1])
                monitor.sender.post(self._submit_in_turn, None, [], queue.SimpleQueue())
            raise
        return ref

    def _relay(self, ref: ResultRef, messages: Messages) -> None:
        reply: _Reply = queue.SimpleQueue()
        self._monitor.sender.post(self._submit_in_turn, ref, messages, reply)
        while self._monitor.failure is None:  # after which the sender may have ended
            try:
                error = reply.get(timeout=PAUSE_SECONDS)
            except queue.Empty:
                continue
            if error is not None:
                raise error
            return

    def _submit_in_turn(self, ref: ResultRef | None, messages: Messages, reply: _Reply) -> None:
        try:
            with self._turn:
                self._submit(ref, messages)
        except Exception as error:
            reply.put(error)
        else:
            reply.put(None)

    def _submit(self, ref: ResultRef | None, messages: Messages) -> None:
        """First finishes the execution that was interrupted, if one was."""
        lock = self._lock
        if lock._is_owned():
            raise reentered()
        try:
            lock.acquire()
            if self._progress is not None:
                self._resume(*self._progress)
            if ref is not None and not ref._is_withdrawn:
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

    def _resume(self, ref: ResultRef, messages: Messages, index: int, position: int) -> None:
        writers = self._monitor.writers
        if self._monitor.failure is None:
            index += writers[messages[index][1]].position() != position
            if index:
                self._send(ref, messages, index)
        self._progress = None

    def _send(self, ref: ResultRef, messages: Messages, index: int) -> None:
        """If the graph has failed it sends no more, and `ref` finds that out when it is read."""
        monitor, collector = self._monitor, self._collector
        writers, count = monitor.writers, len(messages)
        while index < count and monitor.failure is None:
            frames, port = messages[index]
            frames[-1], writer = ref._tag, writers[port]
            self._progress = ref, messages, index, writer.position()
            try:
                if writer.put(frames, 0.0) or self._put_after_pause(writer, frames):
                    index += 1
                elif ref._is_withdrawn and not index:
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
                collector.hand_over(ref)
        self._progress = None

    def _put_after_pause(self, writer: Writer, frames: Frames) -> bool:
        # Actors can't take input while their results have nowhere to go.
        return not self._collector.make_room() and writer.put(frames, PAUSE_SECONDS)
