"""The one form in which an error travels to another process.

Any method of a user's exception may itself raise, so every step has a simpler fallback.
"""

import pickle
import traceback
from collections.abc import Callable
from typing import Any, Literal

import cloudpickle
import msgspec

from rankwise.comm._errors import (
    CollectiveMismatchError,
    CollectiveTimeoutError,
    PeerLostError,
    RankwiseError,
    SetupError,
    describe,
    encodable,
    is_echo,
    unless_interrupted,
)
from rankwise.comm.runtime.messages import Message, Pickle

_LONGEST_PEER_MESSAGE = 1000  # it must fit a rank's status record in shared memory


# Release 0.1.0 reads and writes this tag and the first three fields in a weight push.
class Failure(Message, array_like=False, omit_defaults=True, tag="Failed"):
    """A serialised error. Nothing is unpickled until `error`, so any process can forward it."""

    kind: Literal["lost", "late", "mismatch", "refused", "broken"]
    message: str
    ranks: tuple[int, ...] = msgspec.field(default=(), name="missing_ranks")  # lost or late
    origin: str = ""
    trace: str = ""
    pickled: Pickle | None = None

    @classmethod
    def of(cls, error: BaseException, origin: str) -> "Failure":
        """Includes the pickled exception and its traceback, so the receiver must trust us."""
        plain = f"{type(error).__qualname__}: {describe(error)}"
        summary = _formatted(lambda: traceback.format_exception_only(error)) or plain
        trace = _formatted(lambda: traceback.format_exception(error)) or _formatted(
            lambda: [*traceback.format_tb(error.__traceback__), summary]
        )
        # A worker's SystemExit or KeyboardInterrupt must not stop the process that called it.
        pickled = Pickle(_pickle(error) if issubclass(type(error), Exception) else b"")
        kind: Literal["lost", "broken"] = "lost" if is_echo(error) else "broken"
        return cls(kind, encodable(summary), (), encodable(origin), trace, pickled)

    @classmethod
    def for_peers(cls, error: BaseException, rank: int) -> "Failure":
        """The error that the other ranks of a communicator raise when `rank` fails with `error`."""
        message = describe(error)[:_LONGEST_PEER_MESSAGE]
        if isinstance(error, PeerLostError):
            return cls("lost", message, (error.rank,))
        if isinstance(error, CollectiveTimeoutError):
            return cls("late", message, tuple(error.missing_ranks))
        if isinstance(error, CollectiveMismatchError):
            return cls("mismatch", message)
        return cls("lost", f"rank {rank} gave up after {type(error).__name__}: {message}", (rank,))

    @property
    def is_echo(self) -> bool:
        return self.kind == "lost"

    def error(self) -> Exception:
        """A new exception: of the original type if it was sent, and otherwise as `kind` says."""
        if self.pickled is not None:
            return self._unpickled(self.pickled)
        if self.kind == "lost":
            return PeerLostError(self.message, *self.ranks[:1])
        if self.kind == "late":
            return CollectiveTimeoutError(self.message, self.ranks)
        types = {"mismatch": CollectiveMismatchError, "refused": SetupError}
        return types.get(self.kind, RankwiseError)(self.message)

    def _unpickled(self, pickled: bytes) -> Exception:
        note = f"Raised on {self.origin}:\n{self.trace}"
        with unless_interrupted():
            error = pickle.loads(pickled)
            # Futures, and much other code, mistake an exception that is falsy for no exception.
            if isinstance(error, Exception) and error:
                # Not `add_note`, which a frozen dataclass refuses.
                vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), note]
                return error
        error = RankwiseError(f"{self.origin} raised {self.message}")
        error.add_note(note)
        return error


def _formatted(format_lines: Callable[[], list[str]]) -> str:
    with unless_interrupted():
        return encodable("".join(format_lines()).strip())
    return ""


class _WithoutInit:
    """Pickles an exception whose constructor doesn't take its own `args`."""

    def __init__(self, error: BaseException, args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self._parts = (type(error), args, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(kind: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    object.__setattr__(error, "args", args)
    error.__dict__.update(state)
    return error


def _pickle(error: BaseException) -> bytes:
    """The most complete pickle that loads again with the same message, or b"" if none does."""
    message = describe(error)
    forms: list[Callable[[], object]] = [
        lambda: error,
        lambda: _WithoutInit(error, error.args, error.__dict__),
        lambda: _WithoutInit(error, (message,), {}),
    ]
    for form in forms:
        with unless_interrupted():
            pickled: bytes = cloudpickle.dumps(form())
            copy = pickle.loads(pickled)
            if isinstance(copy, Exception) and describe(copy) == message:
                return pickled
    return b""
