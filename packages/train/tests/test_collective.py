"""Waits through the driver: `train.collective`, and `get_all_reported_checkpoints`."""

import os
import signal
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rankwise import comm, train
from rankwise.comm.runtime.failures import Failure
from rankwise.train._controller.calls import CallMatcher
from rankwise.train._worker import protocol
from rankwise.train.collective import barrier, broadcast_from_rank_zero
from rankwise.train.torch import TorchConfig, TorchTrainer
from testkit.processes import eventually
from testkit.training import first_time, load, rank, save

pytestmark = pytest.mark.usefixtures("shared_supervisor")

ASYNC = train.CheckpointUploadMode.ASYNC
ENDINGS = [
    protocol.Returned(None, False),
    protocol.Raised(Failure("broken", "ValueError")),
    protocol.Disconnected(),
]


@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from("ab"), max_size=3), st.sampled_from(ENDINGS)),
        min_size=1,
        max_size=4,
    ),
    st.randoms(),
)
def test_every_call_ends_in_any_order_and_succeeds_only_if_all_make_it(scripts, random):
    matcher = CallMatcher([f"rank {r}" for r in range(len(scripts))])
    made, ready, outcomes = [0] * len(scripts), list(range(len(scripts))), {}
    while ready:
        own = ready.pop(random.randrange(len(ready)))
        (names, ending), number = scripts[own], made[own]
        if number == len(names):
            answers = matcher.leave(own, ending)
        else:
            answers = matcher.arrive(own, protocol.CollectiveCalled(number, 0, names[number], None))
            made[own] += 1
        for answer in answers:
            assert (answer.rank, answer.number) not in outcomes
            outcomes[answer.rank, answer.number] = answer.outcome is None
            ready.append(answer.rank)
    assert outcomes == {
        (own, number): all(other[number : number + 1] == [name] for other, _ in scripts)
        for own, (names, _) in enumerate(scripts)
        for number, name in enumerate(names)
    }


def caught(call, *args):
    with pytest.raises(comm.RankwiseError) as raised:
        call(*args)
    return raised.value


def test_collectives_need_no_process_group_and_name_a_rank_that_does_otherwise(fit, tmp_path):
    def work():
        class OnlyInWorkers:
            def __reduce__(self):
                return eval, (f"__import__('os').getpid() != {driver} or 1 / 0",)

        for step in range(5):
            time.sleep(0.02 * (rank() == step % 3))
            (tmp_path / f"{step}-{rank()}").touch()
            barrier()
            assert len(list(tmp_path.glob(f"{step}-*"))) == 3
        large = torch.arange(300_000) if rank() == 0 else threading.Lock()  # which is never sent
        assert torch.equal(broadcast_from_rank_zero(large), torch.arange(300_000))
        assert broadcast_from_rank_zero(rank() or None) is None
        assert broadcast_from_rank_zero(OnlyInWorkers())
        assert not torch.distributed.is_initialized()
        mismatch = caught(barrier) if rank() != 1 else caught(broadcast_from_rank_zero, 1)
        value = broadcast_from_rank_zero(lambda: 7)()
        return mismatch, value, caught(barrier) if rank() != 2 else None

    driver = os.getpid()
    mismatches, values, absences = zip(*fit(work, 3).return_values, strict=True)
    assert values == (7, 7, 7)
    for error in mismatches:
        assert isinstance(error, comm.CollectiveMismatchError)
        with pytest.raises(type(error), match=r"barrier, but rank 1 .* called broadcast_from_rank"):
            raise error
    for error in absences[:2]:
        with pytest.raises(type(error), match=r"^rank 2 .* returned without calling barrier"):
            raise error


@pytest.mark.parametrize("wait", ["barrier", "listing"])
@pytest.mark.parametrize("fault", ["death", "error"])
def test_a_failed_rank_is_blamed_and_the_waiter_keeps_its_process(fit, tmp_path, wait, fault):
    class Listener(train.UserCallback):
        def after_exception(self, run_context, worker_exceptions):
            blamed.append(list(worker_exceptions))

    def work():
        if rank() == 0 and first_time(tmp_path / "began"):
            (tmp_path / "waits").write_text(str(os.getpid()))
        if rank() == 1 and first_time(tmp_path / "failed"):
            eventually((tmp_path / "waits").exists)
            time.sleep(0.1)
            if fault == "death":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("planted")
        train.report({})
        barrier() if wait == "barrier" else train.get_all_reported_checkpoints()
        return os.getpid()

    blamed = []
    result = fit(work, failure_config=train.FailureConfig(1), callbacks=[Listener()])
    assert blamed == [[1]]
    assert result.return_value == int((tmp_path / "waits").read_text())


def test_a_stopped_attempt_leaves_a_barrier(tmp_path):
    def work():
        if rank() == 0:
            try:
                train.report({})
                barrier()
            finally:
                (tmp_path / "unwound").touch()
        else:
            train.report({})
            eventually((tmp_path / "unwound").exists)

    executor = train.BackendExecutor(train.BackendConfig(), 2)
    executor.start()
    try:
        executor.start_training(work)
        executor.get_next_results()
        executor._attempt.stop()
        eventually((tmp_path / "unwound").exists)
    finally:
        executor.shutdown()


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["rankwise", "gloo"])
def test_a_barrier_against_a_collective_of_torch_ends_at_its_timeout(fit, backend):
    def work():
        barrier()
        torch.distributed.barrier()
        barrier() if rank() else torch.distributed.barrier()

    given = {"torch_config": TorchConfig(backend, timeout_s=5)}
    with pytest.raises(train.WorkerGroupError, match=r"(?si)rank 0 .*time") as error:
        fit(work, trainer=TorchTrainer, given=given)
    assert list(error.value.worker_failures) == [0]


def test_a_rank_that_holds_up_a_barrier_is_a_stall(fit):
    def dawdle():
        time.sleep(20)

    config = train.FailureConfig(stall_warning_s=0.5, stall_timeout_s=2)
    with pytest.raises(train.TrainingWorkerError, match=r"(?s)collective.*rank 1.*dawdle") as error:
        fit(lambda: dawdle() if rank() else barrier(), failure_config=config)
    assert list(error.value.worker_failures) == [1]


def listed(**options):
    reported = train.get_all_reported_checkpoints(**options)
    assert {each.status for each in reported} <= {train.ReportedCheckpointStatus.COMMITTED}
    return [(each.metrics["step"], load(each.checkpoint, "step.json")) for each in reported]


def test_every_rank_lists_the_kept_checkpoints_up_to_its_last_report(fit):
    class Slow(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            time.sleep(0.03)

    def work():
        seen = [listed()]
        for step in range(len(seen[0]) * 2, len(seen[0]) * 2 + 4):
            files = {"step.json": -step} if rank() == 0 and step != 1 else {}
            save({"step": step}, files, checkpoint_upload_mode=ASYNC)
            if step % 2:
                seen.append(listed(consistency_mode=train.CheckpointConsistencyMode.COMMITTED))
                barrier()  # or the next checkpoint could prune one that a rank is reading
        return seen

    options = {"checkpoint_config": train.CheckpointConfig(2), "callbacks": [Slow()]}
    assert fit(work, **options).return_values == [[[], [(0, 0)], [(2, -2), (3, -3)]]] * 2
    resumed = fit(work, **options).return_values
    assert [seen[0] for seen in resumed] == [[(2, -2), (3, -3)]] * 2
    assert [seen[-1][-2:] for seen in resumed] == [[(6, -6), (7, -7)]] * 2


def test_a_listing_that_waits_for_a_rank_in_a_barrier_ends(fit):
    def work():
        if rank() == 1:
            return barrier()
        save({"step": 1}, {"step.json": 1})
        early, error = listed(timeout_s=0.05), caught(listed)
        barrier()
        return early, str(error), listed()

    early, error, late = fit(work).return_value
    assert (early, late) == ([], [(1, 1)])
    assert "but rank 1 " in error
    assert "waits in barrier after 0; call report equally often" in error


def test_a_failed_background_upload_ends_the_waits_for_its_report(fit, tmp_path):
    def fail(checkpoint, name):
        time.sleep(0.1)
        raise OSError("planted")

    def work():
        files = {"a.json": 1} if rank() else {}
        save({}, files, checkpoint_upload_mode=ASYNC, checkpoint_upload_fn=fail)
        barrier() if rank() else train.get_all_reported_checkpoints()

    with pytest.raises(train.WorkerGroupError, match=r"rank 1 .*OSError: planted"):
        fit(work)
