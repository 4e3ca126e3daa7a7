"""Turns whatever user code raises in an actor's loop into a value that flows along the edges."""

from rankwise.comm import ClosedError, PeerLostError, RankwiseError
from rankwise.comm.runtime.failures import Failure


def failure_of(error: BaseException, origin: str) -> Failure:
    try:
        return Failure.of(error, origin)
    except BaseException:  # a KeyboardInterrupt, which on this thread only `error` can have raised
        plain = RankwiseError(f"{origin} raised a {type(error).__name__} that can't be described")
        return Failure.of(plain, origin)


def is_lack_of_room(error: BaseException) -> bool:
    """Whether a write failed for this value alone, so that a smaller one can take its place."""
    is_broken = isinstance(error, ClosedError | PeerLostError)
    return isinstance(error, RankwiseError | MemoryError) and not is_broken
