"""Joining the group that `split` makes, with errors that name ranks as the caller knows them."""

import time
from collections.abc import Callable

from rankwise.comm._collectives.communicator import Communicator
from rankwise.comm._collectives.control.watch import Watch
from rankwise.comm._errors import CollectiveTimeoutError, PeerLostError, name_ranks
from rankwise.comm.runtime.failures import Deadline, Failure
from rankwise.comm.runtime.rendezvous import LostRanks

# Connects a subgroup, given its name, this rank in it, its size, and its lost ranks.
SubgroupFactory = Callable[[str, int, int, LostRanks], Communicator]

# Long enough for a rank that timed out at about the same moment to finish its roll call.
_BLAME_SECONDS = 2.5


def join_subgroup(
    connect: SubgroupFactory, name: str, members: list[int], parent: Watch
) -> Communicator:
    """`members` has each new rank's number in the parent group."""

    def gone() -> list[int]:
        return [members.index(peer) for peer in parent.gone() if peer in members]

    try:
        return connect(name, members.index(parent.rank), len(members), gone)
    except PeerLostError as error:
        if error.rank < 0:
            raise
        lost = members[error.rank]
        message = f"split() lost rank {lost}. In the new group's numbering: {error}"
        raise _timeout_in(parent, 0.0) or PeerLostError(message, lost) from None
    except CollectiveTimeoutError as error:
        if not (late := sorted(members[rank] for rank in error.missing_ranks)):
            raise
        message = f"split() timed out on {name_ranks(late)}. In the new group's numbering: {error}"
        raise _timeout_in(parent, _BLAME_SECONDS) or CollectiveTimeoutError(message, late) from None


def _timeout_in(parent: Watch, seconds: float) -> Exception | None:
    """A rank that freezes while the colours are exchanged may hold up only some of the others.
    Those are missing from their subgroups through no fault of their own, and know whom to blame.
    """
    deadline = Deadline(seconds)
    while parent.closed_reason is None:
        for report in parent.peer_statuses().values():
            if isinstance(report, Failure) and report.kind == "late":
                return report.error()
        if deadline.passed():
            break
        time.sleep(deadline.pause())
    return None
