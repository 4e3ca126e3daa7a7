"""A running graph, as its user holds it."""

import json
import os
import threading
import warnings
import weakref
from pathlib import Path
from typing import Any, Self

from rankwise.comm import ClosedError, PeerLostError, RankwiseError
from rankwise.comm._channels import Writer
from rankwise.comm._channels.codec import Frames
from rankwise.comm._waiting import PAUSE_SECONDS
from rankwise.dag._driver.crew import Crew
from rankwise.dag._driver.inputs import Inputs
from rankwise.dag._driver.results import Collector, ResultRef
from rankwise.dag._driver.trace import chrome_trace
from rankwise.dag._driver.turns import Turn
from rankwise.dag._planning.model import Plan

_TORN_DOWN = "the graph was torn down; compile it again"


class CompiledGraph:
    """Made by `dag.compile`. Any thread may use it."""

    def __init__(self, plan: Plan, crew: Crew, max_unread_bytes: int, trace: Path | None) -> None:
        self.plan = plan
        self._crew, self._max_unread_bytes, self._trace = crew, max_unread_bytes, trace
        self._inputs = Inputs((plan._edges[index], writer) for index, writer in crew.inputs.items())
        position = {plan._edges[index].node: i for i, index in enumerate(crew.outputs)}
        picks = [position[node] for node in plan._outputs]
        self._collector = Collector(crew, list(crew.outputs.values()), picks, plan._returns_list)
        on_nccl = [a for group in plan.groups if group.backend == "nccl" for a in group.actors]
        self._submitting = Turn(on_nccl, self._collector) if on_nccl else threading.Lock()
        self._is_torn_down = False
        # Results hold the collector, so the loops outlive this object while one is awaited.
        weakref.finalize(self._collector, _abandon, crew, os.getpid())

    def execute(self, /, *args: Any, **kwargs: Any) -> ResultRef:
        """Starts an execution, and returns at once unless the graph's channels are full."""
        messages = self._inputs.messages(args, kwargs)
        collector = self._collector
        with self._submitting:
            if self._is_torn_down:
                raise ClosedError(_TORN_DOWN)
            if collector.unread_bytes() > self._max_unread_bytes:
                raise RankwiseError(
                    f"unread results take {collector.unread_bytes():,} bytes, over the limit of "
                    f"{self._max_unread_bytes:,}; get() or drop some, or raise max_unread_bytes"
                )
            ref = ResultRef(collector)
            if collector.failure is None:
                self._submit(messages)
            if collector.failure is None:
                collector.pending.append(ref)
            else:
                collector.fail(ref)
        return ref

    def _submit(self, messages: list[tuple[Frames, list[Writer]]]) -> None:
        collector, is_whole = self._collector, True
        try:
            for frames, writers in messages:
                for writer in writers:
                    pause = 0.0
                    while not writer.put(frames, pause):
                        # Actors can't take input while their results have nowhere to go.
                        pause = 0.0 if collector.make_room() else PAUSE_SECONDS
                        if collector.failure is not None:
                            return
                    is_whole = False
        except (ClosedError, PeerLostError) as symptom:
            collector.failure = collector.failure or self._crew.diagnose(symptom)
        except BaseException as error:
            if not is_whole:
                collector.failure = ClosedError(
                    f"{type(error).__name__} left an execution half submitted; compile again"
                )
            raise

    def visualize(self, filename: str | Path | None = None, *, format: str | None = None) -> str:
        """The graph as "text" or "svg", also written to `filename`, whose suffix can pick."""
        from rankwise.dag._planning import drawing

        format = format or ("svg" if filename and Path(filename).suffix == ".svg" else "text")
        if format not in ("text", "svg"):
            raise ValueError(f"format must be 'text' or 'svg', not {format!r}")
        drawn = drawing.as_svg(self.plan) if format == "svg" else drawing.as_text(self.plan)
        if filename:
            Path(filename).write_text(drawn, encoding="utf-8")
        return drawn

    def teardown(self, timeout: float = 5.0) -> None:
        """Stops the loops and abandons executions under way; actors live on. Can be repeated."""
        was_torn_down, self._is_torn_down = self._is_torn_down, True
        if was_torn_down:
            return
        self._collector.close(ClosedError(_TORN_DOWN))
        self._crew.dismiss()
        if running := self._crew.await_end(timeout):
            warnings.warn(
                f"{', '.join(running)} did not stop within {timeout:g} s; "
                "a loop stops once the method that it is in, or waits for, returns",
                stacklevel=2,
            )
        if self._trace is not None:
            self._trace.write_text(json.dumps(chrome_trace(self._crew.spans())))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Whoever pressed Ctrl-C doesn't want to wait for a slow method.
        if kind is KeyboardInterrupt:
            self.teardown(0.5)
        self.teardown()


def _abandon(crew: Crew, pid: int) -> None:
    if os.getpid() == pid:  # a forked child that exits must not speak for its parent
        crew.dismiss()
        crew.await_end(0.0)
