"""BackendExecutor and the backends, on local workers."""

import contextlib
import gc
import json
import os
import sys
import time
import weakref
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler

from rankwise import comm, train
from rankwise.comm.runtime.workers.ray import launcher, ray_runtime
from rankwise.train.jax import JaxConfig
from rankwise.train.tensorflow import TensorflowConfig
from rankwise.train.torch import (
    TorchConfig,
    TorchTrainer,
    get_device,
    prepare_data_loader,
    prepare_model,
)
from testkit import pretend, processes
from testkit.ranks import pass_for_another_host
from testkit.training import load, rank, save

pytestmark = pytest.mark.usefixtures("shared_supervisor")


@contextlib.contextmanager
def started(config, hook=None, **resources):
    executor = train.BackendExecutor(config, 2, resources or None)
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


@pytest.fixture(scope="module")
def torch_executor():
    """Shared, because its workers take seconds to import DDP and FSDP."""
    with started(TorchConfig()) as executor:
        yield executor


@contextlib.contextmanager
def restarted(executor, config):
    """Gives the workers a new process group, as a recovery does."""
    backend = config.backend_cls()  # it hosts the store, so it must outlive the block
    backend.on_shutdown(executor.worker_group, config)
    backend.on_start(executor.worker_group, config)
    yield executor


@pytest.mark.usefixtures("own_supervisor")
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
    with pytest.raises(train.TrainingFailedError, match="bytes of shared memory"):
        run(executor, lambda: processes.limit_file_size(2**20) or bytes(2**22))
    executor.worker_group.execute(processes.limit_file_size)


def test_it_trains_again_after_an_error(executor):
    with pytest.raises(train.TrainingFailedError, match="metrics must be a dict"):
        run(executor, lambda: train.report(1.0))
    assert run(executor, rank) == [0, 1]


@pytest.mark.parametrize(
    ("size", "seconds"), [(300 * 2**20, 0), pytest.param(1, 30, marks=pytest.mark.heavy)]
)
def test_a_failed_functions_cycles_are_freed_at_once_if_large(size, seconds):
    def fail():
        gc.disable()
        model = nn.Identity()
        model.cycle = [model, b"x" * size]
        sys.left_behind = weakref.ref(model)
        raise KeyError

    executor = train.BackendExecutor(train.BackendConfig())
    executor.start()
    with contextlib.ExitStack() as owned:
        owned.callback(executor.shutdown)
        with pytest.raises(train.TrainingFailedError):
            run(executor, fail)
        run(executor, lambda: processes.eventually(lambda: sys.left_behind() is None, seconds))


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


def check_training(executor, strategy, backend):
    def work():
        weights = trained(strategy, prepare_data_loader(DataLoader(samples, 4)))
        assert (dist.get_backend(), {each.device for each in weights}) == (backend, {get_device()})
        return [each.cpu() for each in weights]

    samples = torch.linspace(-1, 1, 96).view(24, 4)
    torch.testing.assert_close(run(executor, work), [trained(None, samples.split(8))] * 2)


@pytest.mark.parametrize(("backend", "init_method"), [(None, "env"), ("gloo", "tcp")])
def test_torch_trains_as_one_process_does(
    torch_executor, backend, init_method, caplog, monkeypatch
):
    config = TorchConfig(backend, init_method)
    with restarted(torch_executor, config) as executor:
        facts = run(executor, lambda: (dist.get_backend(), os.environ["RANK"], get_device().type))
        assert facts == [(backend or "rankwise", each, "cpu") for each in "01"]
        pids = [os.getpid(), *executor.worker_group.execute(os.getpid)]
        assert processes.listening_addresses(pids) == {"127.0.0.1"}
        for strategy in ("ddp", "fsdp"):
            check_training(executor, strategy, backend or "rankwise")

        monkeypatch.setenv("TORCH_PROCESS_GROUP_SHUTDOWN_TIMEOUT_S", "0")
        for _ in range(2):
            config.backend_cls().on_shutdown(executor.worker_group, config)
            assert run(executor, dist.is_initialized) == [False, False]
        assert "did not shut down within 0 s" in caplog.text


def test_a_mesh_and_any_later_group_keep_the_runs_timeout(torch_executor):
    def work():
        def seconds(group):
            return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()

        # With a GPU, torch gives a mesh a new group in place of Gloo's.
        with mock.patch.object(torch.cuda, "is_available", return_value=True):
            mesh = prepare_model(nn.Linear(2, 2), parallel_strategy="fsdp").weight.device_mesh
        assert mesh.get_group() is dist.group.WORLD
        grid = init_device_mesh("cpu", (2, 1))
        return [seconds(group) for group in (mesh.get_group(), grid.get_group(0), dist.new_group())]

    with restarted(torch_executor, TorchConfig("gloo", timeout_s=77)) as executor:
        assert run(executor, work) == [[77] * 3] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_cpus_train_as_one_does(strategy):
    with started(TorchConfig()) as executor:
        check_training(executor, strategy, "rankwise")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_gpus_train_as_one_cpu_does(strategy, backend):
    has_two = backend == "nccl" and torch.cuda.device_count() > 1
    hook = pass_for_another_host if backend == "nccl" and not has_two else None
    with started(TorchConfig(), hook, GPU=1 if has_two else 0.5) as executor:
        check_training(executor, strategy, backend)


@pytest.mark.parametrize(
    ("mask", "share", "expected"),
    [
        ("7,2", 1, [("2,7", 0), ("2,7", 1)]),
        ("GPU-4,GPU-1", 0.5, [("GPU-4", 0), ("GPU-4", 0)]),
        ("MIG-3-b,MIG-3-a", 1, [("MIG-3-a", 0), ("MIG-3-b", 0)]),
    ],
)
def test_a_local_worker_is_on_its_own_device(mask, share, expected, monkeypatch, caplog):
    def where():
        assert get_device().index == torch.cuda.current_device()
        return os.environ["CUDA_VISIBLE_DEVICES"], get_device().index

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    has_one_gpu = mask != "7,2"
    config = TorchConfig(None if has_one_gpu else "gloo")
    with started(config, pretend.gpus_for_good, GPU=share) as executor:
        assert run(executor, where) == expected
        assert run(executor, dist.get_backend) == ["gloo"] * 2
        assert ("go through host memory" in caplog.text) == has_one_gpu
        if has_one_gpu:
            with pytest.raises(ValueError, match="ranks 0 and 1 share the GPU"):
                config.backend_cls().on_start(executor.worker_group, TorchConfig("nccl"))


class AveragingBackend(train.Backend):
    def on_start(self, worker_group, backend_config):
        def join(rank):
            store = dist.FileStore(backend_config.path)
            sys.communicator = comm.init(rank=rank, world_size=2, store=store)

        for joining in [w.execute_async(join, r) for r, w in enumerate(worker_group.workers)]:
            joining.result()


@dataclass
class AveragingConfig(train.BackendConfig):
    path: str
    backend_cls = AveragingBackend


def test_a_users_backend_trains(tmp_path):
    def work():
        weight = torch.zeros((), requires_grad=True)
        for _ in range(20):
            (gradient,) = torch.autograd.grad((weight - 2 - 2 * rank()) ** 2, weight)
            sys.communicator.allreduce(gradient, op=comm.ReduceOp.AVG)
            weight.data -= 0.25 * gradient
        return weight.item()

    with started(AveragingConfig(str(tmp_path / "store"))) as executor:
        assert run(executor, work) == pytest.approx([3, 3], abs=1e-4)


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU")
@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"use_gpu": True}, "ask for a GPU, and this machine has none"),
        ({"num_workers": (1, 4), "use_gpu": True}, "this machine has none"),
        ({"resources_per_worker": {"gpu": 1}}, "named 'gpu'; did you mean 'GPU'"),
    ],
)
def test_what_this_machine_lacks_is_refused_before_ray_starts(scaling, message, tmp_path):
    trainer = TorchTrainer(
        lambda: None,
        scaling_config=train.ScalingConfig(**scaling),
        run_config=train.RunConfig(storage_path=tmp_path),
    )
    with (
        mock.patch.dict(os.environ, RAY_TMPDIR=str(tmp_path)),
        mock.patch.object(launcher, "has_gpu_driver", return_value=False),
        mock.patch.object(ray_runtime, "connect", side_effect=AssertionError("Ray was started")),
        pytest.raises(train.TrainingFailedError, match=message),
    ):
        trainer.fit()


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
def test_a_prepared_loader_shards_each_epoch(executor, options):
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
