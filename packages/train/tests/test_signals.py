"""The training function on the worker's main thread: handlers, preemption and Ctrl-C."""

import asyncio
import contextlib
import contextvars
import ctypes
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from rankwise import train
from rankwise.train._worker.signals import TrainingStopped, is_cleaning_up
from testkit import processes
from testkit.clusters import ray_cluster
from testkit.processes import eventually
from testkit.training import first_time, load, rank, save

pytestmark = pytest.mark.usefixtures("shared_supervisor")
LAUNCHERS = ["mp", pytest.param("ray", marks=pytest.mark.heavy)]


@pytest.fixture(scope="module", params=LAUNCHERS)
def launcher(request):
    """On Ray, one worker shares the driver's node and the other doesn't."""
    is_ray = request.param == "ray"
    with ray_cluster({"num_cpus": 1}, {"num_cpus": 1}) if is_ray else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def executor(launcher):
    executor = train.BackendExecutor(train.BackendConfig(), 2, launcher=launcher)
    executor.start()
    yield executor
    executor.shutdown()


def run(executor, function):
    executor.start_training(function)
    return executor.finish_training()


def is_main():
    return threading.current_thread() is threading.main_thread()


def wait_in_native_code():
    """No signal ends this, and so no Python handler runs."""
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def test_the_function_runs_as_a_plain_script_does(executor):
    def time_out(*_):
        raise TimeoutError

    async def await_signal():
        arrived = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, arrived.set)
        os.kill(os.getpid(), signal.SIGUSR1)
        return await asyncio.wait_for(arrived.wait(), 30)

    def work():
        signal.signal(signal.SIGALRM, time_out)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        with pytest.raises(TimeoutError):
            time.sleep(999)
        reporter = threading.Thread(target=train.report, args=({"from": "a thread"},))
        reporter.start()
        reporter.join()
        return is_main(), asyncio.run(await_signal()), list(DataLoader([7], None, num_workers=1))

    executor.start_training(work)
    assert [each.metrics for each in executor.get_next_results()] == [{"from": "a thread"}] * 2
    assert executor.finish_training() == [(True, True, [7])] * 2


def test_calls_are_answered_meanwhile_and_get_the_main_thread_back(executor, tmp_path):
    large = os.urandom(3 * 2**20)
    for turn in "ab":
        executor.start_training(lambda turn=turn: eventually((tmp_path / turn).exists))
        assert executor.worker_group.execute(bytes, large) == [large] * 2
        assert executor.worker_group.execute(is_main) == [False] * 2
        (tmp_path / turn).touch()
        executor.finish_training()
        assert executor.worker_group.execute(is_main) == [True] * 2


def test_nothing_leaks_into_the_next_attempt(executor):
    def look():
        variable = vars(sys).setdefault("variable", contextvars.ContextVar("variable"))
        return (
            [repr(signal.getsignal(number)) for number in signal.valid_signals()],
            [signal.getitimer(each) for each in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL)],
            signal.pthread_sigmask(signal.SIG_BLOCK, []),
            torch.ones(1, requires_grad=True).sum().requires_grad,
            torch.ones(1).device.type,
            asyncio.get_event_loop().is_closed(),
            sys.getprofile(),
            variable.get(None),
        )

    def make_a_mess():
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, print)
        signal.alarm(99)
        signal.setitimer(signal.ITIMER_VIRTUAL, 99)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        signal.raise_signal(signal.SIGUSR2)
        list(DataLoader([7], num_workers=1))
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        asyncio.run(asyncio.sleep(0))
        sys.variable.set("set")
        sys.setprofile(lambda *_: None)

    before = run(executor, look)
    run(executor, make_a_mess)
    assert run(executor, look) == before


@pytest.mark.parametrize("wraps", ["buffer", "descriptor"])
def test_a_function_that_rewraps_stdout_can_run_again(executor, capfd, wraps):
    def work():
        if wraps == "buffer":
            sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
        else:
            sys.stdout = os.fdopen(sys.stdout.fileno(), "w", 1)
        print("said it", flush=True)

    for _ in range(3):
        run(executor, work)
    assert capfd.readouterr().out.count("said it") == 6


def test_a_hook_after_the_function_has_an_open_event_loop(executor):
    run(executor, int)
    loops = executor.worker_group.execute(lambda: asyncio.get_event_loop().is_closed())
    assert loops == [False, False]


def test_sigterm_to_every_process_of_a_worker_leaves_it_able_to_save(fit, two, tmp_path):
    """As a scheduler sends it: to a loader's workers too, and to the relay of its output."""

    def work():
        if checkpoint := train.get_checkpoint():
            return load(checkpoint, "state")
        batches = iter(DataLoader(range(100), num_workers=1))
        next(batches)
        pipe, readers = os.readlink("/proc/self/fd/1"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/fd/0") == pipe:
                    readers.append(process.pid)
        (loader,) = multiprocessing.active_children()
        subprocess.run(["kill", "-TERM", *map(str, [*readers, loader.pid, os.getpid()])])
        loader.join()
        while not train.get_context().is_preempted():
            time.sleep(0.05)
        print("saving")
        save({}, {"state": "saved"} if rank() == 0 else {})
        return None

    assert fit(work, two).return_values == ["saved", "saved"]


def test_a_timer_that_keeps_raising_fails_the_function_and_not_the_worker(executor):
    def work():
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        time.sleep(999)

    for _ in range(3):
        with pytest.raises(train.TrainingFailedError, match="ZeroDivisionError"):
            run(executor, work)
    assert run(executor, rank) == [0, 1]


def test_forked_children_are_not_taken_for_the_worker(executor):
    def work():
        children = [multiprocessing.Process(target=time.sleep, args=(999,)) for _ in range(2)]
        for child, number in zip(children, (signal.SIGTERM, signal.SIGINT), strict=True):
            child.start()
            eventually(lambda c=child, n=number: os.kill(c.pid, n) or c.join(1) or not c.is_alive())
        if (pid := os.fork()) == 0:
            sys.exit(3)
        return children[0].exitcode, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert run(executor, work) == [(-signal.SIGTERM, 3)] * 2


@pytest.mark.parametrize("handler", ["chains", "replaces", "exits"])
def test_a_users_sigterm_handler_runs_and_the_driver_hears(fit, two, tmp_path, caplog, handler):
    def work():
        def on_sigterm(*args):
            (tmp_path / "handled").touch()
            if handler == "chains":
                earlier(*args)
            elif handler == "exits":
                sys.exit(143)

        earlier = signal.signal(signal.SIGTERM, on_sigterm)
        if handler == "chains":
            signal.set_wakeup_fd(-1)  # as asyncio does
        if rank() == 1 and first_time(tmp_path / "sent"):
            os.kill(os.getpid(), signal.SIGTERM)
            eventually(train.get_context().is_preempted)

    fit(work, two)
    assert (tmp_path / "handled").exists()
    assert "recovering, because rank 1 got SIGTERM" in caplog.text


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGTERM, "got SIGTERM"), (signal.SIGINT, "(killed|died)")]
)
def test_a_signal_to_a_worker_in_native_code_is_noticed(executor, number, words):
    executor.start_training(lambda: train.report({}) or wait_in_native_code())
    executor.get_next_results()
    os.kill(executor.worker_group.workers[1].metadata.pid, number)
    with pytest.raises(train.TrainingWorkerError, match=f"rank 1 .*{words}"):
        executor.finish_training()


def test_sigint_to_one_worker_is_a_failure_that_is_recovered_from(fit, two, tmp_path, caplog):
    def work():
        if rank() == 1 and first_time(tmp_path / "sent"):
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        return rank()

    assert fit(work, two, failure_config=train.FailureConfig(1)).return_values == [0, 1]
    assert "recovering, because rank 1" in caplog.text


def test_only_an_error_that_a_stop_can_cause_postpones_ctrl_c():
    wrapped, looped = KeyError(), KeyError()
    wrapped.__context__, looped.__context__ = TrainingStopped(), looped
    assert [is_cleaning_up(each) for each in (wrapped, RuntimeError())] == [True] * 2
    assert [is_cleaning_up(each) for each in (None, looped, OSError())] == [False] * 3


def test_ctrl_c_unwinds_an_executors_functions_at_shutdown(executor, tmp_path):
    def work():
        try:
            try:
                train.report({})
                if rank() == 1:
                    raise RuntimeError("a peer has gone")
                time.sleep(999)
            finally:
                if rank() == 1:
                    (tmp_path / "cleaning").touch()
                    eventually((tmp_path / "KeyboardInterrupt").exists)
                    time.sleep(0.2)
        except BaseException as error:
            (tmp_path / type(error).__name__).touch()

    executor.start_training(work)
    executor.get_next_results()
    eventually((tmp_path / "cleaning").exists)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        executor.shutdown()
    assert {path.name for path in tmp_path.iterdir()} >= {"KeyboardInterrupt", "RuntimeError"}


PROGRAM = """
import contextlib, os, sys, time, torch
from pathlib import Path
from rankwise import train
from rankwise.train.torch import TorchConfig, TorchTrainer
from testkit.clusters import ray_cluster
from testkit.training import rank

HERE, LAUNCHER = Path(sys.argv[1]), sys.argv[2]

def compute():
    while True:
        torch.ones(200, 200) @ torch.ones(200, 200)

def step():
    while True:
        torch.distributed.all_reduce(torch.ones(1))
        train.report({})

def guarded(*bodies, cleaning=0.3):
    def work():
        try:
            torch.distributed.barrier()
            (HERE / f"began{rank()}").write_text(str(os.getpid()))
            bodies[rank()]()
        finally:
            (HERE / f"cleaning{rank()}").touch()
            time.sleep(cleaning)
            print("cleaned up after", type(sys.exception()).__name__)
    return work

def fit(work, workers, backend=None, **failures):
    with ray_cluster({"num_cpus": 4}) if LAUNCHER == "ray" else contextlib.nullcontext():
        TorchTrainer(
            work,
            torch_config=TorchConfig(backend),
            scaling_config=train.ScalingConfig(workers, launcher=LAUNCHER),
            run_config=train.RunConfig("run", HERE, failure_config=train.FailureConfig(**failures)),
        ).fit()

sleep = lambda: time.sleep(999)
wait = lambda: torch.distributed.all_reduce(torch.ones(1))
"""


@contextlib.contextmanager
def interrupted(source, folder, workers, launcher="mp", kill=os.killpg):
    """Gives the driver after Ctrl-C. Afterwards its `shown` has its lines, sorted."""
    command = [sys.executable, "-c", PROGRAM + textwrap.dedent(source), str(folder), launcher]
    tools = {"PYTHONPATH": os.pathsep.join(sys.path)}
    with processes.started(command, env=os.environ | tools) as driver:
        eventually(lambda: len(list(folder.glob("began*"))) == workers, 120)
        time.sleep(0.3)  # so that they get well into their waits
        kill(driver.pid, signal.SIGINT)
        yield driver
        output, errors = driver.communicate(timeout=60)
    assert driver.returncode == -signal.SIGINT, errors
    processes.await_end([int(path.read_text()) for path in folder.glob("began*")])
    driver.shown = sorted(output.splitlines())


def cleaned_up(*errors):
    return [f"[rank {rank}] cleaned up after {error}" for rank, error in enumerate(errors)]


@pytest.mark.heavy
@pytest.mark.parametrize("kill", [os.killpg, os.kill])
@pytest.mark.parametrize("where", ["mp", "ray"])
def test_ctrl_c_runs_finally_blocks_wherever_the_ranks_are(tmp_path, where, kill):
    with interrupted("fit(guarded(sleep, compute, wait), 3)", tmp_path, 3, where, kill) as driver:
        pass
    assert driver.shown == cleaned_up(*["KeyboardInterrupt"] * 3)
    assert "cleaned up" in (tmp_path / "run/logs/rank-2.log").read_text()


@pytest.mark.heavy
def test_ranks_that_step_together_all_get_a_keyboard_interrupt(tmp_path):
    with interrupted("fit(guarded(step, step, step), 3)", tmp_path, 3) as driver:
        pass
    assert driver.shown == cleaned_up(*["KeyboardInterrupt"] * 3)


@pytest.mark.heavy
def test_ctrl_c_frees_a_rank_that_waits_in_gloo(tmp_path):
    with interrupted("fit(guarded(sleep, wait), 2, 'gloo')", tmp_path, 2) as driver:
        pass
    assert driver.shown == cleaned_up("KeyboardInterrupt", "RuntimeError")


@pytest.mark.heavy
@pytest.mark.parametrize("limit", [1, 999])
def test_the_limit_or_a_second_ctrl_c_ends_a_slow_finally(tmp_path, limit):
    source = f"fit(guarded(sleep, sleep, cleaning=999), 2, unwind_timeout_s={limit})"
    with interrupted(source, tmp_path, 2) as driver:
        eventually(lambda: len(list(tmp_path.glob("cleaning*"))) == 2)
        if limit > 1:
            time.sleep(0.2)
            os.killpg(driver.pid, signal.SIGINT)
        # Well before a second Ctrl-C would be due if it were only deferred.
        processes.await_end([int(path.read_text()) for path in tmp_path.glob("began*")], 7)
    assert driver.shown == []


@pytest.mark.heavy
def test_ctrl_c_unwinds_an_executor_that_is_never_shut_down(tmp_path):
    source = """
        executor = train.BackendExecutor(TorchConfig(), 2)
        executor.start()
        executor.start_training(guarded(sleep, wait))
        executor.finish_training()
    """
    with interrupted(source, tmp_path, 2) as driver:
        pass
    assert driver.shown == cleaned_up(*["KeyboardInterrupt"] * 2)
