"""Runs on local workers that are killed, stuck or preempted."""

import os
import random
import signal
import subprocess
import tempfile
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from rankwise import train
from rankwise.train.tensorflow import TensorflowConfig
from rankwise.train.torch import TorchConfig, TorchTrainer, prepare_model
from testkit import processes
from testkit.training import first_time, load, rank, save

pytestmark = pytest.mark.usefixtures("shared_supervisor")


def stepping(fault, steps=4):
    """Calls `fault(step)` before each step's all-reduce. Returns its first pid, its last, and the
    step that it last began from."""

    def work():
        first_pid, start = load(train.get_checkpoint(), f"{rank()}.json", (os.getpid(), 0))
        for step in range(start, steps):
            fault(step)
            if dist.is_initialized():
                dist.all_reduce(torch.ones(1))
            save({"step": step}, {f"{rank()}.json": (first_pid, step + 1)})
        return first_pid, os.getpid(), start

    return work


def once(tmp_path, action, culprit=1):
    """A fault at step 2, once the checkpoints before it are published."""

    def fault(step):
        if (step, rank()) == (2, culprit) and first_time(tmp_path / "fired"):
            processes.eventually(lambda: len(list(tmp_path.glob("run/*/*manifest.json"))) == 2)
            action()

    return fault


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def replaced(result):
    assert [metrics["step"] for metrics in result.metrics_history] == [0, 1, 2, 3]
    assert {start for *_, start in result.return_values} == {2}
    return [rank for rank, (first, last, _) in enumerate(result.return_values) if first != last]


ONE_FAILURE = {"trainer": TorchTrainer, "failure_config": train.FailureConfig(max_failures=1)}


@pytest.mark.parametrize(("backend", "culprit"), [("rankwise", 0), ("gloo", 1)])
def test_only_the_dead_worker_is_replaced_and_its_children_go(fit, tmp_path, backend, culprit):
    def die_with_a_child():
        (tmp_path / "child").write_text(str(subprocess.Popen(["sleep", "99"]).pid))
        die()

    def fault(step):
        if step == 3:
            processes.await_end([int((tmp_path / "child").read_text())])
        once(tmp_path, die_with_a_child, culprit)(step)

    result = fit(stepping(fault), 3, given={"torch_config": TorchConfig(backend)}, **ONE_FAILURE)
    assert replaced(result) == [culprit]


def test_a_spare_takes_the_dead_workers_place(fit, tmp_path):
    def note_siblings_and_die():
        siblings = psutil.Process().parent().children()
        (tmp_path / "siblings").write_text(" ".join(str(each.pid) for each in siblings))
        die()

    scaling = train.ScalingConfig(num_workers=2, num_spare_workers=1)
    result = fit(stepping(once(tmp_path, note_siblings_and_die)), scaling, **ONE_FAILURE)
    assert replaced(result) == [1]
    assert str(result.return_values[1][1]) in (tmp_path / "siblings").read_text().split()


def test_after_an_exception_all_keep_their_processes(fit, tmp_path):
    class Listener(train.UserCallback):
        def after_exception(self, run_context, worker_exceptions):
            heard.append({rank: type(error) for rank, error in worker_exceptions.items()})

    heard = []
    result = fit(stepping(once(tmp_path, lambda: 1 / 0)), callbacks=[Listener()], **ONE_FAILURE)
    assert (replaced(result), heard) == ([], [{1: ZeroDivisionError}])


def test_failures_past_the_limit_end_the_run(fit, tmp_path):
    def work():
        tempfile.mkdtemp(prefix="attempt", dir=tmp_path)
        raise KeyError("always")

    with pytest.raises(train.TrainingFailedError) as caught:
        fit(work, 1, failure_config=train.FailureConfig(max_failures=2))
    assert type(caught.value.__cause__) is KeyError
    assert len(list(tmp_path.glob("attempt*"))) == 3


def test_a_survivor_that_does_not_unwind_is_replaced(fit, tmp_path):
    def fault(step):
        if (step, rank()) == (2, 0) and first_time(tmp_path / "asleep"):
            time.sleep(999)
        once(tmp_path, lambda: processes.eventually((tmp_path / "asleep").exists) and die())(step)

    config = train.FailureConfig(max_failures=1, unwind_timeout_s=2)
    assert replaced(fit(stepping(fault), 3, trainer=TorchTrainer, failure_config=config)) == [0, 1]


def test_a_cold_backend_replaces_all(fit, tmp_path):
    options = {**ONE_FAILURE, "trainer": train.DataParallelTrainer}
    work = stepping(once(tmp_path, die))
    assert replaced(fit(work, given={"backend_config": TensorflowConfig()}, **options)) == [0, 1]


def lost_in_thought():
    time.sleep(999)


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (lost_in_thought, "in lost_in_thought"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "does not answer"),
    ],
)
def test_a_stuck_rank_is_named_and_replaced(fit, tmp_path, caplog, action, text):
    config = train.FailureConfig(max_failures=1, stall_warning_s=1, stall_timeout_s=3)
    result = fit(stepping(once(tmp_path, action)), trainer=TorchTrainer, failure_config=config)
    assert replaced(result) == [1]
    assert any(text in message and "rank 1 (pid" in message for message in caplog.messages)


@pytest.mark.usefixtures("own_supervisor")
def test_a_run_outlives_its_workers_supervisor(fit, tmp_path):
    def kill_it():
        psutil.Process().parent().kill()
        time.sleep(999)

    assert replaced(fit(stepping(once(tmp_path, kill_it)), **ONE_FAILURE)) == [0, 1]


@pytest.mark.heavy
def test_a_worker_that_freezes_while_the_backend_starts_is_replaced(fit, tmp_path, caplog):
    class Freezing(train.Backend):
        def on_start(self, worker_group, backend_config):
            if first_time(tmp_path / "fired"):
                worker_group.workers[1].execute(lambda: os.kill(os.getpid(), signal.SIGSTOP))

    class Config(train.BackendConfig):
        backend_cls = Freezing

    config = train.FailureConfig(max_failures=1, stall_timeout_s=10)
    result = fit(rank, given={"backend_config": Config()}, failure_config=config)
    assert result.return_values == [0, 1]
    assert "was frozen for over 10 s" in caplog.text


def test_a_collective_that_a_returned_rank_will_never_join_ends_the_run(fit):
    config = train.FailureConfig(stall_warning_s=1)
    with pytest.raises(train.TrainingFailedError, match=r"rank 1 .* has left the training"):
        fit(lambda: rank() or dist.barrier(), trainer=TorchTrainer, failure_config=config)


def test_a_stall_on_gloo_shows_every_ranks_stack(fit, tmp_path, caplog):
    def notice(record):
        if "in hesitate" in record.getMessage() and "in barrier" in record.getMessage():
            (tmp_path / "shown").touch()
        return True

    def hesitate():
        while not (tmp_path / "shown").exists():
            time.sleep(0.1)

    options = {
        "given": {"torch_config": TorchConfig("gloo", timeout_s=30)},
        "trainer": TorchTrainer,
    }
    config = train.FailureConfig(stall_warning_s=1)
    caplog.handler.addFilter(notice)
    try:
        fit(lambda: (rank() and hesitate(), dist.barrier()), failure_config=config, **options)
    finally:
        caplog.handler.removeFilter(notice)
    assert "training has been held up" in caplog.text


def test_a_rank_that_dies_after_returning_harms_nothing(fit, tmp_path):
    def kill_the_other(pid):
        os.kill(pid, signal.SIGKILL)
        processes.await_end([pid])
        time.sleep(0.5)

    class AfterReturn(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            if not metrics[1]:
                kill_the_other(int((tmp_path / "pid").read_text()))
                (tmp_path / "killed").touch()

    def work():
        if rank() == 1:
            return bool((tmp_path / "pid").write_text(str(os.getpid())))
        train.report({})
        return processes.eventually((tmp_path / "killed").exists)

    assert fit(work, callbacks=[AfterReturn()]).return_values == [True, True]


def until_preempted(on_step, then_returns=False):
    """Checkpoints only when it is told to. Returns the step at which it was."""

    def work():
        if checkpoint := train.get_checkpoint():
            return load(checkpoint, f"{rank()}.json"), os.getpid()
        for step in range(10**6):
            on_step(step)
            time.sleep(0.002 * (1 + rank()))
            if train.get_context().is_preempted():
                save({}, {f"{rank()}.json": (step, os.getpid())})
                if then_returns:
                    break
        return None

    return work


@pytest.mark.parametrize("then_returns", [False, True])
def test_a_preempted_worker_gets_time_to_checkpoint_and_is_no_failure(fit, then_returns):
    def on_step(step):
        if (step, rank()) == (5, 1):
            os.kill(os.getpid(), signal.SIGTERM)

    results = fit(until_preempted(on_step, then_returns)).return_values
    assert len({step for (step, _), _ in results}) == 1
    assert [first == last for (_, first), last in results] == [True, False]


def test_the_grace_period_ends(fit, tmp_path):
    def ignore_the_notice():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(999)

    config = train.FailureConfig(preemption_grace_s=0.5)
    work = stepping(once(tmp_path, ignore_the_notice))
    assert replaced(fit(work, trainer=TorchTrainer, failure_config=config)) == [1]


@pytest.mark.usefixtures("own_supervisor")
def test_a_terminated_driver_checkpoints_and_exits(fit, tmp_path):
    def on_step(step):
        if (step, rank()) == (5, 0):
            os.kill(driver, signal.SIGTERM)

    driver, before = os.getpid(), signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        fit(until_preempted(on_step))
    assert signal.getsignal(signal.SIGTERM) == before
    checkpoint = train.Result.from_path(tmp_path / "run").checkpoint
    assert load(checkpoint, "0.json")[0] == load(checkpoint, "1.json")[0] >= 5


@pytest.mark.heavy
def test_a_run_killed_at_random_steps_ends_with_the_same_bits(fit, tmp_path):
    def work(kills):
        torch.manual_seed(0)
        samples = torch.randn(100, 8)
        layers = nn.Sequential(nn.Linear(8, 300), nn.Dropout(0.3), nn.Linear(300, 1))
        model, sampler = prepare_model(layers), train.ResumableSampler(samples, 4)
        optimiser, step = torch.optim.Adam(model.parameters()), 0
        parts = [model, optimiser, sampler]
        torch.manual_seed(rank())
        if checkpoint := train.get_checkpoint():
            step, noise, states = torch.load(f"{checkpoint.path}/{rank()}.pt")
            torch.set_rng_state(noise)
            for each, state in zip(parts, states, strict=True):
                each.load_state_dict(state)
        while sampler.epoch < 3:
            for batch in DataLoader(samples, batch_sampler=sampler, generator=torch.Generator()):
                if kills.get(step) == rank() and first_time(tmp_path / f"killed-{step}"):
                    die()
                optimiser.zero_grad()
                model(batch).square().mean().backward()
                optimiser.step()
                sampler.advance()
                if (step := step + 1) % 4 == 0:
                    with tempfile.TemporaryDirectory() as folder:
                        state = step, torch.get_rng_state(), [each.state_dict() for each in parts]
                        torch.save(state, f"{folder}/{rank()}.pt")
                        train.report({"step": step}, train.Checkpoint.from_directory(folder))
        return layers.state_dict()

    options = {"trainer": TorchTrainer, "failure_config": train.FailureConfig(max_failures=3)}
    kills = dict(zip(random.Random(5).sample(range(1, 26), 3), range(3), strict=True))
    calm = fit(work, 3, name="calm", given={"train_loop_config": {}}, **options)
    stormy = fit(work, 3, name="stormy", given={"train_loop_config": kills}, **options)
    assert len(list(tmp_path.glob("killed-*"))) == 3
    assert stormy.metrics_history == calm.metrics_history
    torch.testing.assert_close(stormy.return_values, calm.return_values, rtol=0, atol=0)
