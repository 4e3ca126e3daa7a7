"""What the driver and an actor's loop tell each other, besides values."""

import struct
from dataclasses import dataclass

from rankwise.comm.runtime.channels import Address, Peer
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.messages import Message
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.rendezvous import RendezvousInfo
from rankwise.dag._planning.steps import Step

# The control and status channels carry a message or two in their lives.
SMALL_RING_BYTES = 8192

# The last frame of each value on a channel is the number of its execution.
EXECUTION = struct.Struct("<Q")

# Its name, then its start and its length in nanoseconds, then the execution.
Span = tuple[str, int, int, int]


@dataclass(frozen=True)
class Assignment:
    """Arrives by an ordinary call, which answers with the addresses of the actor's readers."""

    name: str
    steps: list[Step]
    slots: list[object]
    driver: tuple[Peer, Place]
    sources: list[tuple[Peer, Place]]  # by port
    status: Address
    timeout: float
    is_traced: bool
    descriptors: int  # that its channels will take


@dataclass(frozen=True)
class Start:
    """Arrives on the control channel, once every reader exists. Closing that is the stop."""

    targets: list[tuple[Peer, Address, bool]]  # by port; the flag is whether to send the value
    invitations: list[tuple[int, RendezvousInfo]]  # by the group's index in the plan
    groups: list[int]  # the plan's index for each of the steps' group numbers


class Ready(Message):
    pass


class Stopped(Message):
    """A loop's last word. Its failure is an echo if the cause lies elsewhere, as in a teardown."""

    failure: Failure
    spans: list[Span]
