"""A few of the chaos tool's seeds, and that the tool can fail."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from chaos.faults import FILLS, HARMS, INTERRUPTS, KINDS, Plan
from chaos.verdict import Outcome, Strike, Victim, complaints

from testkit import processes

# The one complaint that each plant must bring, if any.
PLANTS = {
    "sound": None,
    "hang": "hang: ",
    "wrong_result": "wrong result: the sum",
    "needless_error": "wrong ending: .*too slow",
    "leaked_process": r"leak: process \d+",
    "leaked_segment": "leak: .*memfd:rankwise-planted",
    "leaked_file": "leak: /dev/shm/rankwise-planted",
    "swallowed_interrupt": "lost interrupt: 0 of 1",
    "interrupt_lost_in_a_finalizer": "lost interrupt: 0 of 1",
    "child_in_the_terminals_group": "wrong result: Ctrl-C ended the child",
    "wrong_rank_blamed": "wrong blame: .* worker 1, .*rank 0 died",
    "timeout_by_the_wall_clock": "wrong ending: .*rank 1 is late",
    "no_second_start": "wrong ending: run again, .*locked",
    "bare_disk_error": "wrong blame: .*OSError: .*No space left",
    "named_disk_error": None,
    "disk_freed_in_time": None,
    "sound_refusal": None,
    "wrong_refusal": "wrong refusal: .*worker 1 is stuck",
    "stale_answer": "wrong result: another call's",
    "hang_after_interrupt": "hang: ",
}
SLOW_PLANTS = {
    "lost_checkpoint": "lost checkpoint: it resumed after 0 steps",
    "leaked_actor": r"leak: process \d+",
}


def chaos(*arguments, program=("-m", "chaos")):
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def check_no_harm(result):
    if result.returncode == 3 and "NOT RUN" in result.stdout:
        pytest.skip(f"the others did no harm, but some faults did not run:\n{result.stdout}")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.timeout(900)
def test_faults_do_no_harm():
    seeds = (6, 10, 34, 69, 77)
    result = chaos(*seeds)
    check_no_harm(result)
    assert f" faults in {len(seeds)} runs: " in result.stdout


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_as_many_faults_land_as_were_asked_for():
    result = chaos("--faults", 60)
    check_no_harm(result)
    assert int(re.search(r"(\d+) faults in \d+ runs", result.stdout)[1]) >= 60


@pytest.mark.heavy
def test_a_fault_that_cannot_run_is_no_pass():
    without_namespaces = """if True:
        import sys
        from chaos import __main__, disk
        disk._CLONE_NEWNS = 1  # the kernel refuses this flag, as a sandbox does the real one
        sys.exit(__main__.main())
    """
    result = chaos("--only", "fill", "--only", "mp", program=("-c", without_namespaces))
    assert result.returncode == 3
    assert "a full disk needs a mount namespace" in result.stdout
    assert "0 faults in 0 runs" in result.stdout


def start_plant(name):
    script = Path(__file__).with_name("planted_faults.py")
    return subprocess.Popen([sys.executable, script, name], stdout=subprocess.PIPE)


@pytest.fixture(scope="module")
def reports():
    programs = {name: start_plant(name) for name in PLANTS}
    return {name: json.loads(each.communicate()[0]) for name, each in programs.items()}


def check_report(report, pattern):
    if "unavailable" in report:
        pytest.skip(report["unavailable"])
    assert len(report["complaints"]) == bool(pattern), report
    assert not pattern or re.match(pattern, report["complaints"][0]), report


@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_defect_is_reported(reports, name):
    check_report(reports[name], PLANTS[name])


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", SLOW_PLANTS)
def test_a_defect_planted_in_training_or_ray_is_reported(name):
    check_report(json.loads(start_plant(name).communicate()[0]), SLOW_PLANTS[name])


def test_a_hang_shows_its_stacks_and_a_leak_is_cleared_away(reports):
    assert re.search(r"line \d+ in hang", reports["hang"]["log"])
    assert not processes.is_running(int(reports["leaked_process"]["complaints"][0].split()[-1]))


def test_only_faults_that_landed_count(reports):
    assert reports["no_second_start"]["strikes"] == 3
    assert reports["hang_after_interrupt"]["strikes"] == 1  # of two


def outcome_of(strikes, errors):
    errors = [{"kinds": [kind], "text": text, "ranks": ranks} for kind, text, ranks in errors]
    return Outcome(Plan.of(0), "/disk", strikes=strikes, errors=errors)


def killed(rank, must_be_survived=False):
    return Strike("kill", Victim(76 + rank, "worker", rank, False, must_be_survived))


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
    assert (complaints(outcome_of([killed(1)], errors)) == []) == is_fine


@pytest.mark.parametrize(
    ("strikes", "text", "ranks", "is_fine"),
    [
        ([killed(1), killed(2)], "late", [2], True),
        ([killed(1), killed(2)], "late", [1, 2], True),
        ([killed(1), killed(2)], "late", [0, 1], False),
        ([killed(1), killed(2)._replace(action="delay")], "late", [2], False),
        ([killed(1, True), killed(2, True)], "late", [2], False),
        ([Strike("suspend")], "late", [1], False),
        ([Strike("fill")], "/disk/run/checkpoint_3: No space left on device", [], True),
        ([Strike("fill")], "/disk/run/metrics.jsonl: No space left on device", [], False),
        ([Strike("fill")], "No space left on device", [], False),
        ([killed(1)], "/disk/run/checkpoint_3: No space left on device", [], False),
    ],
)
def test_an_error_must_name_a_fault_that_may_end_the_run(strikes, text, ranks, is_fine):
    assert (complaints(outcome_of(strikes, [("RankwiseError", text, ranks)])) == []) == is_fine


def test_the_seeds_of_500_faults_bring_every_kind():
    plans = [Plan.of(seed) for seed in range(220)]
    assert plans[5] == Plan.of(5)
    assert {(plan.workload, plan.launcher) for plan in plans} == set(KINDS)
    actions = {*HARMS, *INTERRUPTS, "delay", "suspend"}
    for word in ("collectives", "graph", "training", "server", "replicas", "ray"):
        assert actions <= set().union(*(plan.words for plan in plans if word in plan.words)), word
    assert all(any(plan.count(fill) for plan in plans) for fill in FILLS)
    suspensions = [(p, f) for p in plans for f in p.faults if f.action == "suspend"]
    assert all(fault.pause > plan.timeout for plan, fault in suspensions)
