"""What a seed stands for. Nothing here acts."""

import random
from dataclasses import dataclass, replace

HARMS = ("kill", "freeze", "interrupt-worker")  # the victim may be lost
INTERRUPTS = ("interrupt", "ctrl-c")  # SIGINT to the driver alone, and to its process group
FILLS = ("fill", "fill-briefly")

# Runs in each hundred seeds, by workload and launcher. Servers and Ray cost the most CPU.
KINDS = {
    ("replicas", "mp"): 9,
    ("replicas", "ray"): 2,
    ("collectives", "mp"): 13,
    ("graph", "mp"): 12,
    ("training", "mp"): 15,
    ("keeping", "mp"): 11,
    ("notebook_communicator", "mp"): 4,
    ("notebook_graph", "mp"): 4,
    ("notebook_group", "mp"): 3,
    ("notebook_llm", "mp"): 3,
    ("server", "mp"): 12,
    ("collectives", "ray"): 3,
    ("graph", "ray"): 3,
    ("training", "ray"): 3,
    ("keeping", "ray"): 1,
    ("notebook_graph", "ray"): 1,
    ("notebook_group", "ray"): 1,
}
_ACTIONS = {
    "kill": 4,
    "freeze": 3,
    "delay": 2,
    "suspend": 4,
    "interrupt-worker": 2,
    "interrupt": 1,
    "ctrl-c": 1,
}
_DISK_ACTIONS = {"fill": 3, "fill-briefly": 2}

# A fault comes up to this many seconds after a milestone. The clock alone would put most faults
# into the import of torch, and none into the milliseconds in which ranks meet or part.
_WINDOWS = {"launched": 3.0, "forked": 1.0, "working": 0.4, "stopping": 0.1}
_FOLLOWING_WINDOW = 0.15
_NOTEBOOK_WINDOW = 0.05
# How long the `keeping` workload takes over a commit, and over `keep` in a recovery.
_COMMIT_WINDOW, _RESTORE_WINDOW = 0.03, 0.12
_SUSPENDED_WORK_SECONDS = 4.0

_SHORT_TIMEOUT, _LONG_TIMEOUT = 5.0, 300.0
# A suspension outlasts the short timeout, and may outlast the 5 s that a frozen worker gets more.
_PAUSES = {"delay": (0.05, 2.0), "suspend": (6.0, 12.0), "fill-briefly": (0.02, 0.3)}


@dataclass(frozen=True)
class Fault:
    action: str
    # Besides those of _WINDOWS: "struck" is the end of the fault before, and "armed" is a
    # notebook's next cell. "committing" and "restoring" are the next commit and recovery of kept
    # state. For a later fault, "working" is work done since the one before.
    milestone: str
    after: float = 0.0
    victim: float = 0.0  # where it stands among the processes that run then, from 0 to 1
    pause: float = 0.0  # how long the fault lasts, if it ends


@dataclass(frozen=True)
class Plan:
    """The faults of one run, in their order."""

    seed: int
    workload: str
    launcher: str
    variant: int  # from which the workload picks its backend and the like
    faults: tuple[Fault, ...]

    @classmethod
    def of(cls, seed: int) -> "Plan":
        deck = [kind for kind, runs in KINDS.items() for _ in range(runs)]
        random.Random(f"deck {seed // len(deck)}").shuffle(deck)
        workload, launcher = deck[seed % len(deck)]
        draw = random.Random(seed)
        if workload.startswith("notebook"):
            faults = _notebook_faults(draw)
        else:
            faults = _faults(draw, workload, launcher)
        return cls(seed, workload, launcher, draw.randrange(12), tuple(faults))

    def count(self, *actions: str) -> int:
        return sum(fault.action in actions for fault in self.faults)

    @property
    def timeout(self) -> float:
        """For the workload's own settings. It is short only where a fault must outlast it."""
        return _SHORT_TIMEOUT if self.count("freeze", "suspend") else _LONG_TIMEOUT

    @property
    def work_seconds(self) -> float:
        """Long enough for all of the faults, and for a suspension to find ranks deep in a wait."""
        if self.count("suspend"):
            return _SUSPENDED_WORK_SECONDS
        return _WINDOWS["working"] + 2 * _FOLLOWING_WINDOW * (len(self.faults) - 1)

    @property
    def words(self) -> set[str]:
        return {self.workload, self.launcher, *(fault.action for fault in self.faults)}

    def sooner(self) -> "Plan | None":
        """For a workload that was over before the first fault came."""
        first = self.faults[0]
        if first.after > 0.01:
            first = replace(first, after=first.after / 8)
        elif first.milestone == "stopping":
            first = replace(first, milestone="working")
        else:
            return None
        return replace(self, faults=(first, *self.faults[1:]))

    def __str__(self) -> str:
        first = self.faults[0]
        moment = f"{first.after:.3f} s after {first.milestone}"
        return f"seed {self.seed}: {self.workload} on {self.launcher}, {moment}"


def _notebook_faults(draw: random.Random) -> list[Fault]:
    """Many, because few moments are the wrong one for an interrupt."""
    return [
        Fault(draw.choice(INTERRUPTS), "armed", draw.uniform(0, _NOTEBOOK_WINDOW))
        for _ in range(draw.randint(4, 8))
    ]


def _faults(draw: random.Random, workload: str, launcher: str) -> list[Fault]:
    actions = _ACTIONS | (_DISK_ACTIONS if workload == "training" else {})
    # Ray's workers are known only once they work.
    (milestone,) = draw.choices(list(_WINDOWS), (1, 3 if launcher == "mp" else 0, 5, 2))
    share = draw.random() ** (1 if milestone in ("launched", "working") else 3)
    after = share * _WINDOWS[milestone]
    if workload == "keeping":
        actions["kill"] *= 4
        if draw.random() < 0.6:
            milestone, after = "committing", draw.uniform(0, _COMMIT_WINDOW)
    faults = []
    for action in draw.choices(list(actions), list(actions.values()), k=draw.randint(1, 3)):
        pause = draw.uniform(*_PAUSES.get(action, (0, 0)))
        faults.append(Fault(action, milestone, after, draw.random(), pause))
        if action in (*INTERRUPTS, "fill") or milestone == "stopping":
            break
        # Where nothing recovers, a harm can only be followed while the workload winds down.
        recovers = workload in ("training", "keeping", "server", "replicas")
        goes_on = recovers or not any(f.action in HARMS for f in faults)
        milestone = draw.choice(("struck", "working")) if goes_on else "struck"
        after = draw.uniform(0, _FOLLOWING_WINDOW)
        if workload == "keeping" and action in HARMS and draw.random() < 0.6:
            milestone, after = "restoring", draw.uniform(0, _RESTORE_WINDOW)
    return faults
