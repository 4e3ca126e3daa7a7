"""Starts, polls and stops the actors' loops. Only the `Monitor`'s thread runs this code."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from rankwise.comm import ClosedError, PeerLostError, RankwiseError, WorkerDiedError
from rankwise.comm.runtime.channels import Address, Peer, Reader, Writer, open_reader, open_writer
from rankwise.comm.runtime.failures import Deadline, diagnose
from rankwise.comm.runtime.rendezvous import RendezvousInfo, RendezvousServer
from rankwise.comm.runtime.threads import GatherTimeout, gather
from rankwise.comm.runtime.workers import ActorWatch, watch_actor
from rankwise.dag import _fd_limits, _protocol
from rankwise.dag._actor import loop
from rankwise.dag._graph.actors import Actor
from rankwise.dag._planning.plan import Plan
from rankwise.dag._protocol import SMALL_RING_BYTES, Span

T = TypeVar("T")

_DRIVER = Peer(-1, "the driver")
_DIAGNOSIS_SECONDS = 1.0
_POLL_SECONDS = 0.002
_WATCH_SECONDS = 1.0


class _LoopStatus:
    def __init__(self, peer: Peer, reader: Reader) -> None:
        self.peer, self.reader = peer, reader
        self.is_ready = False
        self.stop_message: _protocol.LoopStopped | None = None
        self.has_ended = False

    def poll(self) -> None:
        while not self.has_ended:
            try:
                message = self.reader.recv(0.0)
            except TimeoutError:
                return
            except (ClosedError, PeerLostError):
                self.has_ended = True
            else:
                self.is_ready = True
                self.stop_message = message if isinstance(message, _protocol.LoopStopped) else None

    def cause(self) -> Exception | None:
        """This loop's error, unless it is only an echo of another's."""
        if self.stop_message is not None:
            return None if self.stop_message.failure.is_echo else self.stop_message.failure.error()
        return _loss(self.peer, "died or can't be reached") if self.has_ended else None


def _loss(peer: Peer, how: str) -> WorkerDiedError:
    remedy = "look for the cause in its output, then replace it and compile the graph again"
    return WorkerDiedError(f"{peer.name} {how}; {remedy}", peer.rank)


class GraphExecutor:
    def __init__(self, plan: Plan, should_continue: Callable[[], bool]) -> None:
        self._plan, self._should_continue = plan, should_continue
        self._descriptors = _fd_limits.count_by_process(plan)
        self._peers: dict[Actor | None, Peer] = {None: _DRIVER}
        for index, actor in enumerate(plan._schedules):
            self._peers[actor] = Peer(actor._rank(index), plan._processes[actor].name)
        self._loops: list[_LoopStatus] = []
        # A frozen actor's channels stay open. A local worker's supervisor kills it; Ray doesn't.
        self._watches: dict[Peer, ActorWatch] = {}
        self._next_watch = Deadline(_WATCH_SECONDS)
        self._unstarted: dict[Actor, Future[list[Address]]] = {}
        self._channels = contextlib.ExitStack()
        self._rendezvous_server: RendezvousServer | None = None
        # The driver's channel ends, in the order of the plan's edges.
        self.writers: list[Writer] = []
        self.readers: list[Reader] = []

    def start(self, timeout: float, is_traced: bool) -> None:
        plan, here = self._plan, self._plan._processes[None].place
        _fd_limits.check_available(self._descriptors[None], _DRIVER.name)
        addresses: dict[int, Address] = {}
        for index, edge in enumerate(plan._edges):
            if edge.target is None:
                there = plan._processes[edge.source].place
                reader = open_reader(self._peers[edge.source], here, there)
                self._channels.callback(reader.close)
                self.readers.append(reader)
                addresses[index] = reader.address

        controls, replies = {}, self._create_loops(timeout, is_traced)
        for actor, (control, *ports) in zip(plan._schedules, replies, strict=True):
            controls[actor] = self._open_writer(actor, control)
            del self._unstarted[actor]
            addresses.update(zip(plan._schedules[actor].reads, ports, strict=True))
        for index, edge in enumerate(plan._edges):
            if edge.source is None:
                self.writers.append(self._open_writer(edge.target, addresses[index]))

        rendezvous = self._new_groups()
        for actor, schedule in plan._schedules.items():
            edges = [(plan._edges[index], addresses[index]) for index in schedule.writes]
            targets = [(self._peers[e.target], address, e.carries_value) for e, address in edges]
            start = _protocol.StartLoop(targets, rendezvous[actor], schedule.groups)
            controls[actor].send(start, timeout)
        self._await_ready(timeout)
        for actor in plan._schedules:
            if location := plan._processes[actor].ray_location:
                self._watches[self._peers[actor]] = watch_actor(actor._handle, location, timeout)

    def _create_loops(self, timeout: float, is_traced: bool) -> list[list[Address]]:
        plan, here = self._plan, self._plan._processes[None].place
        for actor, schedule in plan._schedules.items():
            process, peer = plan._processes[actor], self._peers[actor]
            status = open_reader(peer, here, process.place, SMALL_RING_BYTES)
            self._loops.append(_LoopStatus(peer, status))
            sources = [plan._edges[index].source for index in schedule.reads]
            config = _protocol.LoopConfig(
                process.name,
                schedule.steps,
                schedule.slots,
                (_DRIVER, here),
                [(self._peers[source], plan._processes[source].place) for source in sources],
                status.address,
                timeout,
                is_traced,
                self._descriptors[actor],
            )
            self._unstarted[actor] = actor._call(loop.start_loop, config)
        return gather_from(list(self._unstarted), list(self._unstarted.values()), timeout)

    def _open_writer(self, actor: Actor | None, address: Address) -> Writer:
        writer = open_writer(self._peers[actor], address)
        self._channels.callback(writer.close)
        return writer

    def _new_groups(self) -> dict[Actor, list[tuple[int, RendezvousInfo]]]:
        plan = self._plan
        rendezvous = defaultdict(list)
        if plan.groups:
            places = [process.place for process in plan._processes.values()]
            self._rendezvous_server = server = RendezvousServer(places)
            for index, group in enumerate(plan.groups):
                # No deadline: a peer may be in a slow method. A dead peer is still noticed.
                infos = server.new_group(len(group.actors), group._requested, math.inf)
                for actor, info in zip(group.actors, infos, strict=True):
                    rendezvous[actor].append((index, info))
        return rendezvous

    def _await_ready(self, timeout: float) -> None:
        deadline = Deadline(timeout)
        while self._should_continue():
            self.check()
            waiting = [status.peer.name for status in self._loops if not status.is_ready]
            if not waiting:
                return
            if deadline.passed():
                raise RankwiseError(
                    f"{', '.join(waiting)} did not connect within {timeout:g} s; "
                    "check the backends' factories, or raise `timeout`"
                )
            time.sleep(_POLL_SECONDS)

    def _poll(self) -> None:
        for status in self._loops:
            status.poll()

    def check(self) -> None:
        """Raises if any loop has stopped, or never will go on."""
        self._poll()
        for status in self._loops:
            if status.stop_message is not None:
                raise self.diagnose(status.stop_message.failure.error())
            if status.has_ended:
                raise self.diagnose(ClosedError())
        if self._next_watch.passed():
            self._next_watch = Deadline(_WATCH_SECONDS)
            for peer, watch in self._watches.items():
                if how := watch.poll():
                    raise _loss(peer, how)

    def diagnose(self, symptom: Exception) -> Exception:
        """The error behind `symptom`, or `symptom` itself if no actor reports a cause."""
        return diagnose(self._poll_causes, seconds=_DIAGNOSIS_SECONDS) or symptom

    def _poll_causes(self, pause: float) -> list[Exception]:
        time.sleep(min(pause, _POLL_SECONDS))
        self._poll()
        return [cause for status in self._loops if (cause := status.cause())]

    def stop(self) -> None:
        """Closes the driver's channels, which is what stops the loops."""
        self._channels.close()
        self._watches.clear()
        self._rendezvous_server = None
        while self._unstarted:
            self._unstarted.popitem()[1].add_done_callback(_stop_unstarted)

    def join(self, deadline: Deadline) -> list[str]:
        """Waits for the loops to end. Returns the names of the actors whose loops still run."""
        try:
            while True:
                self._poll()
                running = [status.peer.name for status in self._loops if not status.has_ended]
                if not running or deadline.passed():
                    return running
                time.sleep(_POLL_SECONDS)
        finally:
            for status in self._loops:
                status.reader.close()

    def spans(self) -> dict[str, list[Span]]:
        return {s.peer.name: s.stop_message.spans for s in self._loops if s.stop_message}


def gather_from(actors: list[Actor], replies: list[Future[T]], timeout: float) -> list[T]:
    try:
        return gather(replies, timeout)
    except GatherTimeout as late:
        raise RankwiseError(
            f"{[actors[index] for index in late.indices]} did not answer within {timeout:g} s; "
            "check that they were scheduled and aren't in a long call, or raise `timeout`"
        ) from None


def _stop_unstarted(reply: Future[list[Address]]) -> None:
    """Stops a loop that still waits for its start message, by closing its control channel."""
    if reply.exception() is None:
        with contextlib.suppress(RankwiseError, OSError):
            open_writer(Peer(-1, "an actor"), reply.result()[0]).close()
