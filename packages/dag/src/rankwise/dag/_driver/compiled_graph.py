"""The user's handle to a running graph."""

import json
import warnings
from pathlib import Path
from typing import Any, Self

from rankwise.dag._driver.monitor import Monitor
from rankwise.dag._driver.results import Collector, ResultRef
from rankwise.dag._driver.submitter import Submitter
from rankwise.dag._driver.trace import chrome_trace
from rankwise.dag._planning.plan import Plan


class CompiledGraph:
    """Made by `dag.compile`. Any thread may use it."""

    def __init__(
        self, plan: Plan, monitor: Monitor, max_unread_bytes: int, trace: Path | None
    ) -> None:
        self.plan = plan
        self._monitor, self._trace = monitor, trace
        collector = Collector(plan, monitor)
        # Each ResultRef holds the collector, so the loops run on while any result is referenced.
        monitor.stop_when_dropped(collector)
        self._submitter = Submitter(plan, monitor, collector, max_unread_bytes)
        self._is_torn_down = False

    def execute(self, /, *args: Any, **kwargs: Any) -> ResultRef:
        """Starts an execution, and returns at once unless the graph's channels are full."""
        return self._submitter.send_plain(args, kwargs) or self._submitter.submit(args, kwargs)

    def visualize(self, filename: str | Path | None = None, *, format: str | None = None) -> str:
        """Draws the graph as "text" or "svg", and writes it to `filename`. ".svg" implies SVG."""
        from rankwise.dag._planning import visualization

        format = format or ("svg" if filename and Path(filename).suffix == ".svg" else "text")
        if format not in ("text", "svg"):
            raise ValueError(f"format must be 'text' or 'svg', not {format!r}")
        drawn = (visualization.as_svg if format == "svg" else visualization.as_text)(self.plan)
        if filename:
            Path(filename).write_text(drawn, encoding="utf-8")
        return drawn

    def teardown(self, timeout: float = 5.0) -> None:
        """Stops the loops and abandons executions under way; actors live on. Can be repeated."""
        if self._is_torn_down:
            return
        running = self._monitor.stop_and_wait(timeout)
        if self._trace is not None and running is not None:
            self._trace.write_bytes(json.dumps(chrome_trace(self._monitor.spans)).encode())
        self._is_torn_down = True  # only now, so that an interrupted teardown can be finished
        if running:
            warnings.warn(
                f"{', '.join(running)} did not stop within {timeout:g} s; "
                "each will stop when the method that it is running, or waiting for, returns",
                stacklevel=2,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Whoever pressed Ctrl-C doesn't want to wait for a slow method.
        if kind is KeyboardInterrupt:
            self.teardown(0.5)
        self.teardown()
