"""What a seed stands for."""

import random
import signal
from dataclasses import dataclass, replace

WORKLOADS = ("collectives", "graph", "training", "server")
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "delay": signal.SIGSTOP}

# A fault comes up to this many seconds after a milestone. The clock alone would put most faults
# into the import of torch, and none into the milliseconds in which ranks meet or part.
_WINDOWS = {"launched": 3.0, "forked": 1.0, "working": 0.5, "stopping": 0.1}
_LONGEST_DELAY_SECONDS = 2.0


@dataclass(frozen=True)
class Fault:
    seed: int
    workload: str
    action: str
    milestone: str
    after: float
    victim: float  # where it stands among the processes that run then, from 0 to 1
    pause: float  # how long a delay lasts

    @classmethod
    def of(cls, seed: int) -> "Fault":
        """Any twelve seeds in a row bring each action to each workload."""
        draw = random.Random(seed)
        (milestone,) = draw.choices(list(_WINDOWS), weights=(1, 3, 4, 2))
        share = draw.random() ** (1 if milestone in ("launched", "working") else 3)
        return cls(
            seed,
            WORKLOADS[seed % len(WORKLOADS)],
            list(SIGNALS)[seed % len(SIGNALS)],
            milestone,
            share * _WINDOWS[milestone],
            draw.random(),
            draw.uniform(0.05, _LONGEST_DELAY_SECONDS),
        )

    @property
    def timeout(self) -> float:
        """For the workload's own settings. Only a freeze may need one to pass."""
        return 5.0 if self.action == "freeze" else 300.0

    def sooner(self) -> "Fault":
        """For a workload that was over before the fault came."""
        if self.after > 0.001:
            return replace(self, after=self.after / 4)
        milestones = list(_WINDOWS)
        return replace(self, milestone=milestones[max(0, milestones.index(self.milestone) - 1)])

    def __str__(self) -> str:
        return f"seed {self.seed}: {self.workload}, {self.after:.3f} s after {self.milestone}"
