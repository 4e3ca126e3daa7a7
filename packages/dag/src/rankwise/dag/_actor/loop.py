"""The thread that runs one graph inside one actor, until the driver closes its channel or dies."""

import collections
import contextlib
import inspect
import os
import socket
import threading
from typing import NoReturn, cast

from rankwise.comm import RankwiseError
from rankwise.comm.runtime import platform
from rankwise.comm.runtime.channels import Address, open_reader, open_writer
from rankwise.comm.runtime.collectives import ManagedCommunicator, join
from rankwise.comm.runtime.graphs import NativeStep, run_steps
from rankwise.comm.runtime.workers import own_actor_location
from rankwise.dag import _fd_limits, _protocol
from rankwise.dag._actor.actions import ActionBuilder
from rankwise.dag._actor.context import ActorContext
from rankwise.dag._actor.failures import failure_of
from rankwise.dag._planning import steps
from rankwise.dag._planning.plan import ProcessInfo
from rankwise.dag._protocol import SMALL_RING_BYTES, Span

MAX_SPANS = 100_000


def describe_process(instance: object, methods: list[str]) -> tuple[ProcessInfo, list[str]]:
    """Returns this process's description, and those of `methods` that are generators."""
    name = f"{type(instance).__name__} (pid {os.getpid()} on {socket.gethostname()})"
    gpus = tuple(platform.accelerator_ids().get("GPU", ()))
    place, gpu_in_use = platform.Place.here(), platform.gpu_id_in_use()
    process = ProcessInfo(name, place, gpus, gpu_in_use, own_actor_location())
    return process, [name for name in methods if _is_generator(getattr(instance, name, None))]


def _is_generator(method: object) -> bool:
    method = inspect.unwrap(method) if callable(method) else method
    return inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)


def start_loop(instance: object, config: _protocol.LoopConfig) -> list[Address]:
    """Returns the address of the loop's control channel, and then those of its ports."""
    context = ActorContext(instance)
    for step in config.steps:
        if isinstance(step, steps.Compute):
            context.method(step.method)  # raises if there is no such method
    _fd_limits.check_available(config.descriptors, config.name)
    with platform.explaining_shortages():
        loop = ExecutionLoop(config, context)
    threading.Thread(
        target=context.variables.run, args=(loop.run,), name="rankwise-dag", daemon=True
    ).start()
    return loop.addresses


class ExecutionLoop:
    def __init__(self, config: _protocol.LoopConfig, context: ActorContext) -> None:
        self._config, self._context = config, context
        self._spans: collections.deque[Span] = collections.deque(maxlen=MAX_SPANS)
        here, (driver, there) = platform.Place.here(), config.driver
        with contextlib.ExitStack() as owned:
            self._status = open_writer(driver, config.status)
            owned.callback(self._status.close)
            self._control = open_reader(driver, here, there, SMALL_RING_BYTES)
            owned.callback(self._control.close)
            self._readers = []
            for peer, place in config.sources:
                self._readers.append(open_reader(peer, here, place))
                owned.callback(self._readers[-1].close)
            self._owned = owned.pop_all()
        self.addresses: list[Address] = [end.address for end in (self._control, *self._readers)]

    def run(self) -> None:
        with self._owned:
            try:
                with contextlib.ExitStack() as owned, self._context.entered():
                    self._execute(*self._start(owned))
            except BaseException as error:
                failure = failure_of(platform.explain_shortage(error), self._config.name)
                stopped = _protocol.LoopStopped(failure, list(self._spans))
                with contextlib.suppress(RankwiseError, TimeoutError):
                    self._status.send(stopped, timeout=1.0)

    def _start(self, owned: contextlib.ExitStack) -> tuple[list[NativeStep], ActionBuilder]:
        start: _protocol.StartLoop = self._control.recv(self._config.timeout)
        writers = []
        for peer, address, carries_value in start.targets:
            writers.append((open_writer(peer, address), carries_value))
            owned.callback(writers[-1][0].close)
        # In the plan's order, which all actors share, since forming a group waits for its members.
        communicators = {}
        for group, info in start.rendezvous:
            communicators[group] = cast(ManagedCommunicator, join(info))
            owned.callback(communicators[group].destroy)
        builder = ActionBuilder(
            self._config.name,
            self._context,
            list(self._readers),
            writers,
            [communicators[group] for group in start.groups],
            self._check_stopped,
        )
        owned.callback(builder.close)
        for communicator in communicators.values():
            owned.callback(communicator.leave)
        actions = [builder.for_step(step) for step in self._config.steps]
        self._status.send(_protocol.LoopReady(), self._config.timeout)
        return actions, builder

    def _check_stopped(self) -> None:
        self._control.take(0.0)  # raises once the driver has closed the channel, or died

    def _execute(self, actions: list[NativeStep], hooks: ActionBuilder) -> NoReturn:
        config, names = self._config, [_span_name(step) for step in self._config.steps]

        def record(step: int, start: int, duration: int, execution: int) -> None:
            self._spans.append((names[step], start, duration, execution))

        lock = self._context.lock
        run_steps(actions, config.slots, hooks, lock, record if config.is_traced else None)


def _span_name(step: steps.ActorStep) -> str:
    if isinstance(step, steps.Compute):
        return f"compute {step.method}"
    if isinstance(step, steps.Collective):
        return step.kind
    return type(step).__name__.removeprefix("Tensor").lower()
