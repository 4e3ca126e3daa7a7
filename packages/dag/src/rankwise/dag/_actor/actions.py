"""Turns each step into an action: a closure over all that is the same in every execution.

An exception in a user's code or data becomes a `Failure`, which flows on like any value. An
exception that escapes an action means that the graph itself is broken.
"""

import collections
import functools
import operator
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rankwise.comm import ClosedError, PeerLostError, RankwiseError
from rankwise.comm.runtime.channels import Frames, Reader, TensorLayout, Writer, decode, encode
from rankwise.comm.runtime.collectives import ManagedCommunicator
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.dag._actor import tensor_edges
from rankwise.dag._actor.collectives import CollectiveRunner
from rankwise.dag._actor.context import ActorContext
from rankwise.dag._actor.failures import failure_of
from rankwise.dag._actor.tensor_edges import TensorSender
from rankwise.dag._graph.containers import unflatten
from rankwise.dag._planning import steps

Slots = list[Any]  # the last holds the execution's number, as a frame
Action = Callable[[Slots], None]
# Reads a communication step's inputs, and returns a job that may run on another thread.
PrepareJob = Callable[[Slots], Callable[[], list[Any]]]


class ActionBuilder:
    def __init__(
        self,
        name: str,
        context: ActorContext,
        readers: list[Reader],
        writers: list[tuple[Writer, bool]],
        communicators: list[ManagedCommunicator],
        check_stopped: Callable[[], None],
    ) -> None:
        self._name, self._context = name, context
        self._readers, self._writers, self._communicators = readers, writers, communicators
        self._check_stopped = check_stopped
        self._background: SerialExecutor | None = None
        self._in_flight = collections.deque[tuple[Future[list[Any]], tuple[int, ...]]]()

    def for_step(self, step: steps.ActorStep) -> Action:
        match step:
            case steps.Read():
                return self._read(step)
            case steps.Write():
                return self._write(step)
            case steps.Compute():
                return self._compute(step)
            case steps.Collective():
                runner = CollectiveRunner(step, self._communicators[step.group], self._name)
                return self._communicate(step, runner.prepare, step.group)
            case steps.Send():
                return self._communicate(step, self._send(step), step.targets[0][1])
            case steps.Receive():
                return self._communicate(step, self._receive(step), step.group)
            case steps.Join():
                return self._join

    def close(self) -> None:
        if self._background is not None:
            self._background.stop(wait_seconds=2.0)

    def _take(self, reader: Reader) -> list[bytearray]:
        while (frames := reader.take(PAUSE_SECONDS)) is None:
            self._check_stopped()
        return frames

    def _put(self, writer: Writer, frames: Frames) -> None:
        while not writer.put(frames, PAUSE_SECONDS):
            self._check_stopped()

    def _read(self, step: steps.Read) -> Action:
        reader, slot, take = self._readers[step.port], step.slot, self._take

        def read(slots: Slots) -> None:
            frames = reader.take(PAUSE_SECONDS) or take(reader)
            if frames.pop() != slots[-1]:
                raise RankwiseError(
                    f"{reader.peer.name} sent a value of another execution; compile again"
                )
            try:
                slots[slot] = decode(frames)
            except BaseException as error:
                slots[slot] = failure_of(error, self._name)

        return read

    def _write(self, step: steps.Write) -> Action:
        writers, slot, put = [self._writers[port] for port in step.ports], step.slot, self._put
        # An edge that carries no value is always its step's only edge.
        carries_value = writers[0][1]

        def write(slots: Slots) -> None:
            value = slots[slot]
            try:
                frames = encode(value if carries_value or type(value) is Failure else None)
            except BaseException as error:
                frames = encode(failure_of(error, self._name))
            frames.append(slots[-1])
            for writer, _ in writers:
                try:
                    if not writer.put(frames, PAUSE_SECONDS):
                        put(writer, frames)
                except (ClosedError, PeerLostError):
                    raise
                except (RankwiseError, MemoryError) as error:  # there is no room for this value
                    put(writer, [*encode(failure_of(error, self._name)), slots[-1]])

        return write

    def _compute(self, step: steps.Compute) -> Action:
        method, lock = self._context.method(step.method), self._context.lock
        args, kwargs, inputs, outputs = step.args, step.kwargs, step.inputs, step.outputs
        is_flat = not kwargs and all(type(argument) is int for argument in args)
        # Fast paths: after a context switch the caches are cold, so every bytecode counts.
        only: Any = args[0] if is_flat and len(args) == 1 else None
        pick: Any = operator.itemgetter(*args) if is_flat and len(args) > 1 else None
        origin, first = f"{self._name}, in {step.method}", outputs[0]

        def compute(slots: Slots) -> None:
            for slot in inputs:
                if type(slots[slot]) is Failure:
                    slots[first] = slots[slot]
                    return
            try:
                with lock:
                    if only is not None:
                        slots[first] = method(slots[only])
                    elif pick is not None:
                        slots[first] = method(*pick(slots))
                    else:
                        slots[first] = _call(method, step, slots)
            except BaseException as error:
                slots[first] = failure_of(error, origin)

        def compute_several(slots: Slots) -> None:
            compute(slots)
            _store(slots, outputs, _unpack(slots[first], len(outputs), origin))

        return compute if len(outputs) == 1 else compute_several

    def _communicate(self, step: steps.Communication, prepare: PrepareJob, group: int) -> Action:
        outputs = steps.slots_written(step)
        if not step.in_background:
            return lambda slots: _store(slots, outputs, prepare(slots)())
        self._background = background = self._background or SerialExecutor("rankwise-dag-comm")

        def run(job: Callable[[], list[Any]]) -> list[Any]:
            with self._context.entered():
                return self._context.record_stream(job())

        for_background = self._communicators[group].for_background
        return lambda slots: self._in_flight.append(
            (background.submit(run, for_background(prepare(slots))), outputs)
        )

    def _join(self, slots: Slots) -> None:
        future, outputs = self._in_flight.popleft()
        _store(slots, outputs, future.result())

    def _post(self, port: int, message: object) -> None:
        self._put(self._writers[port][0], encode(message))

    def _send(self, step: steps.Send) -> PrepareJob:
        senders = [
            TensorSender(functools.partial(self._post, port), self._communicators[group], rank)
            for port, group, rank in step.targets
        ]
        # Methods may change the tensors while they are being sent.
        needs_copies = step.in_background or any(sender.is_async for sender in senders)

        def prepare(slots: Slots) -> Callable[[], list[Any]]:
            try:
                pickled, tensors = tensor_edges.split(slots[step.slot])
                for sender in senders:
                    sender.check(tensors)
                layouts = [TensorLayout.of(tensor) for tensor in tensors]
                if needs_copies:
                    tensors = [tensor.detach().clone() for tensor in tensors]
            except BaseException as error:
                pickled, tensors = tensor_edges.split(failure_of(error, self._name))
                layouts = []

            def send() -> list[Any]:
                for sender in senders:
                    sender.send(pickled, layouts, tensors)
                return []

            return send

        return prepare

    def _receive(self, step: steps.Receive) -> PrepareJob:
        communicator = self._communicators[step.group]

        def receive() -> list[Any]:
            header = decode(self._take(self._readers[step.port]))
            tensors = tensor_edges.receive(header, communicator, step.rank)
            self._context.record_stream(tensors)
            try:
                return [tensor_edges.restore(header, tensors)]
            except BaseException as error:
                return [failure_of(error, self._name)]

        return lambda _: receive


def _call(method: Callable[..., Any], step: steps.Compute, slots: Slots) -> Any:
    named = {name: _fill(argument, slots) for name, argument in step.kwargs}
    return method(*[_fill(argument, slots) for argument in step.args], **named)


def _fill(argument: steps.Argument, slots: Slots) -> Any:
    if isinstance(argument, int):
        return slots[argument]
    return unflatten(argument.kind, argument.keys, [_fill(item, slots) for item in argument.items])


def _store(slots: Slots, outputs: tuple[int, ...], values: list[Any]) -> None:
    for slot, value in zip(outputs, values, strict=True):
        slots[slot] = value


def _unpack(result: Any, count: int, origin: str) -> list[Any]:
    if type(result) is Failure:
        return [result] * count
    try:
        values = list(result) if isinstance(result, tuple | list) else None
    except BaseException as error:  # from a subclass's own methods
        return [failure_of(error, origin)] * count
    if values is not None and len(values) == count:
        return values
    got = type(result).__name__ if values is None else f"{len(values)} values"
    wrong = ValueError(f"num_returns is {count}, but the method returned {got}")
    return [Failure.of(wrong, origin)] * count
