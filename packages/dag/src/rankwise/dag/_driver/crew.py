"""Starting, watching and stopping the actors' loops. Only the thread of the `Monitor` does so."""

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from rankwise.comm import ClosedError, PeerLostError, RankwiseError, WorkerDiedError
from rankwise.comm.runtime.channels import Address, Peer, Reader, Writer, open_reader, open_writer
from rankwise.comm.runtime.failures import Deadline, diagnose
from rankwise.comm.runtime.rendezvous import RendezvousInfo, RendezvousServer
from rankwise.comm.runtime.threads import GatherTimeout, gather
from rankwise.dag import _descriptors
from rankwise.dag._actor import loop
from rankwise.dag._graph.actors import Actor
from rankwise.dag._planning.model import Plan
from rankwise.dag._protocol import SMALL_RING_BYTES, Assignment, Span, Start, Stopped

T = TypeVar("T")

_DRIVER = Peer(-1, "the driver")
_DIAGNOSIS_SECONDS = 1.0
_POLL_SECONDS = 0.002


class _Member:
    def __init__(self, peer: Peer, status: Reader) -> None:
        self.peer, self.status = peer, status
        self.is_ready = False
        self.last_word: Stopped | None = None
        self.has_ended = False

    def listen(self) -> None:
        while not self.has_ended:
            try:
                message = self.status.recv(0.0)
            except TimeoutError:
                return
            except (ClosedError, PeerLostError):
                self.has_ended = True
            else:
                self.is_ready = True
                self.last_word = message if isinstance(message, Stopped) else None

    def cause(self) -> Exception | None:
        """The error that began here, if one did."""
        if self.last_word is not None:
            return None if self.last_word.failure.is_echo else self.last_word.failure.error()
        if not self.has_ended:
            return None
        return WorkerDiedError(
            f"{self.peer.name} died or can't be reached; look for the cause in its output, "
            "then replace it and compile the graph again",
            self.peer.rank,
        )


class Crew:
    def __init__(self, plan: Plan, is_wanted: Callable[[], bool]) -> None:
        self._plan, self._is_wanted = plan, is_wanted
        self._descriptors = _descriptors.count_by_process(plan)
        self._peers: dict[Actor | None, Peer] = {None: _DRIVER}
        for index, actor in enumerate(plan._programs):
            self._peers[actor] = Peer(actor._rank(index), plan._sites[actor].name)
        self._members: list[_Member] = []
        self._unstarted: dict[Actor, Future[list[Address]]] = {}
        self._channels = contextlib.ExitStack()
        self._meeting: RendezvousServer | None = None
        # The driver's ends, by edge.
        self.inputs: dict[int, Writer] = {}
        self.outputs: dict[int, Reader] = {}

    def start(self, timeout: float, is_traced: bool) -> None:
        plan, here = self._plan, self._plan._sites[None].place
        _descriptors.check_room(self._descriptors[None], _DRIVER.name)
        addresses: dict[int, Address] = {}
        for index, edge in enumerate(plan._edges):
            if edge.target is None:
                reader = open_reader(self._peers[edge.source], here, plan._sites[edge.source].place)
                self._channels.callback(reader.close)
                self.outputs[index], addresses[index] = reader, reader.address

        controls = {}
        for actor, (control, *ports) in zip(
            plan._programs, self._assign(timeout, is_traced), strict=True
        ):
            controls[actor] = self._open_writer(actor, control)
            del self._unstarted[actor]
            addresses.update(zip(plan._programs[actor].reads, ports, strict=True))
        for index, edge in enumerate(plan._edges):
            if edge.source is None:
                self.inputs[index] = self._open_writer(edge.target, addresses[index])

        invitations = self._invite()
        for actor, program in plan._programs.items():
            edges = [(plan._edges[index], addresses[index]) for index in program.writes]
            targets = [(self._peers[e.target], address, e.carries_value) for e, address in edges]
            controls[actor].send(Start(targets, invitations[actor], program.groups), timeout)
        self._await_ready(timeout)

    def _assign(self, timeout: float, is_traced: bool) -> list[list[Address]]:
        plan, here = self._plan, self._plan._sites[None].place
        for actor, program in plan._programs.items():
            site, peer = plan._sites[actor], self._peers[actor]
            status = open_reader(peer, here, site.place, SMALL_RING_BYTES)
            self._members.append(_Member(peer, status))
            sources = [plan._edges[index].source for index in program.reads]
            assignment = Assignment(
                site.name,
                program.steps,
                program.slots,
                (_DRIVER, here),
                [(self._peers[source], plan._sites[source].place) for source in sources],
                status.address,
                timeout,
                is_traced,
                self._descriptors[actor],
            )
            self._unstarted[actor] = actor._call(loop.accept, assignment)
        return gather_from(list(self._unstarted), list(self._unstarted.values()), timeout)

    def _open_writer(self, actor: Actor | None, address: Address) -> Writer:
        writer = open_writer(self._peers[actor], address)
        self._channels.callback(writer.close)
        return writer

    def _invite(self) -> dict[Actor, list[tuple[int, RendezvousInfo]]]:
        plan = self._plan
        invitations: dict[Actor, list[tuple[int, RendezvousInfo]]] = {a: [] for a in plan._programs}
        if plan.groups:
            self._meeting = RendezvousServer([site.place for site in plan._sites.values()])
            for index, group in enumerate(plan.groups):
                # No deadline: a peer may be in a slow method. A dead one is noticed all the same.
                seats = self._meeting.new_group(len(group.actors), group._asked, math.inf)
                for actor, seat in zip(group.actors, seats, strict=True):
                    invitations[actor].append((index, seat))
        return invitations

    def _await_ready(self, timeout: float) -> None:
        deadline = Deadline(timeout)
        while self._is_wanted():
            self.check()
            waiting = [member.peer.name for member in self._members if not member.is_ready]
            if not waiting:
                return
            if deadline.passed():
                raise RankwiseError(
                    f"{', '.join(waiting)} did not connect within {timeout:g} s; "
                    "check the backends' factories, or raise `timeout`"
                )
            time.sleep(_POLL_SECONDS)

    def _listen(self) -> None:
        for member in self._members:
            member.listen()

    def check(self) -> None:
        """Raises if any loop has stopped."""
        self._listen()
        for member in self._members:
            if member.last_word is not None:
                raise self.diagnose(member.last_word.failure.error())
            if member.has_ended:
                raise self.diagnose(ClosedError())

    def diagnose(self, symptom: Exception) -> Exception:
        """The error behind `symptom`, or `symptom` itself if no actor knows better."""
        return diagnose(self._poll_causes, seconds=_DIAGNOSIS_SECONDS) or symptom

    def _poll_causes(self, pause: float) -> list[Exception]:
        time.sleep(min(pause, _POLL_SECONDS))
        self._listen()
        return [cause for member in self._members if (cause := member.cause())]

    def dismiss(self) -> None:
        """Closes the driver's channels, which is what stops the loops."""
        self._channels.close()
        self._meeting = None
        while self._unstarted:
            self._unstarted.popitem()[1].add_done_callback(_dismiss)

    def await_end(self, deadline: Deadline) -> list[str]:
        """Returns the names of the actors whose loops still run."""
        try:
            while True:
                self._listen()
                running = [member.peer.name for member in self._members if not member.has_ended]
                if not running or deadline.passed():
                    return running
                time.sleep(_POLL_SECONDS)
        finally:
            for member in self._members:
                member.status.close()

    def spans(self) -> dict[str, list[Span]]:
        return {m.peer.name: m.last_word.spans for m in self._members if m.last_word is not None}


def gather_from(actors: list[Actor], answers: list[Future[T]], timeout: float) -> list[T]:
    try:
        return gather(answers, timeout)
    except GatherTimeout as late:
        raise RankwiseError(
            f"{[actors[index] for index in late.indices]} did not answer within {timeout:g} s; "
            "check that they were scheduled and aren't in a long call, or raise `timeout`"
        ) from None


def _dismiss(answer: Future[list[Address]]) -> None:
    """Stops a loop that will never be started."""
    if answer.exception() is None:
        with contextlib.suppress(RankwiseError, OSError):
            open_writer(Peer(-1, "an actor"), answer.result()[0]).close()
