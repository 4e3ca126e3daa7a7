"""BackendExecutor and the backends, on local workers."""

import contextlib
import json
import os
import resource
import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler

from rankwise import train
from rankwise.train.jax import JaxConfig
from rankwise.train.tensorflow import TensorflowConfig
from rankwise.train.torch import TorchConfig, get_device, prepare_data_loader, prepare_model
from testkit import processes
from testkit.training import load, rank, save


@contextlib.contextmanager
def started(config, hook=None):
    executor = train.BackendExecutor(config, num_workers=2)
    executor.start(hook)
    try:
        yield executor
    finally:
        executor.shutdown()


def run(executor, function):
    executor.start_training(function)
    return executor.finish_training()


def note(event):
    os.environ["EVENTS"] = f"{os.environ.get('EVENTS', '')} {event}".strip()


class NotingBackend(train.Backend):
    def on_start(self, worker_group, backend_config):
        worker_group.execute(note, backend_config.word)

    def on_shutdown(self, worker_group, backend_config):
        backend_config.at_shutdown = worker_group.execute(os.getenv, "EVENTS")


@dataclass
class NotingConfig(train.BackendConfig):
    word: str = "backend"
    backend_cls = NotingBackend


@pytest.fixture(scope="module")
def executor():
    with started(train.BackendConfig()) as executor:
        yield executor


def test_an_executors_life():
    config = NotingConfig()
    executor = train.BackendExecutor(config, 2, {"CPU": 99})
    with pytest.raises(train.InactiveWorkerGroupError):
        executor.start_training(int)
    executor.start(lambda: note("hook"))
    pids = [worker.metadata.pid for worker in executor.worker_group.workers]
    assert run(executor, lambda: os.environ["EVENTS"]) == ["hook backend"] * 2
    executor.shutdown()
    executor.shutdown()
    assert config.at_shutdown == ["hook backend"] * 2
    processes.await_end(pids)
    with pytest.raises(train.InactiveWorkerGroupError):
        executor.start_training(int)


def test_calls_out_of_order_leave_it_usable(executor):
    for method in (executor.get_next_results, executor.pause_reporting, executor.finish_training):
        with pytest.raises(train.TrainBackendError):
            method()
    executor.start_training(lambda: "first")
    with pytest.raises(train.TrainBackendError):
        executor.start_training(lambda: "second")
    assert executor.finish_training() == ["first"] * 2
    with pytest.raises(TypeError, match="pickle"):
        executor.start_training((n for n in ()).__next__)
    assert run(executor, rank) == [0, 1]


def test_results_come_in_rounds(executor):
    def work():
        save({"rank": rank()}, {f"{rank()}.json": rank()})
        if rank() == 1:
            train.report({"loss": torch.tensor(0.5, requires_grad=True)})

    executor.start_training(work)
    first, second, end = (executor.get_next_results() for _ in range(3))
    assert [each.metrics for each in first] == [{"rank": 0}, {"rank": 1}]
    assert load(first[0].checkpoint, "1.json") == 1
    assert (second, end) == ([None, ({"loss": 0.5}, None)], None)
    executor.finish_training()


def test_paused_reporting_lets_training_finish(executor):
    executor.start_training(lambda: len([train.report({"i": i}) for i in range(20_000)]))
    assert executor.get_next_results()[0].metrics == {"i": 0}
    executor.pause_reporting()
    assert executor.finish_training() == [20_000] * 2


def test_a_result_that_cannot_be_sent_is_an_error(executor):
    def limit_files(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with pytest.raises(train.TrainingFailedError, match="bytes of shared memory"):
        run(executor, lambda: limit_files(2**20) or bytes(2**22))
    executor.worker_group.execute(limit_files, resource.RLIM_INFINITY)


def test_it_trains_again_after_an_error(executor):
    with pytest.raises(train.TrainingFailedError, match="metrics must be a dict"):
        run(executor, lambda: train.report(1.0))
    assert run(executor, rank) == [0, 1]


def test_an_error_arrives_while_another_worker_sleeps_and_so_does_a_death():
    with started(train.BackendConfig()) as executor:
        executor.start_training(lambda: 1 / 0 if rank() == 1 else time.sleep(999))
        with pytest.raises(train.TrainingFailedError, match="rank 1") as caught:
            executor.get_next_results()
        assert type(caught.value.__cause__) is ZeroDivisionError
    with (
        started(train.BackendConfig()) as executor,
        pytest.raises(train.TrainingWorkerError, match=r"rank 1 .* exited with status 3"),
    ):
        run(executor, lambda: os._exit(3) if rank() == 1 else time.sleep(999))


def trained(strategy, batches):
    """The weights after a few steps. Each rank starts from others, which rank 0's must replace."""
    torch.manual_seed(rank() if strategy else 0)
    model = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1))
    wrapped = prepare_model(model, parallel_strategy=strategy) if strategy else model
    optimiser = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for batch in batches:
        optimiser.zero_grad()
        wrapped(batch).square().mean().backward()
        optimiser.step()
    return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]


@pytest.mark.parametrize(("backend", "init_method"), [(None, "env"), ("gloo", "tcp")])
def test_torch_trains_as_one_process_does(backend, init_method, caplog, monkeypatch):
    samples = torch.linspace(-1, 1, 96).view(24, 4)
    config = TorchConfig(backend, init_method)
    with started(config) as executor:
        facts = run(executor, lambda: (dist.get_backend(), os.environ["RANK"], get_device().type))
        assert facts == [(backend or "rankwise", each, "cpu") for each in "01"]
        pids = [os.getpid(), *executor.worker_group.execute(os.getpid)]
        assert processes.listening_addresses(pids) == {"127.0.0.1"}
        for strategy in ("ddp", "fsdp"):
            weights = run(
                executor,
                lambda s=strategy: trained(s, prepare_data_loader(DataLoader(samples, 4))),
            )
            torch.testing.assert_close(weights, [trained(None, samples.split(8))] * 2)

        monkeypatch.setenv("TORCH_PROCESS_GROUP_SHUTDOWN_TIMEOUT_S", "0")
        for _ in range(2):
            config.backend_cls().on_shutdown(executor.worker_group, config)
            assert run(executor, dist.is_initialized) == [False, False]
        assert "did not shut down within 0 s" in caplog.text


def test_nccl_without_a_gpu_is_explained():
    with pytest.raises(RuntimeError, match="needs a GPU"), started(TorchConfig("nccl")):
        pass


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "batch_size": 2},
        {"batch_size": 2, "num_workers": 1},
        {"sampler": SubsetRandomSampler(range(12))},
        {"batch_sampler": BatchSampler(SubsetRandomSampler(range(12)), 3, False)},
    ],
)
def test_a_prepared_loader_shares_out_each_epoch(executor, options):
    def epoch():
        torch.manual_seed(rank())
        loader = prepare_data_loader(DataLoader(range(12), **options))
        loader.sampler.set_epoch(1)
        return torch.cat(list(loader)).tolist()

    first, second = run(executor, epoch)
    assert len(first) == len(second)
    assert sorted(first + second) == list(range(12))


def test_tf_config_has_one_list_and_distinct_indices():
    with started(TensorflowConfig()) as executor:
        first, second = run(executor, lambda: json.loads(os.environ["TF_CONFIG"]))
    assert first["cluster"] == second["cluster"]
    assert len(set(first["cluster"]["worker"])) == 2
    assert [first["task"], second["task"]] == [{"type": "worker", "index": i} for i in (0, 1)]


@pytest.mark.heavy
def test_tensorflow_trains():
    def work():
        import tensorflow as tf

        strategy, target = tf.distribute.MultiWorkerMirroredStrategy(), 2.0 + 2 * rank()
        with strategy.scope():
            weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)

        def step():
            with tf.GradientTape() as tape:
                loss = (weight - target) ** 2
            weight.assign_sub(0.25 * tape.gradient(loss, weight))

        for _ in range(20):
            strategy.run(step)
        return float(weight.numpy())

    with started(TensorflowConfig()) as executor:
        assert run(executor, work) == pytest.approx([3, 3], abs=1e-4)


@pytest.mark.heavy
def test_jax_trains():
    def work():
        import jax
        from jax.experimental.multihost_utils import process_allgather

        weight, target = 0.0, 2.0 + 2 * jax.process_index()
        for _ in range(20):
            gradient = jax.grad(lambda w: (w - target) ** 2)(weight)
            weight -= 0.25 * float(process_allgather(gradient).mean())
        return weight

    with started(JaxConfig()) as executor:
        assert run(executor, work) == pytest.approx([3, 3], abs=1e-4)


@pytest.mark.heavy
def test_jax_for_tpus_starts_and_stops_without_one(monkeypatch, caplog):
    def is_initialised():
        import jax

        return jax.distributed.is_initialized()

    monkeypatch.setenv("JAX_DISTRIBUTED_SHUTDOWN_TIMEOUT_S", "0")
    config = JaxConfig(use_tpu=True)
    with started(config) as executor:
        assert run(executor, is_initialised) == [True, True]
        config.backend_cls().on_shutdown(executor.worker_group, config)
        assert run(executor, is_initialised) == [False, False]
    assert "jax.distributed did not shut down within 0 s" in caplog.text
