"""The thread that runs one graph inside one actor, until the driver closes its channel or dies."""

import collections
import contextlib
import inspect
import itertools
import os
import socket
import threading
import time
from typing import NoReturn, cast

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.channels import Address, open_reader, open_writer
from rankwise.comm.runtime.collectives import ManagedCommunicator, join
from rankwise.comm.runtime.platform import (
    Place,
    accelerator_ids,
    explain_shortage,
    explaining_shortages,
    gpu_id_in_use,
)
from rankwise.dag import _descriptors
from rankwise.dag._actor.actions import Action, Actions
from rankwise.dag._actor.context import ActorContext
from rankwise.dag._actor.failures import failure_of
from rankwise.dag._planning import steps
from rankwise.dag._planning.model import Site
from rankwise.dag._protocol import (
    EXECUTION,
    SMALL_RING_BYTES,
    Assignment,
    Ready,
    Span,
    Start,
    Stopped,
)

MAX_SPANS = 100_000


def locate(instance: object, methods: list[str]) -> tuple[Site, list[str]]:
    """Also says which of `methods` are generators."""
    name = f"{type(instance).__name__} (pid {os.getpid()} on {socket.gethostname()})"
    site = Site(name, Place.here(), tuple(accelerator_ids().get("GPU", ())), gpu_id_in_use())
    return site, [name for name in methods if _yields(getattr(instance, name, None))]


def _yields(method: object) -> bool:
    method = inspect.unwrap(method) if callable(method) else method
    return inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)


def accept(instance: object, assignment: Assignment) -> list[Address]:
    """Starts the loop. Returns the address of its control channel, then those of its ports."""
    context = ActorContext(instance)
    for step in assignment.steps:
        if isinstance(step, steps.Compute):
            context.method(step.method)
    _descriptors.check_room(assignment.descriptors, assignment.name)
    with explaining_shortages():
        loop = Loop(assignment, context)
    threading.Thread(
        target=context.variables.run, args=(loop.run,), name="rankwise-dag", daemon=True
    ).start()
    return loop.addresses


class Loop:
    def __init__(self, assignment: Assignment, context: ActorContext) -> None:
        self._assignment, self._context = assignment, context
        self._spans: collections.deque[Span] = collections.deque(maxlen=MAX_SPANS)
        here, (driver, there) = Place.here(), assignment.driver
        with contextlib.ExitStack() as owned:
            self._status = open_writer(driver, assignment.status)
            owned.callback(self._status.close)
            self._control = open_reader(driver, here, there, SMALL_RING_BYTES)
            owned.callback(self._control.close)
            self._readers = []
            for peer, place in assignment.sources:
                self._readers.append(open_reader(peer, here, place))
                owned.callback(self._readers[-1].close)
            self._owned = owned.pop_all()
        self.addresses: list[Address] = [end.address for end in (self._control, *self._readers)]

    def run(self) -> None:
        with self._owned:
            try:
                with contextlib.ExitStack() as owned, self._context.entered():
                    self._execute(self._start(owned))
            except BaseException as error:
                failure = failure_of(explain_shortage(error), self._assignment.name)
                with contextlib.suppress(RankwiseError, TimeoutError):
                    self._status.send(Stopped(failure, list(self._spans)), timeout=1.0)

    def _start(self, owned: contextlib.ExitStack) -> list[Action]:
        start: Start = self._control.recv(self._assignment.timeout)
        writers = []
        for peer, address, carries_value in start.targets:
            writers.append((open_writer(peer, address), carries_value))
            owned.callback(writers[-1][0].close)
        # In the plan's order, which all actors share, since forming a group waits for its members.
        communicators = {}
        for group, invitation in start.invitations:
            communicators[group] = cast(ManagedCommunicator, join(invitation))
            owned.callback(communicators[group].destroy)
        actions = Actions(
            self._assignment.name,
            self._context,
            list(self._readers),
            writers,
            [communicators[group] for group in start.groups],
            self._check_wanted,
        )
        owned.callback(actions.close)
        for communicator in communicators.values():
            owned.callback(communicator.leave)
        ready = [actions.for_step(step) for step in self._assignment.steps]
        self._status.send(Ready(), self._assignment.timeout)
        return ready

    def _check_wanted(self) -> None:
        self._control.take(0.0)

    def _execute(self, actions: list[Action]) -> NoReturn:
        blank = self._assignment.slots
        if self._assignment.is_traced:
            pairs = zip(actions, self._assignment.steps, strict=True)
            actions = [self._traced(action, step) for action, step in pairs]
        numbers = map(EXECUTION.pack, itertools.count())
        while True:
            slots = [*blank, next(numbers)]
            for action in actions:
                action(slots)

    def _traced(self, action: Action, step: steps.Step) -> Action:
        name, executions = _span_name(step), itertools.count()

        def traced(slots: list[object]) -> None:
            start = time.time_ns()
            action(slots)
            self._spans.append((name, start, time.time_ns() - start, next(executions)))

        return traced


def _span_name(step: steps.Step) -> str:
    if isinstance(step, steps.Compute):
        return f"compute {step.method}"
    return step.kind if isinstance(step, steps.Collective) else type(step).__name__.lower()
