"""Which device is chosen, and which GPU each rank gets. The GPUs here are only numbers."""

import contextlib
import os
import sys
from unittest import mock

import pytest
import torch

from rankwise.comm import RankwiseError
from rankwise.comm._collectives.connect import join
from rankwise.comm.runtime.rendezvous.server import RendezvousServer
from rankwise.comm.runtime.threads import gather
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.cache_sizing import CacheSize
from rankwise.serve._engine.executor import Executor
from rankwise.serve._engine.launch import resolve_device, start_workers
from rankwise.serve._engine.process import EngineLauncher
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._worker import gpu_checks
from rankwise.serve._worker.gpu_checks import gpu_memory
from testkit import pretend
from testkit.clusters import add_node, ray_cluster
from testkit.models import tiny_checkpoint

GIB = 2**30


@pytest.fixture
def gpus(monkeypatch):
    """Sets the ids that this process sees. No machine has those, so no worker finds a GPU."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def show(*ids):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(ids))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(ids))

    return show


def plan_of(**options):
    model = read_model(ModelSource(str(tiny_checkpoint("llama"))), trust_remote_code=False)[0]
    return make_plan(EngineOptions(**options), model)


@pytest.mark.parametrize(
    ("asked", "ids", "cuda", "chosen"),
    [
        ("auto", ["90"], "13.0", "cuda"),
        ("auto", ["90"], None, "cpu"),
        ("auto", [], "13.0", "cpu"),
        ("cpu", ["90"], "13.0", "cpu"),
    ],
)
def test_auto_takes_a_gpu_that_torch_can_use(gpus, capsys, asked, ids, cuda, chosen):
    gpus(*ids)
    plan = plan_of(device=asked)
    with mock.patch.object(torch.version, "cuda", cuda):
        settings = resolve_device(plan).settings
    assert (settings.device, settings.max_step_tokens) == (chosen, 512 if chosen == "cpu" else 2048)
    assert ("built without CUDA" in capsys.readouterr().err) == (cuda is None)


def test_without_a_gpu_cuda_is_refused(gpus):
    gpus()
    with pytest.raises(RankwiseError, match=r"none is visible here; .* use --device cpu"):
        Executor(plan_of(device="cuda"))


def placement(**options):
    """Each rank's GPU as the log gives it, and whether the log warns of sharing."""
    with contextlib.closing(Executor(plan_of(device="cuda", **options))) as executor:
        with pytest.raises(RankwiseError, match="can't use its GPU; check the driver"):
            executor.size_cache()
        lines = list(executor._describe())
    ids = [line.partition(" on GPU ")[2] for line in lines if " holds " in line]
    return ids, "through host memory" in lines[-1]


def test_more_ranks_than_gpus_share_them_and_say_so(gpus):
    gpus("90", "91")
    ids, warns = placement(tensor_parallel_size=3)
    assert (len(ids), set(ids), warns) == (3, {"90", "91"}, True)


@pytest.mark.heavy
def test_each_rank_gets_a_gpu_of_its_own(gpus):
    gpus("90", "91", "92")
    assert placement(pipeline_parallel_size=2) == (["90", "91"], False)


@pytest.mark.heavy
def test_on_ray_a_tensor_group_gets_the_gpus_of_one_node(gpus):
    with ray_cluster({"num_cpus": 0, "num_gpus": 0}) as cluster:
        with pytest.raises(RankwiseError, match="the Ray cluster has none"):
            Executor(plan_of(device="cuda"))
        for ids in (["90", "91"], ["92", "93"]):
            gpus(*ids)
            add_node(cluster, num_cpus=2, num_gpus=2)
        ids, warns = placement(tensor_parallel_size=2, pipeline_parallel_size=2)
        assert (sorted([ids[:2], ids[2:]]), warns) == ([["90", "91"], ["92", "93"]], False)
        ids, warns = placement(tensor_parallel_size=5)
        assert (len(ids), warns) == (5, True)


@pytest.mark.heavy
def test_the_process_of_each_replica_sees_gpus_of_its_own(gpus):
    gpus("90", "91", "92", "93", "94")
    options = EngineOptions(data_parallel_size=2, tensor_parallel_size=2)

    def start(replica):
        return groups.enter_context(EngineLauncher(options, False, replica)._start_host(options))

    def mask(group):
        return group.execute(os.getenv, "CUDA_VISIBLE_DEVICES")[0]

    with contextlib.ExitStack() as groups:
        first, second = start(0), start(1)
        assert (mask(first), mask(second)) == ("90,91", "92,93")
        first.shutdown()
        assert mask(start(0)) == "90,91"


@contextlib.contextmanager
def on_pretend_gpus(prepare=int, **options):
    """An executor whose workers have pretend GPUs with 80 GiB, and have then run `prepare`."""

    def pretend_with_room():
        pretend.gpus_for_good()
        torch.cuda.get_device_capability = lambda _: (9, 0)
        torch.cuda.mem_get_info = lambda _: (80 * GIB, 80 * GIB)
        prepare()

    def start(plan):
        group = start_workers(plan)
        group.execute(pretend_with_room)
        return group

    with mock.patch("rankwise.serve._engine.executor.start_workers", start):
        executor = Executor(plan_of(device="cuda", **options))
    with contextlib.closing(executor):
        yield executor


def remove_cupy():
    sys.modules["cupy"] = None


@pytest.mark.parametrize(
    ("ids", "tp", "pp"),
    [(["MIG-1-a", "MIG-1-b"], 2, 1), pytest.param(["1", "2"], 2, 3, marks=pytest.mark.heavy)],
)
def test_ranks_share_a_gpu_as_their_communicators_see_it_and_need_no_cupy(gpus, ids, tp, pp):
    gpus(*ids)
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    with on_pretend_gpus(remove_cupy, **layout) as executor:
        assert executor.size_cache().blocks > 0
        assert "through host memory" in list(executor._describe())[-1]
        workers = executor.group.workers
        server = RendezvousServer([worker.place for worker in workers])
        contexts = zip(workers, executor._contexts(server), strict=True)
        joined = [w.execute_async(lambda s: join(s.rendezvous).backend, s) for w, s in contexts]
        assert gather(joined) == ["shm"] * len(workers)


def test_a_missing_cupy_is_found_before_the_model_loads(gpus):
    gpus("1", "2")
    with (
        on_pretend_gpus(remove_cupy, pipeline_parallel_size=2) as executor,
        pytest.raises(RankwiseError, match=r"pip install cupy-cuda13x.* or serve on one GPU"),
    ):
        executor.size_cache()


def test_restarted_workers_load_only_once_the_old_ones_memory_is_back(gpus):
    def free_memory_slowly():
        sys.rooms = [0, GIB, 80 * GIB]
        torch.cuda.mem_get_info = lambda _: (sys.rooms.pop(0), 80 * GIB)

    gpus("1")
    with on_pretend_gpus(free_memory_slowly) as executor:
        with (
            mock.patch.object(executor.group, "create", side_effect=InterruptedError),
            pytest.raises(InterruptedError),
        ):
            executor.load(CacheSize(8), on_failure=int)
        assert executor.group.execute(lambda: sys.rooms) == [[]]


def test_a_gpu_before_ampere_is_refused():
    old = {"get_device_capability": lambda _: (7, 5), "get_device_name": lambda _: "Tesla T4"}
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, **old),
        mock.patch.object(gpu_checks, "own_device", return_value=torch.device("cuda", 0)),
        pytest.raises(RankwiseError, match=r"Tesla T4 has compute capability 7\.5"),
    ):
        gpu_memory(needs_nccl=False)


def test_without_triton_the_error_says_how_to_get_it():
    with (
        mock.patch.dict(sys.modules, triton=None),
        pytest.raises(RankwiseError, match="pip install triton"),
    ):
        gpu_memory(needs_nccl=False)


def test_the_interpreter_refuses_bfloat16(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RankwiseError, match="use --dtype float16"):
        plan_of(device="cuda", dtype="bfloat16")
