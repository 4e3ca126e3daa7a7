"""The error family that every Rankwise package shares.

Users' pickles of results name this module, so its classes must stay here.
"""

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


class SetupError(RankwiseError, ValueError):
    """The job can't start as asked: its options, model, versions or machines don't fit."""


class WorkerDiedError(PeerLostError):
    """A worker process is known to have died. A plain PeerLostError may be only a side effect."""


def is_echo(error: BaseException) -> bool:
    """Whether the error is only a side effect of a failure in another process."""
    return isinstance(error, PeerLostError | ClosedError) and type(error) is not WorkerDiedError


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(numbers)}"


@contextlib.contextmanager
def unless_interrupted() -> Iterator[None]:
    """Suppresses every exception that a user's code raises, even SystemExit, except Ctrl-C."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException:
        return


def describe(error: BaseException) -> str:
    """`str(error)` as valid UTF-8, even if the error's own `__str__` raises."""
    with unless_interrupted():
        return encodable(str(error))
    return "<its message can't be printed>"


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
