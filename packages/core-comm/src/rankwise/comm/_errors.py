"""The error family that every Rankwise package shares."""

from collections.abc import Iterable


class RankwiseError(Exception):
    """The base of every error that Rankwise raises."""


class PeerLostError(RankwiseError):
    """The process with `rank` died, left, or can no longer be reached."""

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


class CollectiveTimeoutError(RankwiseError, TimeoutError):
    """`missing_ranks` did not take part in time."""

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = list(missing_ranks)


class CollectiveMismatchError(RankwiseError):
    """Ranks made different calls at the same point."""


class ClosedError(RankwiseError):
    """The object was closed, or broken by an earlier error."""


class WorkerDiedError(PeerLostError):
    """A first-hand report of a death, from the launcher."""


def is_echo(error: BaseException) -> bool:
    """Whether the error only says that something went wrong elsewhere."""
    return isinstance(error, PeerLostError | ClosedError) and type(error) is not WorkerDiedError


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(numbers)}"
