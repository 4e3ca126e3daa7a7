"""Judging what was seen. Nothing here acts."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chaos.faults import FILLS, HARMS, Plan

# What Rankwise adds to a timeout before it ends a frozen worker. Ray takes half as long again.
_FROZEN_GRACE_SECONDS = 5.0
_DEATH_NOTICED_SECONDS = 2.0
_MARGIN_SECONDS = 5.0

Error = dict[str, Any]  # its kinds, its text, and the ranks that it blames


class Victim(NamedTuple):
    pid: int
    role: str
    rank: int  # among its siblings
    is_root: bool
    must_be_survived: bool

    def __str__(self) -> str:
        return f"worker {self.rank}" if self.role == "worker" else self.role


class Strike(NamedTuple):
    """A fault that landed."""

    action: str
    victim: Victim | None = None
    is_due: bool = False  # an interrupt that came before the end, and so must be raised

    @property
    def loses_driver(self) -> bool:
        return self.action in HARMS and self.victim.is_root

    def __str__(self) -> str:
        return f"{self.action.removesuffix('-worker')} {self.victim or ''}".strip()


@dataclass
class Outcome:
    plan: Plan
    storage: str = ""
    catches_interrupts: bool = False
    strikes: list[Strike] = field(default_factory=list)
    has_hung: bool = False
    is_finished: bool = False
    interrupts: int = 0  # how many the driver saw
    errors: list[Error] = field(default_factory=list)
    rerun_errors: list[Error] | None = None  # of a second driver, if there was one
    refusals: list[Error] = field(default_factory=list)  # by objects that were interrupted
    wrong: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)

    def struck_by(self, *actions: str) -> list[Strike]:
        return [strike for strike in self.strikes if strike.action in actions]

    @property
    def has_lost_driver(self) -> bool:
        was_stopped = self.interrupts and not self.catches_interrupts
        return bool(was_stopped or any(strike.loses_driver for strike in self.strikes))


def allowance(outcome: Outcome, wind_down: float) -> float:
    """How long a workload may sit idle after the strikes so far."""
    frozen = outcome.plan.timeout + _FROZEN_GRACE_SECONDS
    frozen *= 1.5 if outcome.plan.launcher == "ray" else 1
    setbacks = outcome.struck_by(*HARMS, *FILLS)
    noticing = sum(frozen if s.action == "freeze" else _DEATH_NOTICED_SECONDS for s in setbacks)
    return noticing + max(1, len(setbacks)) * wind_down + _MARGIN_SECONDS


def ending(outcome: Outcome) -> str:
    if complaints(outcome):
        return "FAILED"
    if outcome.rerun_errors is not None:
        return "finished when run again"
    if outcome.is_finished:
        return "finished"
    return "ended with the driver" if outcome.has_lost_driver else "named the victim"


def complaints(outcome: Outcome) -> list[str]:
    found = [f"wrong result: {what}" for what in dict.fromkeys(outcome.wrong)]
    found += [f"lost checkpoint: {what}" for what in dict.fromkeys(outcome.lost)]
    if (due := sum(strike.is_due for strike in outcome.strikes)) > outcome.interrupts:
        found.append(f"lost interrupt: {outcome.interrupts} of {due} raised KeyboardInterrupt")
    if outcome.has_hung:
        return [*found, "hang: it did not end within its deadline"]
    if unnamed := [each for each in outcome.refusals if not _names_interrupt(each, outcome)]:
        found.append(f"wrong refusal: it does not name the interrupt ({_quote(unnamed)})")
    found += _about_the_ending(outcome)
    if outcome.rerun_errors is not None and (outcome.rerun_errors or not outcome.is_finished):
        found.append(f"wrong ending: run again, it should finish ({_quote(outcome.rerun_errors)})")
    return found + [f"leak: {what}" for what in outcome.leaks]


def _about_the_ending(outcome: Outcome) -> list[str]:
    if not outcome.errors:
        has_result = outcome.is_finished and outcome.rerun_errors is None
        if has_result or outcome.has_lost_driver:  # then nobody is left to say why
            return []
        return ["wrong ending: neither a result nor an error"]
    victims = [strike.victim for strike in outcome.struck_by(*HARMS) if not strike.loses_driver]
    was_full, texts = outcome.struck_by(*FILLS), _quote(outcome.errors)
    # A full disk may use up the recoveries that were meant for the victims.
    if not was_full and all(victim.must_be_survived for victim in victims):
        return [f"wrong ending: it should not have failed ({texts})"]
    if all(
        _names_victims(error, victims) or (was_full and _names_disk(error, outcome.storage))
        for error in outcome.errors
    ):
        return []
    causes = [f"{victim}, pid {victim.pid}" for victim in victims]
    causes += ["the full disk and a path on it that is no log"] if was_full else []
    return [f"wrong blame: the error does not name {', or '.join(causes)} ({texts})"]


def _quote(errors: list[Error]) -> str:
    return "; ".join(f"{error['kinds'][0]}: {error['text']}" for error in errors)


def _names_victims(error: Error, victims: list[Victim]) -> bool:
    if not {"RankwiseError", "TimeoutError"} & set(error["kinds"]):
        return False
    ranks = {victim.rank for victim in victims if victim.role == "worker"}
    return any(_names(error, victim, ranks) for victim in victims)


def _names(error: Error, victim: Victim, harmed_ranks: set[int]) -> bool:
    if "supervisor" in victim.role:  # its workers die with it, and may be named in its place
        return bool(re.search(r"supervisor|\bdied\b", error["text"]))
    if victim.role == "node":
        return bool(re.search(r"\b(node|died)\b", error["text"]))
    if victim.role == "worker" and error["ranks"]:
        return set(error["ranks"]) <= harmed_ranks
    name = rf"(rank|worker) {victim.rank}" if victim.role == "worker" else victim.role
    return bool(re.search(rf"\b(pid {victim.pid}|{name})\b", error["text"]))


def _names_disk(error: Error, storage: str) -> bool:
    """A log that can't be written may only warn."""
    text = error["text"]
    is_about_a_log = re.search(r"metrics\.jsonl|tensorboard", text)
    is_named = storage in text and "No space left" in text
    return "RankwiseError" in error["kinds"] and is_named and not is_about_a_log


def _names_interrupt(refusal: Error, outcome: Outcome) -> bool:
    if "RankwiseError" not in refusal["kinds"] or "WorkerDiedError" in refusal["kinds"]:
        return False
    if "PeerLostError" in refusal["kinds"]:  # the driver is rank 0, and Ctrl-C reaches all ranks
        return refusal["ranks"] == [0] or bool(outcome.struck_by("ctrl-c"))
    return "ClosedError" in refusal["kinds"] or bool(re.search("(?i)interrupt", refusal["text"]))
