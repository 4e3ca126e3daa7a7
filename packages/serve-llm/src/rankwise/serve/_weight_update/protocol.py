"""What the frontend and the engine tell each other about a weight update."""

from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.messages import Message
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.resharding import Done, Part, Routes

PushEvent = list[Routes] | Done | Failure  # routes are by training rank


class StartPush(Message):
    """Validated weights. The next update may start once this one is done or has failed."""

    places: list[Place]  # by training rank
    held: list[list[Part]]
    is_partial: bool = False
    is_merged: bool = False  # with an adapter


class AbortPush(Message):
    """Has no effect once the swap has begun."""

    reason: Failure


def version_name(number: int, adapter: int = 0) -> str:
    """0 is the checkpoint that the server started with. Pushes count up from there.

    Pushed adapters have a count of their own.
    """
    return f"weights-{number}" + (f"+adapter-{adapter}" if adapter else "")
