"""Which device is chosen, and which GPU each rank gets. The GPUs here are only numbers."""

import contextlib
import sys
from unittest import mock

import pytest
import torch

from rankwise.comm import RankwiseError, _gpus
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.executor import Executor
from rankwise.serve._engine.launch import settle_device
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._models.model import read_model
from rankwise.serve._models.source import ModelSource
from rankwise.serve._worker.cards import room_on_card
from testkit.clusters import add_node, ray_cluster
from testkit.models import tiny_checkpoint


@pytest.fixture
def gpus(monkeypatch):
    """Sets the ids that this process sees. No machine has those, so no worker finds a card."""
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
        settings = settle_device(plan).settings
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


def test_a_gpu_before_ampere_is_refused():
    old = {"get_device_capability": lambda _: (7, 5), "get_device_name": lambda _: "Tesla T4"}
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, **old),
        mock.patch.object(_gpus, "own_device", return_value=torch.device("cuda", 0)),
        pytest.raises(RankwiseError, match=r"Tesla T4 has compute capability 7\.5"),
    ):
        room_on_card(needs_nccl=False)


def test_without_triton_the_error_says_how_to_get_it():
    with (
        mock.patch.dict(sys.modules, triton=None),
        pytest.raises(RankwiseError, match="pip install triton"),
    ):
        room_on_card(needs_nccl=False)


def test_the_interpreter_refuses_bfloat16(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RankwiseError, match="use --dtype float16"):
        plan_of(device="cuda", dtype="bfloat16")
