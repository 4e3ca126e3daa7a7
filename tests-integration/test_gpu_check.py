"""`tools/gpu-check`: what it makes of stages that go wrong, its stages, and its wheels."""

import ast
import os
import shutil
import signal
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from packaging.utils import parse_wheel_filename

from gpu_check import ROOT, report, wheels
from gpu_check.checking import Check, environment_with
from gpu_check.processes import ENDING_SECONDS, Run
from gpu_check.stages import STAGES, Stage, seconds_for, why_not
from testkit import processes

COMMAND = ROOT / "tools/gpu-check"
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def stage(name, source, **fields):
    arguments = ("-c", textwrap.dedent(source))
    return Stage(name, 1, arguments, arguments, **fields)


def table(folder):
    """The report's verdict and detail for each stage."""
    lines = section(folder, "Stages").splitlines()
    rows = [line.split(" | ") for line in lines if line.startswith("| ")]
    return {name[2:]: (verdict, detail[:-1].strip()) for name, verdict, _, detail in rows[1:]}


def section(folder, name):
    return (folder / "report.md").read_text().partition(f"\n## {name}")[2].partition("\n## ")[0]


def test_a_stage_that_fails_crashes_or_hangs_costs_only_itself(tmp_path, monkeypatch):
    hang = f"""
        import os, signal, time
        def stuck_here():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        if pid := os.fork():
            open({str(tmp_path / "pid")!r}, "w").write(str(pid))
        else:
            os.setsid()
        stuck_here()
    """
    stages = [
        stage("fails", "raise ValueError('```\\n# no heading')"),
        stage("crashes", "import ctypes; ctypes.string_at(0)"),
        stage("hangs", hang),
        Stage("GPU only", 1, ("-c", "")),
        stage("measures", "print('12 tokens a second')", stand_in="a double", has_figures=True),
    ]
    monkeypatch.setattr(
        "gpu_check.checking.seconds_for", lambda each, *_: 4 if each.name == "hangs" else 120
    )
    Check(tmp_path, environment_with(None), time.monotonic() + 500, True).run(stages)

    assert {name: verdict for name, (verdict, _) in table(tmp_path).items()} == {
        "versions": "passed",
        "fails": "FAILED",
        "crashes": "CRASHED",
        "hangs": "TIMED OUT",
        "GPU only": "not run",
        "measures": "rehearsed",
    }
    assert f"torch: {torch.__version__}" in section(tmp_path, "Versions")
    assert "````\nTraceback" in section(tmp_path, "fails")
    assert "in string_at" in section(tmp_path, "crashes")
    assert "in stuck_here" in section(tmp_path, "hangs")
    assert "12 tokens a second" in section(tmp_path, "measures")
    processes.await_end([int((tmp_path / "pid").read_text())])


def test_stages_that_have_no_time_left_are_not_started(tmp_path):
    late = stage("late", f"open({str(tmp_path / 'ran')!r}, 'w')")
    Check(tmp_path, environment_with(None), time.monotonic(), True).run([late])
    assert table(tmp_path)["late"][0] == "OUT OF TIME"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("hanging", [0, 1, 2, len(STAGES)])
def test_hangs_never_pass_the_limit_and_two_cost_no_other_stage(hanging):
    left = 9 * 60 - 30 - ENDING_SECONDS  # after the wheels and the versions
    for index, each in enumerate(STAGES):
        seconds = seconds_for(each, STAGES[index + 1 :], left)
        assert seconds <= left
        assert seconds >= each.usual_seconds - 2 * ENDING_SECONDS or hanging > 2
        left -= seconds + ENDING_SECONDS if index < hanging else min(seconds, each.usual_seconds)


def test_a_skipped_test_proves_nothing():
    run = Run(0, 1.0, "s.\n1 passed, 1 skipped, 40 deselected in 0.50s\n", "")
    result = report.judge(STAGES[1], run, is_rehearsal=False)
    assert (result.verdict, result.detail) == ("INCOMPLETE", "1 passed, 1 skipped")
    assert result.is_fault


def test_one_gpu_is_enough_for_all_but_the_allreduce_benchmark():
    assert [each.name for each in STAGES if why_not(each, 1, False)] == ["benchmark: allreduce"]
    assert not any(why_not(each, 2, False) for each in STAGES)


def test_every_stage_selects_tests_that_need_no_more_than_one_gpu():
    selections = [
        (each.name, arguments is each.on_gpu, list(arguments[2:]))
        for each in STAGES
        for arguments in (each.on_gpu, each.rehearsal)
        if arguments and arguments[1] == "pytest"
    ]
    source = f"""
        import pytest
        class Marks:
            def pytest_collection_finish(self, session):
                found.append([{{mark.name for mark in i.iter_markers()}} for i in session.items])
        found = []
        for _, _, arguments in {selections}:
            pytest.main([*arguments, "--collect-only", "-Wignore"], [Marks()])
        print(found)
    """
    result = processes.run(processes.python(source), cwd=ROOT, env=environment_with(None))
    found = ast.literal_eval(result.stdout.splitlines()[-1])
    for (name, is_on_gpu, _), tests in zip(selections, found, strict=True):
        assert tests, name
        assert all(("gpu" in marks) == is_on_gpu and "multi_gpu" not in marks for marks in tests)


def test_without_a_gpu_it_says_so_and_claims_nothing(tmp_path):
    result = processes.run([sys.executable, COMMAND], cwd=tmp_path, env=NO_GPU)
    assert result.returncode == 2
    assert "torch sees no GPU" in result.stderr
    verdicts = table(tmp_path / "gpu-check")
    assert {verdicts[each.name][0] for each in STAGES[1:]} == {"not run"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_stage_and_leaves_the_report(number, tmp_path):
    command = [sys.executable, COMMAND, "--rehearse", "--out", tmp_path]
    with processes.started(command) as check:
        assert check.stdout.read(len("versions: ")) == "versions: "
        children = processes.eventually(check.children)
        check.send_signal(number)
        assert check.wait(30) == 128 + number
    processes.await_end(children)
    assert table(tmp_path)[STAGES[-1].name] == ("not run", "the check ended first")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--only", "nothing"], "kernel: attention"), (["--wheels", "."], "--gather-wheels")],
)
def test_a_bad_option_names_the_remedy(arguments, message, tmp_path):
    result = processes.run([sys.executable, COMMAND, *arguments], cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr


def without(names, folder):
    """A Python with all of this one's packages but those."""
    processes.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for each in Path(torch.__file__).parent.parent.iterdir():
        if not any(name in each.name.lower() for name in names):
            (packages / each.name).symlink_to(each)
    return folder / "bin"


@pytest.mark.heavy
@pytest.mark.timeout(1200)
@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
def test_gathered_wheels_carry_a_rehearsal_to_a_machine_with_no_network_and_no_ray(tmp_path):
    folder = tmp_path / "some wheels"
    assert wheels.gather(folder, "{}.{}".format(*sys.version_info)) < 50 * 2**20
    names = {parse_wheel_filename(each.name)[0] for each in folder.iterdir()}
    assert {"rankwise-comm", "rankwise-serve", "msgspec", "pyzmq", "fastapi"} <= names
    assert not names & {"torch", "triton", "cupy-cuda13x", "transformers", "ray"}

    lacking = ["rankwise", "ray", "msgspec", "zmq", "fastapi", "pytest", "hypothesis", "psutil"]
    path = os.pathsep.join([str(without(lacking, tmp_path / "venv")), os.defpath])
    offline = ["unshare", "--net", "sh", "-c", f'{shutil.which("ip")} link set lo up && "$@"', "-"]
    command = [*offline, COMMAND, "--rehearse", "--wheels", folder, "--out", tmp_path]
    with processes.started(command, env={"PATH": path, "HOME": str(tmp_path)}) as check:
        check.communicate(timeout=9 * 60)
    assert check.returncode == 0, (tmp_path / "report.md").read_text()
    verdicts = table(tmp_path)
    for each in STAGES[1:]:
        assert verdicts[each.name][0] == ("rehearsed" if each.rehearsal else "not run")
    assert "\nray:" not in section(tmp_path, "Versions")
    assert "tokens a second" in section(tmp_path, "benchmark: serve")
