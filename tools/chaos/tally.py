"""What the runs came to, in words. Nothing here acts."""

import collections
from dataclasses import dataclass, field

from chaos.faults import Plan


@dataclass(frozen=True)
class Report:
    """On one run."""

    plan: Plan
    ending: str
    actions: list[str] = field(default_factory=list)  # of the faults that landed
    story: str = ""
    complaints: list[str] = field(default_factory=list)
    log: str = ""
    cpu_seconds: float = 0.0

    def __str__(self) -> str:
        line = f"{self.plan}: {self.story}: {self.ending} ({self.cpu_seconds:.0f} s of CPU)"
        return "\n  ".join([line, *self.complaints])


def strikes(reports: list[Report]) -> int:
    return sum(len(report.actions) for report in reports)


def seeds_with(ending: str, reports: list[Report]) -> list[int]:
    return sorted(report.plan.seed for report in reports if report.ending == ending)


def summary(reports: list[Report]) -> str:
    runs = [report for report in reports if report.ending != "NOT RUN"]
    costs = collections.defaultdict(list)
    for report in runs:
        costs[f"{report.plan.workload} on {report.plan.launcher}"].append(report.cpu_seconds)
    lines = [
        f"  {kind}: {len(each)} runs, {sum(each) / len(each):.1f} s of CPU each"
        for kind, each in sorted(costs.items())
    ]
    lines.append("Faults: " + _counted([action for each in runs for action in each.actions]))
    lines.append(
        f"{strikes(runs)} faults in {len(runs)} runs: {_counted([each.ending for each in runs])}"
    )
    for ending in ("NOT RUN", "FAILED"):
        if seeds := seeds_with(ending, reports):
            lines.append(f"{ending}: seeds {' '.join(map(str, seeds))}")
    return "\n".join(lines)


def _counted(words: list[str]) -> str:
    return ", ".join(f"{n} {word}" for word, n in collections.Counter(words).most_common())
