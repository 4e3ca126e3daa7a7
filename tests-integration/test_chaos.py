"""A few of the chaos tool's seeds, and that the tool can fail."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from chaos.faults import SIGNALS, WORKLOADS, Fault
from chaos.verdict import Outcome, Victim, complaints

from testkit import processes

PLANTS = {
    "hang": "hang: ",
    "wrong_result": "wrong result: the sum",
    "needless_error": "wrong ending: .*too slow",
    "leaked_process": r"leak: process \d+",
    "leaked_segment": "leak: .*memfd:rankwise-planted",
    "leaked_file": "leak: /dev/shm/rankwise-planted",
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "seeds", [(12, 13, 18, 27), pytest.param(range(200, 224), marks=pytest.mark.heavy)]
)
def test_faults_do_no_harm(seeds):
    command = [sys.executable, "-m", "chaos", *map(str, seeds)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{len(seeds)} faults: " in result.stdout


def test_planted_defects_are_reported():
    script = Path(__file__).with_name("planted_faults.py")
    programs = {
        name: subprocess.Popen([sys.executable, script, name], stdout=subprocess.PIPE)
        for name in ["sound", *PLANTS]
    }
    reports = {name: json.loads(each.communicate()[0]) for name, each in programs.items()}
    assert reports["sound"][0] == []
    for name, pattern in PLANTS.items():
        (complaint,) = reports[name][0]
        assert re.match(pattern, complaint)
    assert re.search(r"line \d+ in hang", reports["hang"][1])
    assert not processes.is_running(int(reports["leaked_process"][0][0].split()[-1]))


@pytest.mark.parametrize(
    ("errors", "is_fine"),
    [
        ([("RankwiseError", "rank 0 waited for rank 1", [1])], True),
        ([("RankwiseError", "the worker (pid 77) died", [])], True),
        ([("RankwiseError", "rank 1 waited for rank 0", [0])], False),
        ([("RankwiseError", "rank 12 (pid 770) died", [])], False),
        ([("KeyError", "rank 1", [])], False),
        ([], False),
    ],
)
def test_an_error_must_name_the_victim(errors, is_fine):
    errors = [{"kinds": [kind], "text": text, "ranks": ranks} for kind, text, ranks in errors]
    outcome = Outcome(Fault.of(0), Victim(77, "worker", 1, False, False), errors=errors)
    assert (complaints(outcome) == []) == is_fine


def test_twelve_seeds_bring_each_action_to_each_workload():
    faults = [Fault.of(seed) for seed in range(5, 17)]
    assert len({(each.workload, each.action) for each in faults}) == len(WORKLOADS) * len(SIGNALS)
    assert faults[0] == Fault.of(5)
