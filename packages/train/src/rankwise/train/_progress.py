"""Showing a run: a live table on a terminal, and plain lines elsewhere."""

import sys
import time
from typing import Any

from rankwise.train._protocol import Printed
from rankwise.train._storage.logs import scalars

_LINE_SECONDS = 5.0
_MOST_METRICS = 12


def print_line(rank: int, printed: Printed) -> None:
    print(f"[rank {rank}] {printed.line}", file=getattr(sys, printed.stream), flush=True)


class Progress:
    def __init__(self, name: str) -> None:
        self._name, self._start = name, time.monotonic()
        self._facts: dict[str, object] = {"workers": "starting"}
        self._metrics: dict[str, Any] = {}
        self._printed_at = -_LINE_SECONDS
        self._is_printed = True
        self._live = None
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            self._live = Live(
                console=Console(stderr=True, soft_wrap=True),
                get_renderable=self._table,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._live.start()

    def note(self, text: str) -> None:
        print(f"[{self._name}] {text}", file=sys.stderr, flush=True)

    def update(self, metrics: dict[str, Any] | None = None, **facts: object) -> None:
        self._facts = self._facts | facts
        if metrics is not None:
            self._metrics, self._is_printed = metrics, False
            if time.monotonic() - self._printed_at >= _LINE_SECONDS:
                self._print()

    def _rows(self) -> list[tuple[str, str]]:
        shown = list(scalars(self._metrics))[:_MOST_METRICS]
        return [(name, f"{v:.6g}" if isinstance(v, float) else str(v)) for name, v in shown]

    def _print(self) -> None:
        if self._live is None and not self._is_printed:
            self._printed_at, self._is_printed = time.monotonic(), True
            values = " ".join(f"{name}={value}" for name, value in self._rows())
            self.note(f"round {self._facts['round']}: {values}")

    def _table(self) -> Any:
        from rich.table import Column, Table
        from rich.text import Text  # so that a name is never read as markup

        table = Table(Column(Text(self._name)), f"{time.monotonic() - self._start:.0f} s")
        for section in (self._facts.items(), self._rows()):
            for name, value in section:
                table.add_row(Text(name), Text(str(value)))
            table.add_section()
        return table

    def close(self) -> None:
        self._print()
        if self._live is not None:
            self._live.stop()
