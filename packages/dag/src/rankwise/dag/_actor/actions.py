"""Turns each step of a plan into one that the native loop runs.

An exception in a user's code or data becomes a `Failure`, which flows on like any value. An
exception that escapes a step means that the graph itself is broken.
"""

import collections
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, cast

from rankwise.comm import RankwiseError
from rankwise.comm.runtime import graphs
from rankwise.comm.runtime.channels import Reader, TensorLayout, Writer, decode, encode
from rankwise.comm.runtime.collectives import ManagedCommunicator
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.graphs import NativeStep, Slots
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.dag._actor import tensor_edges
from rankwise.dag._actor.collectives import CollectiveRunner
from rankwise.dag._actor.context import ActorContext
from rankwise.dag._actor.failures import failure_of, is_lack_of_room
from rankwise.dag._actor.tensor_edges import TensorSender
from rankwise.dag._graph.containers import unflatten
from rankwise.dag._planning import steps

# Reads a communication step's inputs, and returns a job that may run on another thread.
PrepareJob = Callable[[Slots], Callable[[], list[Any]]]


class ActionBuilder:
    """It is also the `LoopHooks` of the steps that it builds."""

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
        self.check_stopped = check_stopped
        self._background: SerialExecutor | None = None
        self._in_flight = collections.deque[tuple[Future[list[Any]], tuple[int, ...]]]()

    def for_step(self, step: steps.ActorStep) -> NativeStep:
        match step:
            case steps.Read():
                return graphs.read_step(self._readers[step.port], step.slot)
            case steps.Write():
                writers = [self._writers[port][0] for port in step.ports]
                # An edge that carries no value is always its step's only edge.
                return graphs.write_step(writers, step.slot, self._writers[step.ports[0]][1])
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
                return graphs.call_step(self._join)

    def close(self) -> None:
        if self._background is not None:
            self._background.stop(wait_seconds=2.0)

    def failure(self, error: BaseException, origin: str | None) -> Failure:
        return failure_of(error, origin or self._name)

    def failure_if_no_room(self, error: BaseException, origin: None) -> Failure:
        if not is_lack_of_room(error):
            raise error
        return self.failure(error, origin)

    def out_of_step(self, reader: Reader) -> Exception:
        return RankwiseError(f"{reader.peer.name} sent a value of another execution; compile again")

    def _compute(self, step: steps.Compute) -> NativeStep:
        method, outputs = self._context.method(step.method), step.outputs
        origin, first = f"{self._name}, in {step.method}", outputs[0]

        def unpack(slots: Slots) -> None:
            _store(slots, outputs, _unpack(slots[first], len(outputs), origin))

        args, then = None, unpack if len(outputs) > 1 else None
        if step.kwargs or any(type(argument) is not int for argument in step.args):
            method = functools.partial(_call, method, step)
        else:
            args = cast(tuple[int, ...], step.args)
        return graphs.compute_step(method, args, step.inputs, first, origin, then)

    def _communicate(
        self, step: steps.Communication, prepare: PrepareJob, group: int
    ) -> NativeStep:
        outputs = steps.slots_written(step)
        if not step.in_background:
            return graphs.call_step(lambda slots: _store(slots, outputs, prepare(slots)()))
        self._background = background = self._background or SerialExecutor("rankwise-dag-comm")

        def run(job: Callable[[], list[Any]]) -> list[Any]:
            with self._context.entered():
                return self._context.record_stream(job())

        def start(slots: Slots) -> None:
            job = self._communicators[group].for_background(prepare(slots))
            self._in_flight.append((background.submit(run, job), outputs))

        return graphs.call_step(start)

    def _join(self, slots: Slots) -> None:
        future, outputs = self._in_flight.popleft()
        _store(slots, outputs, future.result())

    def _post(self, port: int, message: object) -> None:
        frames = encode(message)
        while not self._writers[port][0].put(frames, PAUSE_SECONDS):
            self.check_stopped()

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
            while (frames := self._readers[step.port].take(PAUSE_SECONDS)) is None:
                self.check_stopped()
            header = decode(frames)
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
