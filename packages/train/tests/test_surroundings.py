"""`fit()` in processes that are interrupted, suspended, or short of something."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from rankwise import train
from rankwise.train._controller.interrupts import DeferredInterrupts
from testkit import processes
from testkit.processes import eventually
from testkit.training import load, rank, save

PROGRAM = """
import os, sys, threading, time
from pathlib import Path
from rankwise import train
from rankwise.train.torch import TorchTrainer
from testkit.training import load, rank, save

HERE = Path(sys.argv[1])

def work():
    for step in range(3):
        print("\\u00e9\\u65e5" * 5000)
        print("\\u00e9", file=sys.stderr)
        save({"step": step, "\\u00e9": 1}, {f"{rank()}": step})

def fit(work=work, storage=HERE, name="run", **run):
    config = train.RunConfig(name, storage, **run)
    return TorchTrainer(work, scaling_config=train.ScalingConfig(2), run_config=config).fit()
"""


def program(source, folder):
    return [sys.executable, "-c", PROGRAM + textwrap.dedent(source), str(folder)]


def with_mounts(commands, command):
    """In a mount namespace of its own."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if processes.run([*unshare, "true"]).returncode:
        pytest.skip("this machine allows no namespaces")
    return [*unshare, "sh", "-ec", f'{commands}; exec "$@"', "sh", *command]


def assert_finished(done, folder, name="run"):
    assert done.returncode == 0, done.stderr
    assert load(train.Result.from_path(folder / name).checkpoint, "1") == 2


def test_ctrl_c_waits_for_a_safe_point_but_not_for_ever():
    reached = []
    with pytest.raises(KeyboardInterrupt), DeferredInterrupts() as interrupts:  # noqa: PT012
        with interrupts.max_delay(99):
            signal.raise_signal(signal.SIGINT)
            reached.append("the end of the step")
        time.sleep(99)
        reached.append("the end of the wait")
    assert reached == ["the end of the step"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_ctrl_c_that_was_swallowed_still_arrives():
    with (
        pytest.raises(KeyboardInterrupt),
        DeferredInterrupts() as interrupts,
        interrupts.max_delay(0),
        contextlib.suppress(KeyboardInterrupt),
    ):
        signal.raise_signal(signal.SIGINT)


def test_ctrl_c_publishes_the_checkpoints_that_all_ranks_had_reported(fit, tmp_path):
    class Interrupting(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
            signal.raise_signal(signal.SIGINT)

    def work():
        for step in range(5 + rank()):
            save({"step": step}, {f"{rank()}": step})
        (tmp_path / f"{os.getpid()}.pid").touch()
        time.sleep(999)

    with pytest.raises(KeyboardInterrupt):
        fit(work, callbacks=[Interrupting()])
    assert not any(processes.is_running(int(path.stem)) for path in tmp_path.glob("*.pid"))
    stored = train.Result.from_path(tmp_path / "run")
    assert [load(each, "1") for each, _ in stored.best_checkpoints] == [0, 1, 2, 3, 4]
    assert len(list(tmp_path.glob("run/checkpoint*"))) == len(stored.metrics_history) == 5


@pytest.mark.heavy
def test_workers_exit_in_good_order_and_a_closed_stderr_ends_nothing(tmp_path):
    source = """
        import atexit
        from testkit.training import first_time

        def once():
            assert not first_time(HERE / "raised")
            atexit.register((HERE / f"exited{rank()}").touch)
            work()

        sys.stdout.close()
        sys.stderr.close()
        retention = train.CheckpointConfig(1)
        fit(once, failure_config=train.FailureConfig(1), checkpoint_config=retention)
    """
    assert_finished(processes.run(program(source, tmp_path)), tmp_path)
    assert len(list(tmp_path.glob("exited*"))) == 2


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_ctrl_c_at_any_moment_arrives_and_leaves_nothing(tmp_path):
    """The moments are counted in calls and returns of the driver's main thread."""
    source = """
        import itertools, random, signal, psutil
        from testkit.training import first_time

        def work(folder):
            for step in range(load(train.get_checkpoint(), f"{rank()}", -1) + 1, 6):
                save({"step": step}, {f"{rank()}": step})
                if (step, rank()) == (2, 1) and first_time(folder / "killed"):
                    os._exit(1)

        def run(name, moment):
            events = itertools.count()

            def count(frame, *_):
                # Waiting takes any number of calls, so only those in train itself count.
                if "rankwise/train" in frame.f_code.co_filename and next(events) == moment:
                    fired.append(name)
                    signal.raise_signal(signal.SIGINT)

            sys.setprofile(count)
            try:
                fit(lambda: work(HERE / name), name=name, failure_config=train.FailureConfig(1),
                    checkpoint_config=train.CheckpointConfig(1))
                assert name not in fired, f"swallowed at {moment}"
            except KeyboardInterrupt:
                assert name in fired
            finally:
                sys.setprofile(None)
            assert not psutil.Process().children(recursive=True), moment
            return next(events)

        fired = []
        total = run("calm", -1)
        for part in range(10):
            run(f"run{part}", int((part + random.Random(part).random()) * total / 10))
            if (HERE / f"run{part}/rankwise-run.json").exists():
                result = train.Result.from_path(HERE / f"run{part}")
                assert len(list(HERE.glob(f"run{part}/checkpoint*"))) <= 1
                if result.metrics:
                    steps = [load(result.checkpoint, each) for each in "01"]
                    assert steps == [result.metrics["step"]] * 2
        assert len(fired) >= 5
    """
    done = subprocess.run(program(source, tmp_path), capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stderr


@pytest.mark.heavy
def test_a_suspended_job_blames_no_rank(tmp_path):
    source = """
        import torch

        def work():
            while True:
                until = time.process_time() + 0.1 * rank()
                while time.process_time() < until:
                    pass
                ended = torch.tensor([float((HERE / "end").exists())])
                torch.distributed.all_reduce(ended)
                (HERE / "stepped").touch()
                if ended.item():
                    return

        fit(work, failure_config=train.FailureConfig(stall_warning_s=6, stall_timeout_s=6))
    """
    with processes.started(program(source, tmp_path)) as driver:
        eventually((tmp_path / "stepped").exists, 120)
        family = [driver, *driver.children(recursive=True)]
        for _ in range(2):
            for process in family:
                process.suspend()
            time.sleep(8)
            for process in family:
                process.resume()
            time.sleep(1)
        (tmp_path / "end").touch()
        _, errors = driver.communicate(timeout=60)
    assert driver.returncode == 0, errors
    assert "held up" not in errors


@pytest.mark.heavy
def test_closed_streams_a_deleted_folder_and_another_thread(tmp_path):
    source = """
        (HERE / "gone").mkdir()
        os.chdir(HERE / "gone")
        (HERE / "gone").rmdir()
        for name, storage in {"relative": "runs", "absolute": HERE}.items():
            try:
                fit(storage=storage)
            except Exception as error:
                (HERE / name).write_text(str(error))
        os.chdir(HERE)
        thread = threading.Thread(target=fit)
        thread.start()
        thread.join()
    """
    command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *program(source, tmp_path)]
    assert_finished(processes.run(command), tmp_path)
    assert "working directory was deleted" in (tmp_path / "relative").read_text()
    assert "working directory that was deleted" in (tmp_path / "absolute").read_text()


@pytest.mark.heavy
def test_a_broken_pipe_and_an_ascii_locale(tmp_path):
    source = """
        def named():
            save({}, {os.fsdecode(b"\\xc3\\xa9"): 1}, sharded=False)

        fit(name="\\u00e9")
        fit(named, name="named")
    """
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as broken:
        options = {"stdout": broken, "stderr": subprocess.PIPE, "env": os.environ | ascii_only}
        done = subprocess.run(program(source, tmp_path), timeout=150, **options)
    assert_finished(done, tmp_path, "é")
    assert load(train.Result.from_path(tmp_path / "named").checkpoint, "é") == 1


@pytest.mark.heavy
def test_no_room_in_dev_shm_tmpdir_or_home(tmp_path):
    source = """
        import tempfile

        def work():
            (folder := HERE / f"scratch{rank()}").mkdir()
            (folder / f"{rank()}").write_text("2" + " " * 10_000)
            checkpoint = train.Checkpoint.from_directory(folder)
            train.report({}, checkpoint)
            tempfile.tempdir = os.environ["TMPDIR"]  # as if it had filled after the start
            train.report({}, checkpoint, checkpoint_upload_mode="ASYNC")

        for arguments in [(work,), (work, None)]:
            try:
                fit(*arguments)
            except Exception as error:
                print(error)
    """
    (full := tmp_path / "full").mkdir()
    (home := tmp_path / "home").mkdir()
    mounts = [f"mount -t tmpfs -o size=4k x {each}; echo >{each}/x" for each in ("/dev/shm", full)]
    command = with_mounts(
        "; ".join([*mounts, f"mount -t tmpfs -o ro x {home}"]), program(source, tmp_path)
    )
    done = processes.run(command, env=os.environ | {"TMPDIR": str(full), "HOME": str(home)})
    assert_finished(done, tmp_path)
    in_tmpdir, in_home = done.stdout.splitlines()
    assert all(each in in_tmpdir for each in (str(full), "No space", "TMPDIR"))
    assert all(each in in_home for each in (str(home), "Read-only", "storage_path"))


@pytest.mark.heavy
def test_a_disk_that_fills_costs_no_whole_checkpoint(tmp_path):
    source = """
        from testkit.processes import eventually

        disk = HERE / "disk"

        class Filling(train.UserCallback):
            def after_report(self, run_context, metrics, checkpoint):
                if checkpoint:
                    with open(disk / "other", "wb", 0) as file:
                        file.write(bytes(2**21))
                    (HERE / "filled").touch()
                if metrics[0]["step"] == 299:
                    (HERE / "logged").touch()

        def work():
            save({"step": 0}, {f"{rank()}": 0})
            eventually((HERE / "filled").exists)
            for step in range(1, 300):
                train.report({"step": step})
            # Or one rank could fail before the other had reported, with nothing yet to log.
            eventually((HERE / "logged").exists)
            save({"step": 300}, {f"{rank()}": 300})

        try:
            fit(work, disk, callbacks=[Filling()], checkpoint_config=train.CheckpointConfig(1))
        except train.TrainingFailedError as error:
            print(error)
        print(len(list(disk.glob("run/checkpoint*"))))
        (disk / "other").unlink()
        print(fit(lambda: load(train.get_checkpoint(), "1"), disk).return_values)
    """
    (tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=1m x {tmp_path}/disk"
    done = processes.run(with_mounts(mount, program(source, tmp_path)))
    assert done.returncode == 0, done.stderr
    error, *rest = done.stdout.splitlines()
    assert f"cannot save the checkpoint {tmp_path}/disk/run/checkpoint_000300" in error
    assert "No space left" in error
    assert rest == ["1", "[0, 0]"]
    assert "cannot write the log" in done.stderr
