"""Running the stages in turn, within one time limit, with the report up to date after each."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpu_check import ROOT, processes, report
from gpu_check.report import NOT_RUN, Result
from gpu_check.stages import Stage, seconds_for, why_not

_MACHINE = Stage("versions", 10, ("-m", "gpu_check.machine"))
_LEAST_SECONDS = 1.0


def environment_with(packages: Path | None) -> dict[str, str]:
    """No stage may reach a hub or a Ray cluster, nor take Triton's interpreter for a GPU."""
    unwanted = ("RAY_ADDRESS", "TRITON_INTERPRET", "PYTEST_ADDOPTS")
    paths = [packages, ROOT / "tools", os.environ.get("PYTHONPATH")]
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
    }


class Check:
    def __init__(
        self, out: Path, environment: Mapping[str, str], deadline: float, is_rehearsal: bool
    ) -> None:
        self._out, self._environment, self._is_rehearsal = out, environment, is_rehearsal
        self._deadline = deadline - processes.ENDING_SECONDS
        self._versions: dict[str, object] = {}
        self.results: dict[str, Result] = {}
        self.gpus = 0
        (out / "log.txt").write_text("")

    def run(self, stages: Sequence[Stage]) -> None:
        self._note(
            *(Result(each, NOT_RUN, "the check ended first") for each in [_MACHINE, *stages])
        )
        self._find_versions(stages)
        refusals = {each.name: why_not(each, self.gpus, self._is_rehearsal) for each in stages}
        if not (self.gpus or self._is_rehearsal):
            refusals[stages[0].name] = None  # it may say why there is none
        self._note(*(Result(each, NOT_RUN, why) for each in stages if (why := refusals[each.name])))
        waiting = [each for each in stages if not refusals[each.name]]
        while waiting:
            self._run_one(waiting.pop(0), waiting)

    def _find_versions(self, later: Sequence[Stage]) -> None:
        if run := self._run_one(_MACHINE, later):
            lines = [line for line in run.stdout.splitlines() if line.startswith('["')]
            self._versions = dict(map(json.loads, lines))
            self.gpus = int(str(self._versions.get("GPUs", 0)))

    def _run_one(self, stage: Stage, later: Sequence[Stage]) -> processes.Run | None:
        seconds = seconds_for(stage, later, self._deadline - time.monotonic())
        if seconds < _LEAST_SECONDS:
            self._note(Result(stage, "OUT OF TIME", "the earlier stages took all of it"))
            return None
        print(f"{stage.name}: ", end="", flush=True)
        arguments = (self._is_rehearsal and stage.rehearsal) or stage.on_gpu
        run = processes.run([sys.executable, *arguments], self._environment, seconds)
        with (self._out / "log.txt").open("a", encoding="utf-8") as log:
            log.write(f"===== {stage.name}\n{run.stdout}\n{run.stderr}\n")
        self._note(result := report.judge(stage, run, self._is_rehearsal))
        print(f"{result.verdict} in {run.seconds:.0f} s", flush=True)
        return run

    def _note(self, *results: Result) -> None:
        self.results.update((each.stage.name, each) for each in results)
        text = report.markdown(self._versions, list(self.results.values()), self._is_rehearsal)
        (self._out / "report.md").write_text(text, encoding="utf-8")
