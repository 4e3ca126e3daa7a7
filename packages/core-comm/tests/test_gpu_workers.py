"""Which GPUs local workers get, and what they call them."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rankwise import comm
from rankwise.comm.runtime.platform import gpus
from rankwise.comm.runtime.workers.gpu_allocation import WHOLE, allocate_gpus
from testkit import pretend
from testkit.processes import eventually
from testkit.ranks import ON_GPUS, real_gpu_workers, start_ranks

MASK = "CUDA_VISIBLE_DEVICES"


def gpu_group(count, amount, launcher="auto"):
    return comm.WorkerGroup(count, launcher=launcher, resources_per_worker={"GPU": amount})


def masks(group):
    seen = group.execute(os.getenv, MASK)
    assert seen == [",".join(worker.metadata.accelerator_ids["GPU"]) for worker in group.workers]
    return seen


@pytest.mark.parametrize(
    ("workers", "amount", "expected"),
    [
        (2, 1, ["a", "b"]),
        (1, 2, ["ab"]),
        (3, 0.5, ["a", "a", "b"]),
        (4, 1 / 3, ["a", "a", "a", "b"]),
        (3, 0.6, ["a", "b", "c"]),
        (4, 0.6, None),
        (2, 2, None),
    ],
)
def test_gpus_are_shared_out_as_ray_does(workers, amount, expected):
    allocations = allocate_gpus(dict.fromkeys("abc", WHOLE), workers, amount)
    assert (allocations and list(map("".join, allocations))) == expected


@given(
    st.dictionaries(st.sampled_from("abcd"), st.integers(0, WHOLE) | st.just(WHOLE)),
    st.integers(1, 9),
    st.floats(0.001, 1) | st.sampled_from([2, 3]),
)
def test_no_gpu_is_given_out_twice(free, workers, amount):
    allocations = allocate_gpus(free, workers, amount) or []
    assert all(sum(each.get(gpu, 0) for each in allocations) <= free[gpu] for gpu in free)
    assert all(
        sum(each.values()) / WHOLE == pytest.approx(amount, abs=1e-4) for each in allocations
    )


def test_local_workers_get_gpus_from_the_drivers_mask_and_give_them_back(monkeypatch):
    monkeypatch.setenv(MASK, "3,GPU-1,MIG-0-a")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with gpu_group(3, 0.5) as first:
        assert masks(first) == ["3", "3", "GPU-1"]
        with pytest.raises(comm.RankwiseError, match=r"other groups leave 1.5 of 3 free"):
            gpu_group(2, 1)
    with gpu_group(1, 3) as second:
        assert masks(second) == ["3,GPU-1,MIG-0-a"]
    with pytest.raises(ValueError, match="2 GPU for each of 2 workers, since torch sees 3"):
        gpu_group(2, 2, "mp")
    with pytest.raises(ValueError, match="whole number"):
        gpu_group(1, 1.5)


def test_a_worker_finds_its_own_device_under_any_mask(monkeypatch):
    def find(mask):
        os.environ[MASK] = mask
        with pretend.gpus():
            return gpus.own_device().index, gpus.Gpu.in_use().global_id[:7]

    monkeypatch.setenv(MASK, "2,GPU-5,MIG-7-b")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with gpu_group(3, 1) as group:
        buses = ["0000:02", "0000:05", "0000:07"]
        alone = group.execute(lambda: find(os.environ[MASK]))
        assert alone == [(0, bus) for bus in buses]
        shared = group.execute(find, "MIG-7-b,0,2,MIG-7-a,GPU-5")
        assert shared == list(zip([2, 4, 0], buses, strict=True))


def add_ones(c):
    c.allreduce(x := torch.ones(4, device="cuda"))
    return c.backend, torch.cuda.device_count(), x


@pytest.mark.multi_gpu
def test_spawn_gives_each_rank_a_gpu():
    for backend, visible, x in comm.spawn(add_ones, 2, backend="nccl"):
        assert (backend, visible, x.tolist()) == ("nccl", 1, [2] * 4)


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_go_through_host_memory():
    for backend, _, x in comm.spawn(add_ones, 2):
        assert (backend, x.is_cuda, x.tolist()) == ("shm", True, [2] * 4)


@pytest.mark.gpu
def test_nccl_is_captured_and_a_death_ends_the_replay(tmp_path):
    def work(c):
        c.allreduce(x := torch.ones(4))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            c.allreduce(x)
        graph.replay()
        assert x.tolist() == [4] * 4
        if c.rank == 1:
            eventually((tmp_path / "replayed").exists)
            os._exit(1)
        graph.replay()
        (tmp_path / "replayed").touch()
        torch.cuda.synchronize()
        c.barrier()

    with real_gpu_workers(2) as group:
        error = start_ranks(group.workers, ON_GPUS.values[0], work)[0].exception()
    assert (type(error), error.rank) == (comm.PeerLostError, 1)
