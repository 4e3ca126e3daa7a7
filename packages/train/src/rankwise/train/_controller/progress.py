"""Shows a run's progress: a live table on a terminal, and plain lines elsewhere."""

import contextlib
import os
import sys
import time
from typing import Any, TextIO

from rankwise.train._storage.metrics import loggable, scalars

_LINE_SECONDS = 5.0
_MOST_METRICS = 12


def write_text(stream: TextIO | None, text: str) -> None:
    """Never fails the run: the stream may be closed, full, broken or unable to encode `text`."""
    if stream is None:
        return
    with contextlib.suppress(OSError, ValueError):
        try:
            try:
                stream.write(text)
            except UnicodeEncodeError:
                encoding = getattr(stream, "encoding", None) or "ascii"
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except BrokenPipeError:
            # The reader is gone for good, and Python would fail on the buffered text at exit.
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), stream.fileno())


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (ValueError, AttributeError):  # it is closed, or only has `write`
        return False


class Progress:
    def __init__(self, name: str) -> None:
        self._name, self._start = name, time.monotonic()
        self._status: dict[str, object] = {"workers": "starting"}
        self._metrics: dict[str, Any] = {}
        self._printed_at = -_LINE_SECONDS
        self._is_printed = True
        self._live = None
        if _is_terminal(sys.stderr):
            from rich.console import Console
            from rich.live import Live

            self._live = Live(
                console=Console(stderr=True, soft_wrap=True),
                get_renderable=self._table,
                redirect_stdout=_is_terminal(sys.stdout),
            )
            self._live.start()

    def note(self, text: str) -> None:
        write_text(sys.stderr, f"[{self._name}] {text}\n")

    def update(self, metrics: dict[str, Any] | None = None, **status: object) -> None:
        self._status = self._status | status
        if metrics is not None:
            self._metrics, self._is_printed = loggable(metrics), False
            if time.monotonic() - self._printed_at >= _LINE_SECONDS:
                self._print()

    def _rows(self) -> list[tuple[str, str]]:
        shown = list(scalars(self._metrics))[:_MOST_METRICS]
        return [(name, f"{v:.6g}" if isinstance(v, float) else str(v)) for name, v in shown]

    def _print(self) -> None:
        if self._live is None and not self._is_printed:
            self._printed_at, self._is_printed = time.monotonic(), True
            values = " ".join(f"{name}={value}" for name, value in self._rows())
            self.note(f"round {self._status['round']}: {values}")

    def _table(self) -> Any:
        from rich.table import Column, Table
        from rich.text import Text  # so that a name is never read as markup

        table = Table(Column(Text(self._name)), f"{time.monotonic() - self._start:.0f} s")
        for section in (self._status.items(), self._rows()):
            for name, value in section:
                table.add_row(Text(name), Text(str(value)))
            table.add_section()
        return table

    def close(self) -> None:
        self._print()
        if self._live is not None:
            with contextlib.suppress(OSError, ValueError):  # the terminal may be gone
                self._live.stop()
