"""A step with `accumulate_gradients`, beside DDP's with `no_sync`: its time, and its memory.

A step is `zero_grad`, all microbatches, and SGD, whose cheapness flatters neither side.
"""

import argparse
import contextlib
import itertools
import math
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn

from benchkit import Call, against, describe_machine, print_table, race
from rankwise import comm
from rankwise.train.torch import accumulate_gradients


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(2048, 192), nn.Linear(192, 2048)
        layers = [nn.TransformerEncoderLayer(192, 6, 768, batch_first=True) for _ in range(4)]
        self.layers = nn.Sequential(*layers)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens))).flatten(0, 1)


def workload(name: str, rows: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """The model, and one microbatch's inputs and labels."""
    torch.manual_seed(0)
    if name == "transformer":
        return Transformer(), torch.randint(2048, (rows // 64, 64)), torch.randint(2048, (rows,))
    sizes = [(512, 1024), (1024, 1024)]
    layers = [each for size in sizes for each in (nn.Linear(*size), nn.ReLU(), nn.Dropout(0.1))]
    model = nn.Sequential(*layers, nn.Linear(1024, 10))
    return model, torch.randn(rows, 512), torch.randint(10, (rows,))


def our_step(name: str, rows: int, count: int) -> Call:
    model, *microbatch = workload(name, rows)
    optimiser, seeds = torch.optim.SGD(model.parameters(), 1e-4), itertools.count()

    def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def step() -> None:
        optimiser.zero_grad()
        accumulate_gradients(model, loss_of, [microbatch] * count, seed=next(seeds))
        optimiser.step()

    return step


def ddp_step(name: str, rows: int, count: int) -> Call:
    plain, inputs, labels = workload(name, rows)
    model = nn.parallel.DistributedDataParallel(plain)
    optimiser, own = torch.optim.SGD(model.parameters(), 1e-4), count // dist.get_world_size()

    def step() -> None:
        optimiser.zero_grad()
        for index in range(own):
            with model.no_sync() if index < own - 1 else contextlib.nullcontext():
                (nn.functional.cross_entropy(model(inputs), labels) / own).backward()
        optimiser.step()

    return step


def rank_0s(count: int) -> int:
    dist.broadcast(value := torch.tensor([count]), 0)
    return int(value)


def times(name: str, rows: int, count: int, rounds: int) -> dict[str, float]:
    steps = {"ours": our_step(name, rows, count), "DDP": ddp_step(name, rows, count)}
    return race(steps, rounds, agree=rank_0s)


def peaks(name: str, rows: int, count: int) -> list[float]:
    """The most that torch holds, from making the model to its second step, in models' sizes."""
    size = sum(parameter.nbytes for parameter in workload(name, rows)[0].parameters())
    found = []
    for make in (our_step, ddp_step):
        with torch.profiler.profile(profile_memory=True) as profile:
            step = make(name, rows, count)
            step(), step()
        events = profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        found.append(max(itertools.accumulate(change for _, change in changes)) / size)
        del step
    return found


def join(rank: int, size: int, backend: str, folder: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    if backend == "tcp":  # the rankwise backend, with each rank on a node of its own
        os.environ["RANKWISE_NODE_ID"] = str(rank)
    torch.set_num_threads(1)
    name = "gloo" if backend == "gloo" else "rankwise"
    dist.init_process_group(name, f"file://{folder}/store", rank=rank, world_size=size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--backend", choices=["shm", "tcp", "gloo"], default="shm")
    parser.add_argument(
        "--each", type=int, nargs="+", default=[1, 4, 8], help="microbatches a rank"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=["time", "memory"])
    options = parser.parse_args()
    size, workloads = options.workers, [("MLP", 16), ("MLP", 64), ("transformer", 128)]

    print(f"{describe_machine()}, {size} workers with one thread each, on {options.backend}")
    with tempfile.TemporaryDirectory() as folder, comm.WorkerGroup(size) as group:
        started = [
            w.execute_async(join, w.rank, size, options.backend, folder) for w in group.workers
        ]
        for future in started:
            future.result()
        if options.only != "memory":
            table = []
            for (name, rows), each in itertools.product(workloads, options.each):
                ours, ddp = group.execute(times, name, rows, each * size, options.rounds)[
                    0
                ].values()
                figures = [f"{ours * 1e3:.1f}", f"{ddp * 1e3:.1f}", against(ours / ddp, most=1.25)]
                table.append([name, str(rows), str(each * size), *figures])
            header = ["Model", "Rows", "Microbatches", "Ours", "DDP", "Ratio"]
            print_table("A step, in ms", header, table)
        if options.only != "time":
            table = []
            for (name, rows), each in itertools.product(workloads[1:], [1, 4, 16]):
                ours, ddp = map(
                    max, zip(*group.execute(peaks, name, rows, each * size), strict=True)
                )
                extra = against(ours - ddp, most=1 + math.log2(each))
                table.append([name, str(each * size), f"{ours:.1f}", f"{ddp:.1f}", extra])
            header = ["Model", "Microbatches", "Ours", "DDP", "Extra"]
            print_table("A rank's peak memory, in multiples of the weights'", header, table)
        group.execute(dist.destroy_process_group)


if __name__ == "__main__":
    main()
