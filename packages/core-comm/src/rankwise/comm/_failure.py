"""An exception on its way to another process.

Any method of a user's exception may itself raise, so every step has a plainer one to fall back on.
"""

import pickle
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from rankwise.comm._channels.codec import Message
from rankwise.comm._errors import RankwiseError, describe, encodable, is_echo, unless_interrupted


class Failure(Message):
    """Stays bytes and text until someone asks for the error, so that any process can pass it on."""

    origin: str
    summary: str
    trace: str
    pickled: bytes
    is_echo: bool

    @classmethod
    def of(cls, error: BaseException, origin: str) -> "Failure":
        kind = type(error)
        plain = f"{kind.__qualname__}: {describe(error)}"
        summary = _formatted(lambda: traceback.format_exception_only(error)) or plain
        trace = _formatted(lambda: traceback.format_exception(error)) or _formatted(
            lambda: [*traceback.format_tb(error.__traceback__), summary]
        )
        # A worker's SystemExit or KeyboardInterrupt is no request to stop whoever asked.
        pickled = _pickle(error) if issubclass(kind, Exception) else b""
        return cls(encodable(origin), encodable(summary), trace, pickled, is_echo(error))

    def error(self) -> Exception:
        """A new exception of the original type, with the remote traceback as a note."""
        note = f"Raised on {self.origin}:\n{self.trace}"
        with unless_interrupted():
            error = pickle.loads(self.pickled)
            # Futures, and much other code, take a false exception for none at all.
            if isinstance(error, Exception) and error:
                # Not `add_note`, which a frozen dataclass refuses.
                vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), note]
                return error
        error = RankwiseError(f"{self.origin} raised {self.summary}")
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
    """The most faithful form that survives the trip, or nothing."""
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
