"""Writing the log without depending on it: its pipe may break or go unread, and its disk fill."""

import contextlib
import io
import logging
import os
import select
import sys
import textwrap
from typing import Any, TextIO, cast

logger = logging.getLogger("rankwise.serve")

_PATIENCE_MILLISECONDS = 200  # with a reader that has fallen behind
_handler: logging.Handler | None = None
_prefix = ""


class _BestEffort:
    def __init__(self, stream: TextIO | None) -> None:
        # It is None if the process was started with it closed. Then every write fails.
        self._stream = stream or cast(TextIO, io.TextIOBase())

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            self._write(self._stream, text)
        return len(text)

    def _write(self, stream: TextIO, text: str) -> None:
        stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.flush()

    def isatty(self) -> bool:
        return not self._stream.closed and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _NeverBlocks(_BestEffort):
    """Drops text while a pipe is full. O_NONBLOCK would also hit the pipe's other writers."""

    _is_full = False

    def _write(self, stream: TextIO, text: str) -> None:
        poll = select.poll()
        poll.register(stream.fileno(), select.POLLOUT)
        data = text.encode(stream.encoding, "backslashreplace")
        while data:
            self._is_full = not poll.poll(0 if self._is_full else _PATIENCE_MILLISECONDS)
            if self._is_full:
                return
            data = data[os.write(stream.fileno(), data[: select.PIPE_BUF]) :]


class _EveryLineStamped(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            stamp = f"{logging.Formatter().formatTime(record)} {record.levelname} "
            text = "".join(f"{stamp}{line}\n" for line in self.format(record).splitlines())
            print(text, end="", file=best_effort(sys.stderr), flush=True)
        except Exception:
            self.handleError(record)


def best_effort(stream: TextIO | None) -> TextIO:
    """The same stream, except that what can't be written is lost without an error."""
    return cast(TextIO, _BestEffort(stream))


def log(line: str, *, stamped: bool = True) -> None:
    """For the few lines about starting, which no log level hides."""
    line = _prefixed(line)
    if _handler is None or not stamped:
        print(f"{line}\n", end="", file=best_effort(sys.stderr), flush=True)  # in one write
    else:
        _handler.handle(logger.makeRecord(logger.name, logging.INFO, "", 0, line, (), None))


def prefix_lines(prefix: str) -> None:
    """For a replica's process, since all write to one log."""
    global _prefix
    _prefix = prefix
    logger.addFilter(_add_prefix)


def _add_prefix(record: logging.LogRecord) -> bool:
    record.msg, record.args = _prefixed(record.getMessage()), ()
    return True


def _prefixed(text: str) -> str:
    return textwrap.indent(text, _prefix)


def make_streams_best_effort() -> None:
    """Only for a process that we own. It also protects libraries' output, and the exit status."""
    sys.stdout, sys.stderr = best_effort(sys.stdout), best_effort(sys.stderr)


def make_stderr_never_block() -> None:
    """For the server's processes, which must go on when nobody reads their log."""
    sys.stderr = cast(TextIO, _NeverBlocks(sys.stderr))


def configure_logging(level: str | int) -> None:
    """For the server's processes: each line gets its time and level. `level` is logging's."""
    global _handler
    _handler = _EveryLineStamped()
    logging.getLogger().handlers = [_handler]
    logging.getLogger("rankwise").setLevel(level)


def configured_level() -> int | None:
    return None if _handler is None else logger.getEffectiveLevel()
