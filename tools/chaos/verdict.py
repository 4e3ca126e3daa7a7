"""Judging what was seen. Nothing here acts."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chaos.faults import Fault

# What Rankwise adds to a timeout before it ends a frozen worker.
_FROZEN_GRACE_SECONDS = 5.0
_MARGIN_SECONDS = 5.0


class Victim(NamedTuple):
    pid: int
    role: str
    rank: int  # among its siblings
    is_root: bool
    must_be_survived: bool

    def __str__(self) -> str:
        return f"worker {self.rank}" if self.role == "worker" else self.role


@dataclass
class Outcome:
    fault: Fault
    victim: Victim
    has_hung: bool = False
    is_finished: bool = False
    errors: list[dict[str, Any]] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)


def allowance(fault: Fault, wind_down: float) -> float:
    """How long a workload may sit idle after the fault."""
    notice = {"kill": 2.0, "freeze": fault.timeout + _FROZEN_GRACE_SECONDS, "delay": 0.0}
    return notice[fault.action] + wind_down + _MARGIN_SECONDS


def complaints(outcome: Outcome) -> list[str]:
    found = [f"wrong result: {what}" for what in outcome.wrong]
    if outcome.has_hung:
        return [*found, "hang: it did not end within its deadline"]
    return [*found, *_about_the_ending(outcome), *(f"leak: {what}" for what in outcome.leaks)]


def _about_the_ending(outcome: Outcome) -> list[str]:
    victim, is_delay = outcome.victim, outcome.fault.action == "delay"
    texts = "; ".join(f"{error['kinds'][0]}: {error['text']}" for error in outcome.errors)
    if is_delay or victim.must_be_survived:
        is_whole = outcome.is_finished and not outcome.errors
        return [] if is_whole else [f"wrong ending: it should have finished ({texts})"]
    if victim.is_root:
        return []  # nobody is left to say why
    if not outcome.errors:
        return [] if outcome.is_finished else ["wrong ending: neither a result nor an error"]
    if all(_names(error, victim) for error in outcome.errors):
        return []
    return [f"wrong ending: the error does not name {victim}, pid {victim.pid} ({texts})"]


def _names(error: dict[str, Any], victim: Victim) -> bool:
    if not {"RankwiseError", "TimeoutError"} & set(error["kinds"]):
        return False
    if "supervisor" in victim.role:  # its workers die with it, and may be named in its place
        return bool(re.search(r"supervisor|\bdied\b", error["text"]))
    if victim.role == "worker" and error["ranks"]:
        return bool(error["ranks"] == [victim.rank])
    name = rf"(rank|worker) {victim.rank}" if victim.role == "worker" else victim.role
    return bool(re.search(rf"\b(pid {victim.pid}|{name})\b", error["text"]))
