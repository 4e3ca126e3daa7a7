"""What a rank's start-up time, connections, descriptors and memory grow to as the group grows.

The ranks are local workers, and RANKWISE_NODE_ID divides them into hosts. They run in a network
namespace, which needs root, so that torch's name lookups fail at once and add no time.
"""

import argparse
import math
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from benchkit import describe_machine, print_table
from rankwise import comm
from rankwise.comm._collectives.connect import join
from rankwise.comm.runtime.rendezvous import RendezvousInfo, RendezvousServer
from rankwise.comm.runtime.threads import gather
from testkit.networks import network

RANKS_FOR_EACH_HOST = {
    "shm": lambda size: size,
    "tcp": lambda size: 1,
    "hierarchical": math.isqrt,
    "gloo": lambda size: 1,
}
SMALL_ELEMENTS, LARGE_ELEMENTS = 1024, 2**20
HEADER = ["Backend", "Ranks", "Forming, s", "Its CPU, ms", "Connections", "Descriptors"]
HEADER += ["Private MiB", "Shared MiB", "4 KiB, ms", "4 MiB, ms", "Idle, %"]


def mebibytes(path: str, field: str) -> float:
    return int(Path(path).read_text().partition(f"\n{field}:")[2].split()[0]) / 1024


@dataclass
class Usage:
    connections: int
    descriptors: int
    private: float

    @classmethod
    def here(cls) -> "Usage":
        me = psutil.Process()
        connections = sum(each.status == "ESTABLISHED" for each in me.net_connections("tcp"))
        return cls(connections, me.num_fds(), mebibytes("/proc/self/smaps_rollup", "Private_Dirty"))


class Rank:
    def __init__(self) -> None:
        self.values = torch.ones(LARGE_ELEMENTS)
        self.values.sum()  # so that the pages which a fork copies for this are not counted
        self.before = Usage.here()

    def form(self, info: RendezvousInfo, host: int) -> float:
        os.environ["RANKWISE_NODE_ID"] = str(host)
        start = time.process_time()
        self.communicator = join(info)
        return time.process_time() - start

    def added(self) -> list[float]:
        return [now - vars(self.before)[name] for name, now in vars(Usage.here()).items()]

    def reduce(self, elements: int, repeats: int) -> float:
        c, values, seconds = self.communicator, self.values[:elements], []
        for _ in range(repeats):
            values.fill_(c.rank)
            c.barrier()
            start = time.perf_counter()
            c.allreduce(values)
            seconds.append(time.perf_counter() - start)
        assert values.min() == values.max() == sum(range(c.world_size))
        return sorted(seconds)[repeats // 2]

    def idle(self, seconds: float) -> float:
        start = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - start) / seconds


def measure(backend: str, size: int) -> tuple[float, list[str]]:
    """The seconds that the workers took to start, and the row of the table."""
    start = time.perf_counter()
    with comm.WorkerGroup(size, launcher="mp") as group:
        started = time.perf_counter() - start
        ranks = group.create(Rank)

        def on_all(method, *args):
            return gather([rank.execute_async(method, *args) for rank in ranks])

        server = RendezvousServer([worker.place for worker in group.workers])
        infos, per_host = server.new_group(size, backend), RANKS_FOR_EACH_HOST[backend](size)
        shared, start = mebibytes("/proc/meminfo", "Shmem"), time.perf_counter()
        cpu = gather([ranks[i.rank].execute_async(Rank.form, i, i.rank // per_host) for i in infos])
        forming = time.perf_counter() - start
        formed = on_all(Rank.added)
        small = max(on_all(Rank.reduce, SMALL_ELEMENTS, 9))
        large = max(on_all(Rank.reduce, LARGE_ELEMENTS, 3))
        used = on_all(Rank.added)
        shared = (mebibytes("/proc/meminfo", "Shmem") - shared) / size
        idle = sum(on_all(Rank.idle, 1.0)) / size

    def most(column: int, digits: int = 0) -> str:
        return " → ".join(f"{max(r[column] for r in rows):.{digits}f}" for rows in (formed, used))

    times = [f"{forming:.2f}", f"{sum(cpu) / size * 1e3:.0f}"]
    usage = [most(0), most(1), most(2, 1), f"{max(shared, 0):.1f}"]
    speed = [f"{small * 1e3:.2f}", f"{large * 1e3:,.0f}", f"{idle * 100:.2f}"]
    return started, [backend, str(size), *times, *usage, *speed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 16, 64])
    names = list(RANKS_FOR_EACH_HOST)
    parser.add_argument("--backends", nargs="+", choices=names, default=names)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        with network(1) as net:
            sys.exit(net.hosts[0].start(sys.executable, *sys.argv, "--inside").wait())
    print(describe_machine())
    results = {(name, n): measure(name, n) for name in options.backends for n in options.ranks}
    title = "For each rank: after forming → after the all-reduces"
    print_table(title, HEADER, [row for _, row in results.values()])
    starts = [min(results[name, n][0] for name in options.backends) for n in options.ranks]
    rows = [[str(n), f"{seconds:.2f}"] for n, seconds in zip(options.ranks, starts, strict=True)]
    print_table("Starting local workers", ["Ranks", "Seconds"], rows)


if __name__ == "__main__":
    main()
