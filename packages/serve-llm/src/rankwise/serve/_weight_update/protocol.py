"""What the frontend and the engine tell each other about a weight update."""

from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.messages import Message, Pickle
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


class AskNeeds(Message):
    """Asks a replica which slices its ranks would take from weights of these names."""

    ticket: int
    names: set[str]


class StageWeights(Message):
    """Has a replica's workers hold the pushed slices beside the old ones."""

    ticket: int
    slices: Pickle  # from `describe`
    is_partial: bool


class DropStaged(Message):
    pass


class UseWeights(Message):
    """A replica answers every later request with this version, whatever it had before.

    No request is open when the version changes. The same version may come again without its copy.
    """

    version: int
    is_merged: bool
    ticket: int  # of the `StageWeights` that, on top of the version before, gives this one
    copy: Pickle | None  # of all pushed slices, from `describe`; None if there was no room
    replaces_checkpoint: bool


ReplicaCommand = AskNeeds | StageWeights | DropStaged | UseWeights


class ReplicaAnswer(Message):
    """To `AskNeeds` or `StageWeights`. A failure of the kind "lost" is the replica's alone."""

    ticket: int
    failure: Failure | None = None
    needs: Pickle | None = None  # a `RankNeeds` for each rank
    untouched_cache: int = 0  # the bytes that its KV cache may yet take on the frontend's host


def version_name(number: int, adapter: int = 0) -> str:
    """0 is the checkpoint that the server started with. Pushes count up from there.

    Pushed adapters have a count of their own.
    """
    return f"weights-{number}" + (f"+adapter-{adapter}" if adapter else "")
