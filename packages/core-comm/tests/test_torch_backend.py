"""`init_process_group("rankwise")`, with Gloo as the reference."""

import os
import socket
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rankwise import comm
from testkit import processes


def test_ddp_and_fsdp2_under_torchrun_train_to_gloos_weights(tmp_path):
    script = Path(__file__).with_name("torchrun_script.py")
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={reserved.getsockname()[1]}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
        for backend in ("gloo", "rankwise"):
            result = processes.run([*torchrun, script, backend, tmp_path / backend])
            assert result.returncode == 0, result.stderr
    ours, gloos = torch.load(tmp_path / "rankwise"), torch.load(tmp_path / "gloo")
    assert not torch.equal(ours["ddp"]["0.weight"], ours["untrained"]["0.weight"])
    torch.testing.assert_close(ours, gloos, rtol=0, atol=0)


@pytest.fixture(scope="module")
def workers():
    with comm.WorkerGroup(3) as group:
        group.execute(lambda: os.environ.update(GLOO_SOCKET_IFNAME="lo"))
        yield group.workers


def with_process_group(workers, backend, function, folder):
    def run(rank):
        dist.init_process_group(backend, f"file://{folder}/{backend}", rank=rank, world_size=3)
        try:
            return function(rank)
        finally:
            dist.destroy_process_group()

    futures = [worker.execute_async(run, rank) for rank, worker in enumerate(workers)]
    return [future.result() for future in futures]


def test_torchs_functions_give_gloos_results(workers, tmp_path):
    def work(rank):
        results = {}

        def new(name, size=6):
            return results.setdefault(name, torch.arange(size) * (rank + 1.0))

        def several(name):
            return [new(f"{name} {index}") for index in range(3)]

        for op in ("SUM", "PRODUCT", "MIN", "MAX"):
            dist.all_reduce(new(op), getattr(dist.ReduceOp, op))
        dist.all_reduce(new("async"), async_op=True).wait()
        dist.all_reduce(new("future"), async_op=True).get_future().wait()
        dist.broadcast(new("broadcast"), 2)
        dist.reduce(total := new("input").clone(), 1)
        results["reduce"] = total if rank == 1 else None
        dist.all_gather(several("all_gather"), new("input"))
        dist.all_gather_single(new("all_gather_single", 18), new("input"))
        dist.reduce_scatter(new("reduce_scatter"), several("inputs"))
        dist.reduce_scatter_single(new("reduce_scatter_single", 2), new("input"))
        dist.all_to_all_single(new("all_to_all_single"), new("input"))
        dist.gather(new("input"), several("gather") if rank == 1 else None, 1)
        dist.scatter(new("scatter"), several("inputs") if rank == 2 else None, 2)
        dist.barrier()
        ring = [
            dist.P2POp(dist.isend, new("input"), (rank + 1) % 3),
            dist.P2POp(dist.irecv, new("ring"), (rank - 1) % 3),
        ]
        for started in dist.batch_isend_irecv(ring):
            started.wait()
        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(new("subgroup"), group=pair)
        dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
        return results, objects

    ours, gloos = (with_process_group(workers, b, work, tmp_path) for b in ("rankwise", "gloo"))
    for (our_tensors, our_objects), (tensors, objects) in zip(ours, gloos, strict=True):
        torch.testing.assert_close(our_tensors, tensors, rtol=0, atol=0)
        assert our_objects == objects


def test_a_rank_that_leaves_ddp_is_named(workers, tmp_path):
    def work(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if rank != 1:
            with pytest.raises(Exception, match="rank 1 destroyed its communicator"):
                model(torch.ones(2)).sum().backward()
        return dist.get_backend()

    assert with_process_group(workers, "rankwise", work, tmp_path) == ["rankwise"] * 3
