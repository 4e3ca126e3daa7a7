"""An exception on its way to another process."""

import pickle
import traceback
from typing import Any

import cloudpickle

from rankwise.comm._channels.codec import Message
from rankwise.comm._errors import RankwiseError, is_echo


class Failure(Message):
    """Stays bytes and text until someone asks for the error, so that any process can pass it on."""

    origin: str
    summary: str
    trace: str
    pickled: bytes
    is_echo: bool

    @classmethod
    def of(cls, error: BaseException, origin: str) -> "Failure":
        return cls(
            origin,
            _encodable(traceback.format_exception_only(error)),
            _encodable(traceback.format_exception(error)),
            # A worker's SystemExit or KeyboardInterrupt is no request to stop whoever asked.
            _pickle(error) if isinstance(error, Exception) else b"",
            is_echo(error),
        )

    def error(self) -> Exception:
        """A new exception of the original type, with the remote traceback as a note."""
        try:
            error: Exception = pickle.loads(self.pickled)
        except Exception:
            error = RankwiseError(f"{self.origin} raised {self.summary}")
        error.add_note(f"Raised on {self.origin}:\n{self.trace}")
        return error


def _encodable(lines: list[str]) -> str:
    return "".join(lines).strip().encode(errors="backslashreplace").decode()


class _WithoutInit:
    """Pickles an exception whose constructor doesn't take its own `args`."""

    def __init__(self, error: Exception, args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self._parts = (type(error), args, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(kind: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    error.__dict__.update(state)
    return error


def _pickle(error: Exception) -> bytes:
    """The most faithful form that survives the trip, or nothing."""
    whole = _WithoutInit(error, error.args, error.__dict__)
    for form in (error, whole, _WithoutInit(error, (str(error),), {})):
        try:
            pickled: bytes = cloudpickle.dumps(form)
            if str(pickle.loads(pickled)) == str(error):
                return pickled
        except Exception:
            continue
    return b""
