"""What torch builds on a process group, on ours and on Gloo's."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from testkit import processes
from testkit.process_groups import assert_as_gloo, on_ranks, three_workers

pytestmark = pytest.mark.heavy

ROUNDING = 1e-5  # three ranks' sums come in another order in Gloo


@pytest.fixture(scope="module")
def workers():
    with three_workers() as workers:
        yield workers


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 36), nn.Tanh(), nn.Linear(36, 36), nn.Linear(36, 12))


def train(model, steps=5, optimiser=None, make_input=lambda: torch.randn(4, 12)):
    optimiser = optimiser or torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        optimiser.zero_grad()
        model(make_input()).square().mean().backward()
        optimiser.step()
    return weights(model)


def weights(model):
    return [getattr(each, "full_tensor", each.clone)().detach() for each in model.parameters()]


@pytest.mark.timeout(1200)
def test_torchs_own_suite_passes():
    script = Path(__file__).with_name("torch_suite.py")
    with processes.started([sys.executable, script, "rankwise"]) as program:
        output, errors = program.communicate()
    assert program.returncode == 0, errors
    outcomes = json.loads(output)
    assert [name for name, outcome in outcomes.items() if outcome != "passed"] == [], errors
    assert len(outcomes) >= 90


def add_hook(model, name):
    from torch.distributed.algorithms import ddp_comm_hooks as hooks
    from torch.distributed.algorithms.ddp_comm_hooks import (
        default_hooks,
        post_localSGD_hook,
        powerSGD_hook,
    )

    power = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
    if name.startswith("built-in"):
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, name.split()[1]))
    elif name == "post-local SGD":
        state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    elif name == "optimizer":
        model._register_fused_optim(torch.optim.SGD, 0.1)
    elif name.endswith(("wrapper", "compress_hook")):
        hook, state = getattr(default_hooks, name), None
        if name.endswith("wrapper"):
            hook, state = hook(powerSGD_hook.powerSGD_hook), power
        # DDP refuses the bf16 hooks by their names, unless torch was built with NCCL.
        model.register_comm_hook(state, lambda state, bucket: hook(state, bucket))
    elif "powerSGD" in name:
        model.register_comm_hook(power, getattr(powerSGD_hook, name))
    else:
        hooks.register_ddp_comm_hook(hooks.DDPCommHookType[name], model)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("ALLREDUCE", ROUNDING),
        ("NOOP", 0),
        ("FP16_COMPRESS", 1e-3),
        ("powerSGD_hook", ROUNDING),
        ("fp16_compress_wrapper", 1e-3),
        ("bf16_compress_wrapper", 1e-2),
        ("bf16_compress_hook", 1e-2),
        ("post-local SGD", ROUNDING),
        ("optimizer", ROUNDING),
        ("built-in ALLREDUCE", ROUNDING),
        ("built-in FP16_COMPRESS", 1e-3),
    ],
)
def test_a_ddp_hook_trains_to_gloos_weights(workers, name, tolerance):
    def work(rank):
        add_hook(model := DDP(new_model()), name)
        return train(model)

    assert_as_gloo(workers, work, tolerance=tolerance)


@pytest.mark.parametrize(
    "name", ["QUANTIZE_PER_TENSOR", "QUANTIZE_PER_CHANNEL", "batched_powerSGD_hook"]
)
def test_a_hook_that_is_broken_in_torch_fails_as_it_does_on_gloo(workers, name):
    def work(rank):
        add_hook(model := DDP(new_model()), name)
        with pytest.raises((RuntimeError, AssertionError)) as caught:
            train(model)
        return "IndexError" in str(caught.value), caught.type is AssertionError

    assert all(map(any, assert_as_gloo(workers, work)))


@pytest.mark.parametrize("layout", ["shm", "hierarchical"])
def test_powersgd_on_several_buckets_trains_as_it_does_one_bucket_at_a_time(workers, layout):
    """Gloo leaves the order of callbacks' collectives to chance, so there they take turns."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    def one_at_a_time(state, bucket):
        (future := hooks.powerSGD_hook(state, bucket)).wait()
        return future

    def work(hook):
        model = DDP(new_model(), bucket_cap_mb=0.001)
        state = hooks.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, hook)
        trained = train(model, 12)
        assert len(state.error_dict) >= 3
        return trained

    ours = on_ranks(workers, lambda _: work(hooks.powerSGD_hook), layout=layout)
    gloos = on_ranks(workers, lambda _: work(one_at_a_time), "gloo")
    torch.testing.assert_close(ours, gloos, rtol=ROUNDING, atol=ROUNDING)


@pytest.mark.parametrize("name", ["ALLREDUCE", "powerSGD_hook", "built-in FP16_COMPRESS"])
def test_a_rank_that_leaves_a_hook_is_named(workers, name):
    def work(rank):
        add_hook(model := DDP(new_model()), name)
        train(model, 3)
        if rank != 1:
            with pytest.raises(RuntimeError, match="rank 1 destroyed its communicator"):
                train(model)

    on_ranks(workers, work)


def ddp_with_uneven_inputs(rank):
    from torch.distributed.algorithms import Join

    with Join([model := DDP(new_model(), find_unused_parameters=True)]):
        train(model, 2 + rank)
    return weights(model)


def ddp_with_sparse_gradients(rank):
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Embedding(20, 12, sparse=True), nn.Linear(12, 2)))
    return train(model, make_input=lambda: torch.randint(20, (rank + 2,)))


def zero(rank):
    from torch.distributed.algorithms import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(new_model())
    optimiser = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    with Join([model, optimiser]):
        train(model, 2 + rank, optimiser)
    optimiser.consolidate_state_dict()
    return weights(model), optimiser.state_dict()["state"] if rank == 0 else None


def dtensors(rank):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, parallel

    mesh = dist.init_device_mesh("cpu", (3,))
    uneven = distribute_tensor(torch.arange(35.0).view(7, 5), mesh, [Shard(0)])
    product = uneven.T @ uneven
    assert product.placements == (Partial(),)
    forms = [
        each.redistribute(mesh, [to])
        for each in (uneven, product)
        for to in (Shard(1), Replicate())
    ]
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(new_model(), mesh, plan)
    return [form.to_local() + 0 for form in forms], train(
        model, make_input=lambda: torch.ones(4, 12)
    )


def sharded_on_a_mesh(rank):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (1, 3), mesh_dim_names=("replicate", "shard"))
    model = new_model()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return train(model)


def pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(rank)
    stage = PipelineStage(layer := nn.Linear(4, 4), rank, 3, torch.device("cpu"))
    schedule, rows = Schedule1F1B(stage, 4, nn.MSELoss()), torch.randn(8, 4)
    schedule.step(*[rows] * (rank == 0), target=rows if rank == 2 else None)
    return layer.weight.grad


def autograd_through_collectives(rank):
    from torch.distributed.nn import functional

    tensor, group = torch.full((3,), rank + 1.0, requires_grad=True), dist.group.WORLD
    results = [
        functional.all_reduce(tensor, group=group),
        functional.broadcast(tensor, 1, group),
        *functional.all_gather(tensor, group),
        functional.all_to_all_single(torch.empty(3), tensor, group=group),
    ]
    torch.cat(results).square().sum().backward()
    return tensor.grad


def objects(rank):
    value = [{"rank": "x" * 1000 * rank}]
    dist.gather_object(value, gathered := [None] * 3 if rank == 1 else None, 1)
    dist.broadcast_object_list(told := [gathered], 1)
    if rank == 2:
        dist.send_object_list(value, 0)
    if rank == 0:
        assert dist.recv_object_list(value, 2) == 2
    return [len(each["rank"]) for (each,) in [*told[0], value]]


def compiled_ddp(rank):
    torch._dynamo.reset()
    model = new_model().append(nn.BatchNorm1d(12)).append(nn.Tanh())
    return train(torch.compile(DDP(model), backend="aot_eager"))


def compiled_collectives(rank):
    from torch.distributed import _functional_collectives as functional

    def whole(tensor):
        dist.all_reduce(tensor := tensor + 1, dist.ReduceOp.MAX)
        gathered = functional.all_gather_tensor(tensor * rank, 0, dist.group.WORLD)
        return functional.reduce_scatter_tensor(gathered, "sum", 0, dist.group.WORLD)

    def broken_up(tensor):
        started = dist.all_reduce(tensor := tensor * 2, async_op=True)
        started.wait()
        dist.barrier()
        return started.get_future().wait()[0] + 1

    torch._dynamo.reset()
    tensor = torch.arange(3.0) + rank
    return [
        torch.compile(function, backend="aot_eager", fullgraph=function is whole)(tensor) + 0
        for function in (whole, broken_up)
    ]


@pytest.mark.parametrize(
    "program",
    [
        ddp_with_uneven_inputs,
        ddp_with_sparse_gradients,
        zero,
        dtensors,
        sharded_on_a_mesh,
        pipeline,
        autograd_through_collectives,
        objects,
        compiled_ddp,
        compiled_collectives,
    ],
)
def test_a_program_gives_gloos_results(workers, program):
    assert_as_gloo(workers, program, tolerance=ROUNDING)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_distributed_checkpoint_comes_back(workers, tmp_path, is_async):
    def work(rank):
        from torch.distributed import checkpoint
        from torch.distributed.fsdp import fully_shard

        saved, loaded = fully_shard(new_model()), fully_shard(new_model())
        expected = train(saved)
        if is_async:
            group = dist.new_group()
            saving = checkpoint.async_save(
                saved.state_dict(), checkpoint_id=tmp_path, process_group=group
            )
            train(saved)
            saving.result()
        else:
            checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
        checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(weights(loaded), expected, rtol=0, atol=0)

    on_ranks(workers, work)
