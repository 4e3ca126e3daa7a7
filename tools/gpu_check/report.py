"""From the stages' runs to their verdicts, and to Markdown."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpu_check.processes import Run
from gpu_check.stages import Stage

PASSED, REHEARSED, NOT_RUN = "passed", "rehearsed", "not run"
# Of one stream of one stage, so that the report can be pasted into an issue.
_FIRST_CHARACTERS, _LAST_CHARACTERS = 3000, 5000
# Colours, and the lines that every dump of a process's stacks has.
_CLUTTER = re.compile(r'\x1b\[[0-9;]*[A-Za-z]|Extension modules: .*\n|  File .*/threading.py".*\n')
_TESTS_COUNTED = re.compile(r"^(\d+ \w+(, )?)+ in [\d.]+s", re.MULTILINE)


@dataclass(frozen=True)
class Result:
    stage: Stage
    verdict: str
    detail: str = ""
    run: Run | None = None

    @property
    def is_fault(self) -> bool:
        return self.verdict not in (PASSED, REHEARSED, NOT_RUN)


def judge(stage: Stage, run: Run, is_rehearsal: bool) -> Result:
    if run.status is None:
        return Result(stage, "TIMED OUT", "its output ends with every process's stack", run)
    if run.status < 0:
        return Result(stage, "CRASHED", signal.strsignal(-run.status) or "", run)
    found = _TESTS_COUNTED.search(run.stdout)
    counts = re.findall(r"\d+ (?:passed|failed|skipped|errors?)", found[0] if found else "")
    if run.status:
        return Result(stage, "FAILED", ", ".join(counts) or f"exit status {run.status}", run)
    if "skipped" in "".join(counts):  # what a test could not try is not proven
        return Result(stage, "INCOMPLETE", ", ".join(counts), run)
    if is_rehearsal and stage.stand_in:
        return Result(stage, REHEARSED, "; ".join([*counts, f"on {stage.stand_in}"]), run)
    return Result(stage, PASSED, ", ".join(counts), run)


def summary(results: Sequence[Result], is_rehearsal: bool) -> str:
    verdicts = [each.verdict.lower() for each in results]
    counts = ", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts))
    return f"Stages: {counts}." + " This is a rehearsal: nothing ran on a GPU." * is_rehearsal


def markdown(versions: Mapping[str, object], results: Sequence[Result], is_rehearsal: bool) -> str:
    parts = ["# Rankwise GPU check", summary(results, is_rehearsal), "## Versions"]
    parts.append(_block("\n".join(f"{name}: {value}" for name, value in versions.items())))
    rows = ["| Stage | Result | Seconds | Detail |", "|---|---|---|---|"]
    for each in results:
        seconds = f"{each.run.seconds:.0f}" if each.run else ""
        rows.append(f"| {each.stage.name} | {each.verdict} | {seconds} | {each.detail} |")
    parts += ["## Stages", "\n".join(rows)]
    for each in results:
        if each.run and (each.is_fault or each.stage.has_figures):
            streams = [each.run.stdout, each.run.stderr * each.is_fault]
            parts.append(f"## {each.stage.name}: {each.verdict}")
            parts += [_block(text) for text in streams if text.strip()]
    return "\n\n".join(parts) + "\n"


def _block(text: str) -> str:
    text = _CLUTTER.sub("", text).strip()
    if len(text) > _FIRST_CHARACTERS + _LAST_CHARACTERS:
        text = f"{text[:_FIRST_CHARACTERS]}\n[log.txt has the rest]\n{text[-_LAST_CHARACTERS:]}"
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
