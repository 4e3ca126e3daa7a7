"""A DDP step across two hosts with a core each, on the `rankwise` process group and on Gloo.

The hosts are network namespaces, which needs root.
"""

import argparse
import os
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from training import new_model, stepper

from benchkit import against, describe_machine, print_table, race
from testkit.networks import network

HEADER = ["Delay, ms", "Rankwise ms", "Gloo ms", "DDP with no all-reduce, ms", "Compute ms"]
HEADER += ["Compute's share", "Speed-up"]


def seeded_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return new_model()


def run_rank(rank: int, master: str, rounds: int) -> Iterator[dict[str, float]]:
    import rankwise.comm  # noqa: F401

    os.environ.update(MASTER_ADDR=master, MASTER_PORT="29500", GLOO_SOCKET_IFNAME="eth0")
    torch.set_num_threads(1)
    dist.init_process_group("rankwise", rank=rank, world_size=2)
    groups = {"ours": None, "gloo": dist.new_group(backend="gloo")}
    models = {
        name: DistributedDataParallel(seeded_model(), process_group=group)
        for name, group in groups.items()
    }
    steps = {name: stepper(model, seed=rank) for name, model in models.items()}
    for step in [*steps.values()] * 3:
        step()
    assert all(map(torch.equal, models["ours"].parameters(), models["gloo"].parameters()))

    def agree(count: int) -> int:
        dist.all_reduce(counts := torch.tensor(count), dist.ReduceOp.MAX)
        return int(counts)

    silent = DistributedDataParallel(seeded_model())
    silent.register_comm_hook(None, noop_hook)
    steps["silent"] = stepper(silent, seed=rank)
    steps["compute"] = stepper(seeded_model(), seed=rank)
    yield race(steps, rounds, 0.15, agree)


def measure(delay: float, rounds: int, congestion_control: str | None) -> dict[str, float]:
    """On new connections, since congestion control remembers the round trip."""
    with network(2) as net:
        net.shape(delay)
        ranks = []
        for rank, host in enumerate(net.hosts):
            host.pin(rank)
            host.environment["PYTHONPATH"] = os.pathsep.join(sys.path)
            if congestion_control:
                host.use_congestion_control(congestion_control)
            ranks.append(host.drive(run_rank, rank, net.hosts[0].ip, rounds).resume())
        times, _ = [rank.answer() for rank in ranks]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 0.1, 1, 10], help="in ms")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--congestion-control", help="such as reno; by default the machine's")
    options = parser.parse_args()
    print(describe_machine())
    rows = []
    for delay in options.delays:
        times = measure(delay / 1000, options.rounds, options.congestion_control)
        milliseconds = [f"{seconds * 1000:.1f}" for seconds in times.values()]
        speed_up = against(times["gloo"] / times["ours"], least=None if delay else 1.5)
        share = f"{times['compute'] / times['ours']:.0%}"
        rows.append([f"{delay:g}", *milliseconds, share, speed_up])
    print_table("A step. The delay is one way, and compute is the step without DDP.", HEADER, rows)


if __name__ == "__main__":
    main()
