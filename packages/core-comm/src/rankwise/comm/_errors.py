"""The error family that every Rankwise package shares."""

import contextlib
from collections.abc import Iterable, Iterator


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


class UnplaceableError(RankwiseError, ValueError):
    """The workers ask for what no node has, and no other node can come."""


class WorkerDiedError(PeerLostError):
    """A first-hand report of a death, from the launcher."""


def is_echo(error: BaseException) -> bool:
    """Whether the error only says that something went wrong elsewhere."""
    return isinstance(error, PeerLostError | ClosedError) and type(error) is not WorkerDiedError


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(numbers)}"


@contextlib.contextmanager
def unless_interrupted() -> Iterator[None]:
    """Suppresses whatever a user's code raises, SystemExit too, but lets Ctrl-C arrive."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException:
        return


def describe(error: BaseException) -> str:
    """`str(error)` as text that can be encoded, whatever the error's own `__str__` does."""
    with unless_interrupted():
        return encodable(str(error))
    return "<its message can't be printed>"


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
