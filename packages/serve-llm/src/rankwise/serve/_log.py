"""Writing the log without depending on it: its pipe may break, and its disk may fill."""

import contextlib
import logging
import sys
from typing import Any, TextIO, cast

logger = logging.getLogger("rankwise.serve")


class _BestEffort:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream  # None if the process was started with it closed

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            if self._stream is not None:
                self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._stream is not None:
                self._stream.flush()

    def isatty(self) -> bool:
        return self._stream is not None and not self._stream.closed and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def best_effort(stream: TextIO | None) -> TextIO:
    """The same stream, except that what can't be written is lost without an error."""
    return cast(TextIO, _BestEffort(stream))


def log(line: str) -> None:
    print(line, file=best_effort(sys.stderr), flush=True)


def make_streams_best_effort() -> None:
    """Only for a process that we own. It also protects libraries' output, and the exit status."""
    sys.stdout, sys.stderr = best_effort(sys.stdout), best_effort(sys.stderr)


def configure_logging(level: str) -> None:
    """For the server's processes: each line gets its time and level. `level` is logging's."""
    handler = logging.StreamHandler(best_effort(sys.stderr))
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("rankwise")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(level)
