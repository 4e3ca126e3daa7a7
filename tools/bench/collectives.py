"""Collectives on one host, beside Gloo and Open MPI in the very same processes.

Needs Open MPI's `mpirun` on PATH.
"""

import argparse
import functools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchkit import Call, against, describe_machine, micro, print_table, race
from rankwise import comm

KIB, MIB = 1 << 10, 1 << 20
SIZES = [4 * KIB, 64 * KIB, MIB, 16 * MIB]
PLOTTED_SIZES = [64 * 4**power for power in range(10)]
BACKENDS = ["shm", "tcp", "hierarchical", "gloo"]
OTHERS = ["allgather", "reducescatter", "reduce", "broadcast", "alltoall", "send and recv"]
# For the all-reduce on two ranks: the least speed-up over Gloo, and the most of MPI's time.
TARGETS = dict(zip(SIZES, [(100, 1.5), (15, 0.8), (15, 0.8), (3, 1.0)], strict=True))
HEADER = ["Rankwise µs", "Gloo µs", "Open MPI µs", "Speed-up over Gloo", "Time over MPI's"]

Case = tuple[str, int]  # an operation and a size
Times = dict[Case, dict[str, float]]


def contenders(c: comm.Communicator, mpi: Any, operation: str, size: int) -> dict[str, Call]:
    """`size` is the bytes in the larger buffer. Zeros stay finite however often they are summed."""
    whole, other, part = (torch.zeros(size // 4 // n) for n in (1, 1, c.world_size))
    mpi_whole, mpi_other, mpi_part = whole.numpy(), other.numpy(), part.numpy()
    world, peer, bind = mpi.COMM_WORLD, c.rank ^ 1, functools.partial

    def there_and_back(send: Call, recv: Call) -> Call:
        first, second = (recv, send) if c.rank % 2 else (send, recv)
        return lambda: (first(), second())

    calls = {
        "allreduce": (
            bind(c.allreduce, whole),
            bind(dist.all_reduce, whole),
            bind(world.Allreduce, mpi.IN_PLACE, mpi_whole),
        ),
        "allgather": (
            bind(c.allgather, part, whole),
            bind(dist.all_gather_single, whole, part),
            bind(world.Allgather, mpi_part, mpi_whole),
        ),
        "reducescatter": (
            bind(c.reducescatter, whole, part),
            bind(dist.reduce_scatter_single, part, whole),
            bind(world.Reduce_scatter_block, mpi_whole, mpi_part),
        ),
        "reduce": (
            bind(c.reduce, whole, 0),
            bind(dist.reduce, whole, 0),
            bind(world.Reduce, *(mpi_whole, None) if c.rank else (mpi.IN_PLACE, mpi_whole)),
        ),
        "barrier": (c.barrier, dist.barrier, world.Barrier),
        "broadcast": (
            bind(c.broadcast, whole, 0),
            bind(dist.broadcast, whole, 0),
            bind(world.Bcast, mpi_whole, 0),
        ),
        "alltoall": (
            bind(c.alltoall, whole, other),
            bind(dist.all_to_all_single, other, whole),
            bind(world.Alltoall, mpi_whole, mpi_other),
        ),
        "send and recv": (
            there_and_back(
                bind(c.send, whole, peer),
                bind(c.recv, whole.shape, whole.dtype, peer, lambda *_: whole),
            ),
            there_and_back(bind(dist.send, whole, peer), bind(dist.recv, whole, peer)),
            there_and_back(bind(world.Send, mpi_whole, peer), bind(world.Recv, mpi_whole, peer)),
        ),
    }
    return dict(zip(["Rankwise", "Gloo", "Open MPI"], calls[operation], strict=True))


def run_rank(folder: Path, cases: list[Case]) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    with comm.init(rank=world.rank, world_size=world.size, store=store) as c:
        # A core each, as mpirun would bind them; but only this thread, so that Gloo's stay free.
        if world.size <= len(cores := sorted(os.sched_getaffinity(0))):
            os.sched_setaffinity(0, [cores[world.rank]])
        agree = functools.partial(world.allreduce, op=MPI.MAX)
        times = [race(contenders(c, MPI, *case), agree=agree) for case in cases]
    if world.rank == 0:
        (folder / "times").write_text(json.dumps(times))
    dist.destroy_process_group()


def mpirun(ranks: int, hosts: str, transport: str) -> list[str]:
    # Told of the oversubscription, Open MPI yields where it would otherwise spin.
    command = ["mpirun", "--allow-run-as-root", "--host", hosts, "-n", str(ranks)]
    crowded = ranks > len(os.sched_getaffinity(0))
    command += ["--bind-to", "none", "--mca", "mpi_yield_when_idle", str(int(crowded))]
    return [*command, "--mca", "pml", "ob1", "--mca", "btl", f"self,{transport}"]


def measure(ranks: int, cases: list[Case]) -> Times:
    command = mpirun(ranks, f"localhost:{ranks}", "vader")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*command, sys.executable, __file__, "--as-rank", folder, json.dumps(cases)],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            check=True,
        )
        return dict(zip(cases, json.loads(Path(folder, "times").read_text()), strict=True))


def costs_of_a_rank(c: comm.Communicator) -> tuple[float, float]:
    """Percent of a core while waiting, and the MiB that a 512 MiB all-reduce adds to the peak."""
    large = torch.ones(128 * MIB)
    c.allreduce(large[: 4 * MIB])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    c.allreduce(large)
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / KIB
    start = time.process_time()
    time.sleep(5 * c.rank)
    c.barrier()
    return (time.process_time() - start) / 5 * 100, growth


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def row(times: dict[str, float], least: float | None, most: float | None) -> list[str]:
    return [
        *map(micro, times.values()),
        against(times["Gloo"] / times["Rankwise"], least=least),
        against(times["Rankwise"] / times["Open MPI"], most=most),
    ]


def plot(times: Times, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 3.8), layout="constrained")
    for name in times["allreduce", SIZES[0]]:
        latencies = [times["allreduce", size][name] * 1e6 for size in PLOTTED_SIZES]
        axes.loglog(PLOTTED_SIZES, latencies, marker="o", label=name)
    axes.set(title="All-reduce of float32 on 2 ranks", xlabel="bytes", ylabel="µs")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="also draw latency against size, to this file")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return run_rank(Path(options.as_rank[0]), json.loads(options.as_rank[1]))

    print(describe_machine())
    others = [(operation, size) for operation in OTHERS for size in SIZES[::2]]
    others.append(("barrier", 0))
    two = measure(
        2, [("allreduce", s) for s in (PLOTTED_SIZES if options.plot else SIZES)] + others
    )
    four = measure(4, [("allreduce", size) for size in SIZES])
    print_table(
        "All-reduce of float32",
        ["Ranks", "Size", *HEADER],
        [["2", size_name(s), *row(two["allreduce", s], *TARGETS[s])] for s in SIZES]
        + [["4", size_name(s), *row(four["allreduce", s], None, 1.5)] for s in SIZES],
    )
    print_table(
        "Other operations, on 2 ranks",
        ["Operation", "Size", *HEADER],
        [
            [name, size_name(size), *row(two[name, size], None, 1.0 if size else None)]
            for name, size in others
        ],
    )
    costs = {backend: comm.spawn(costs_of_a_rank, 2, backend=backend)[0] for backend in BACKENDS}
    print_table(
        "What a rank costs",
        ["Backend", "% of a core while waiting", "MiB added by a 512 MiB all-reduce"],
        [[b, against(idle, most=2), f"{growth:.1f}"] for b, (idle, growth) in costs.items()],
    )
    return plot(two, options.plot) if options.plot else None


if __name__ == "__main__":
    main()
