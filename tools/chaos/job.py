"""One run of a workload: its settings, and the journal that all of its processes write."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chaos.faults import Plan

_WORK_LEFT_SECONDS = 0.5


@dataclass(frozen=True)
class Job:
    folder: Path
    plan: Plan

    @property
    def log(self) -> Path:
        """What the processes print."""
        return self.folder / "log"

    @property
    def storage(self) -> Path:
        """The folder whose disk may fill."""
        return self.folder / "storage"

    def note(self, kind: str, value: object = True) -> None:
        with open(self.folder / "journal", "ab", buffering=0) as journal:
            journal.write(f"{kind}\t{json.dumps(value)}\n".encode())

    def noted(self, kind: str) -> list[Any]:
        with open(self.folder / "journal", "a+b", buffering=0) as journal:
            journal.seek(0)
            *lines, _ = journal.read().split(b"\n")
        start = f"{kind}\t".encode()
        return [json.loads(line[len(start) :]) for line in lines if line.startswith(start)]

    def expect(self, holds: object, what: str) -> None:
        if not holds:
            self.note("wrong", what)

    def note_worker(self, rank: int, pid: int | None = None) -> None:
        """Ray's workers can't be told by their place among the processes."""
        self.note("worker", [pid or os.getpid(), rank])

    def pace(self, step: int, steps: int) -> None:
        """Marks the milestones, and makes the work last without using a core.

        Only one rank should call it in a step, so that the others are struck while they wait.
        """
        self.note("working")
        if step == steps - 1:
            self.note("stopping")
        start = time.monotonic()
        time.sleep(self.plan.work_seconds / steps)
        # A sleep runs out during a suspension. Real work wouldn't, and the others would wait on.
        if time.monotonic() - start > self.plan.timeout:
            time.sleep(_WORK_LEFT_SECONDS)

    def note_error(self, error: BaseException, kind: str = "error") -> None:
        kinds = [each.__name__ for each in type(error).__mro__]
        ranks = [error.rank] if hasattr(error, "rank") else getattr(error, "missing_ranks", [])
        self.note(kind, {"kinds": kinds, "text": str(error), "ranks": ranks})


@dataclass(frozen=True)
class Workload:
    """Whichever process sees the last result notes "finished"."""

    drive: Callable[[Job], None]  # the root of the processes that can be victims
    wind_down: float  # the stated seconds from a failure that is noticed to the end, or to recovery
    roles: tuple[str, ...] = ("driver", "supervisor", "worker")  # by depth
    # Whether the loss of a process in this role, with the job where it is, must change nothing.
    survives: Callable[[str, Job], bool] = lambda role, job: False
    resumes: bool = False  # a second driver finishes what the first could not
    catches_interrupts: bool = False  # and goes on to the end
    client: Callable[[Job, int], None] | None = None  # runs beside the driver, and gets its pid
    nodes: int = 1  # of its Ray cluster; all but the head can be victims
    is_command: bool = False  # which finds Ray by RAY_ADDRESS, and connects by itself
