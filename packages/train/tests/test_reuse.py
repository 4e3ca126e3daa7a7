"""Functions that can't run twice in one process."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from rankwise import train
from rankwise.comm.runtime.failures.failure import Failure
from rankwise.train._controller.policy import ReuseDetector
from rankwise.train.torch import TorchTrainer
from testkit.training import first_time, rank


def failure_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return Failure.of(error, "rank 0")
    raise AssertionError


def test_reuse_explains_only_what_no_new_process_has_raised():
    reuse = ReuseDetector()
    assert reuse.may_explain(failure_of(int, "one"), was_reused=True)
    assert not reuse.may_explain(failure_of(int, "two"), was_reused=False)
    assert not reuse.may_explain(failure_of(int, "three"), was_reused=True)
    assert reuse.may_explain(failure_of(int, None), was_reused=True)
    assert reuse.may_explain(failure_of(lambda: int("four")), was_reused=True)


def killed_once(tmp_path, set_up):
    def work():
        set_up()
        (tmp_path / f"{rank()}-{os.getpid()}.began").touch()
        dist.barrier()
        if rank() == 1 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    return work


def once_only():
    torch.multiprocessing.set_start_method("spawn")


def test_a_survivor_that_meets_a_once_only_call_is_replaced_for_free(fit, tmp_path, caplog):
    config = train.FailureConfig(max_failures=1)
    fit(killed_once(tmp_path, once_only), trainer=TorchTrainer, failure_config=config)
    assert len(list(tmp_path.glob("0-*.began"))) == 2
    assert "context has already been set" in caplog.text
    assert "warm_restart=False" in caplog.text


@pytest.mark.heavy
def test_warm_restart_can_be_turned_off(fit, tmp_path, caplog):
    config = train.FailureConfig(1, -1, 30, 10, 60, 1800, False)
    fit(killed_once(tmp_path, once_only), trainer=TorchTrainer, failure_config=config)
    assert len(list(tmp_path.glob("0-*.began"))) == 2
    assert "context has already been set" not in caplog.text


@pytest.mark.heavy
def test_an_error_that_new_workers_raise_too_still_ends_the_run(fit, tmp_path):
    def set_up():
        if rank() == 0 and (tmp_path / "killed").exists():
            raise KeyError("for good")

    config = train.FailureConfig(max_failures=2)
    with pytest.raises(train.TrainingFailedError, match="for good"):
        fit(killed_once(tmp_path, set_up), trainer=TorchTrainer, failure_config=config)


@pytest.mark.heavy
def test_a_backend_that_starts_only_once_gets_new_workers(fit, tmp_path):
    class Once(train.Backend):
        def on_start(self, worker_group, backend_config):
            worker_group.execute(once_only)

    class Config(train.BackendConfig):
        backend_cls = Once

    def work():
        return 1 / (not first_time(tmp_path / "raised"))

    options = {"given": {"backend_config": Config()}, "failure_config": train.FailureConfig(1)}
    assert fit(work, 1, **options).return_value == 1


@pytest.mark.heavy
def test_a_worker_that_gets_sigint_in_the_backends_start_is_replaced(fit, tmp_path):
    def interrupt_once():
        if first_time(tmp_path / "interrupted"):
            signal.raise_signal(signal.SIGINT)

    class Interrupted(train.Backend):
        def on_start(self, worker_group, backend_config):
            worker_group.execute(interrupt_once)

    class Config(train.BackendConfig):
        backend_cls = Interrupted

    config = train.FailureConfig(max_failures=1)
    result = fit(rank, given={"backend_config": Config()}, failure_config=config)
    assert result.return_values == [0, 1]
    assert (tmp_path / "interrupted").exists()
