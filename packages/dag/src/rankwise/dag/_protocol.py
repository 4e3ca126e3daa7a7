"""The control messages between the driver and an actor's loop."""

from dataclasses import dataclass

from rankwise.comm.runtime.channels import Address, Peer
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.messages import Message
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.rendezvous import RendezvousInfo
from rankwise.dag._planning.steps import ActorStep

# The control and status channels carry at most two messages each.
SMALL_RING_BYTES = 8192

# A traced step: its name, its start and duration in nanoseconds, and its execution's number.
Span = tuple[str, int, int, int]


@dataclass(frozen=True)
class LoopConfig:
    """Sent in an ordinary actor call, which returns the addresses of the actor's readers."""

    name: str
    steps: list[ActorStep]
    slots: list[object]
    driver: tuple[Peer, Place]
    sources: list[tuple[Peer, Place]]  # by port
    status: Address
    timeout: float
    is_traced: bool
    descriptors: int  # how many the actor's channels need


@dataclass(frozen=True)
class StartLoop:
    """Sent on the control channel once every reader exists. Closing the channel stops the loop."""

    targets: list[tuple[Peer, Address, bool]]  # by port; the flag is whether to send the value
    rendezvous: list[tuple[int, RendezvousInfo]]  # by the group's index in the plan
    groups: list[int]  # the plan's index for each of the steps' group numbers


class LoopReady(Message):
    pass


class LoopStopped(Message):
    """A loop's last message. `failure` is an echo if the cause is elsewhere, as in a teardown."""

    failure: Failure
    spans: list[Span]
