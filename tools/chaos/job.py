"""One run of a workload: its settings, and the journal that all of its processes write."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    folder: Path
    seed: int
    timeout: float

    @property
    def log(self) -> Path:
        """What the processes print."""
        return self.folder / "log"

    def note(self, kind: str, value: object = True) -> None:
        with open(self.folder / "journal", "ab", buffering=0) as journal:
            journal.write(json.dumps([kind, value]).encode() + b"\n")

    def noted(self, kind: str) -> list[Any]:
        with open(self.folder / "journal", "a+") as journal:
            journal.seek(0)
            entries = [json.loads(line) for line in journal if line.endswith("\n")]
        return [value for each, value in entries if each == kind]

    def expect(self, holds: object, what: str) -> None:
        if not holds:
            self.note("wrong", what)

    def pace(self, step: int, steps: int) -> None:
        """Marks the milestones, and makes the work last without using a core."""
        if step == 0:
            self.note("working")
        if step == steps - 1:
            self.note("stopping")
        time.sleep(0.4 / steps)

    def note_error(self, error: BaseException) -> None:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        ranks = [error.rank] if hasattr(error, "rank") else getattr(error, "missing_ranks", [])
        self.note("error", {"kinds": kinds, "text": str(error), "ranks": ranks})


@dataclass(frozen=True)
class Workload:
    """Whichever process sees the last result notes "finished"."""

    drive: Callable[[Job], None]  # the root of the processes that can be victims
    wind_down: float  # the stated seconds from a failure that is noticed to the end, or to recovery
    roles: tuple[str, ...] = ("driver", "supervisor", "worker")  # by depth
    # Whether a fault in this role, with the job where it is, must leave the result whole.
    survives: Callable[[str, Job], bool] = lambda role, job: False
    resumes: bool = False  # a second driver finishes what a lost one began
    client: Callable[[Job, int], None] | None = None  # runs beside the driver, and gets its pid
