"""Round trips through compiled graphs on Ray actors, beside Ray Compiled Graph.

The two alternate, and only one is compiled at a time: Ray's idle actors would take the cores.
"""

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch
from ray.dag import DAGContext, InputNode, MultiOutputNode
from ray.experimental import collective
from ray.experimental.channel import CPUCommunicator

from benchkit import Call, against, describe_machine, micro, print_table, race
from rankwise import dag
from testkit.clusters import ray_cluster
from testkit.processes import cpu_share

TURNS = 5
# For the processes that Ray starts and stops around a compile.
SETTLING_SECONDS = 0.5
Build = Callable[[Any, list[Any]], Any]


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.gradient = torch.ones(1024)

    def echo(self, value: Any) -> Any:
        return value

    def backward(self, _: Any) -> torch.Tensor:
        return self.gradient

    def count(self, tensor: torch.Tensor) -> int:
        return tensor.numel()

    def pid(self) -> int:
        return os.getpid()


def chain(inp: Any, workers: list[Any]) -> Any:
    return functools.reduce(lambda value, worker: worker.echo.bind(value), workers, inp)


def fan_out(inp: Any, workers: list[Any]) -> Any:
    return MultiOutputNode([worker.echo.bind(inp) for worker in workers])


def allreduce(inp: Any, workers: list[Any]) -> Any:
    gradients = [worker.backward.bind(inp) for worker in workers]
    sums = collective.allreduce.bind(gradients, transport=CPUCommunicator(len(workers), workers))
    return MultiOutputNode([w.count.bind(s) for w, s in zip(workers, sums, strict=True)])


@contextlib.contextmanager
def ours(graph: Any, value: Any) -> Iterator[Call]:
    with dag.compile(graph) as compiled:
        yield lambda: compiled.execute(value).get()


@contextlib.contextmanager
def rays(graph: Any, value: Any) -> Iterator[Call]:
    # Room for the value from the start, so that Ray never has to resize a channel.
    size = 1_000_000 + getattr(value, "nbytes", 0)
    compiled = graph.experimental_compile(_buffer_size_bytes=size, _max_inflight_executions=2)
    try:
        yield lambda: ray.get(compiled.execute(value))
    finally:
        # After a large tensor has passed, Ray's loops never end by themselves.
        compiled.teardown(kill_actors=torch.is_tensor(value))


def graph_of(build: Build, workers: list[Any]) -> Any:
    with InputNode() as inp:
        return build(inp, workers)


def compare(name: str, build: Build, workers: list[Any], value: Any, least: float) -> list[str]:
    times: dict[Any, list[float]] = {ours: [], rays: []}
    for system in [ours, rays] * (1 if torch.is_tensor(value) else TURNS):
        with system(graph_of(build, workers), value) as round_trip:
            round_trip()
            time.sleep(SETTLING_SECONDS)
            times[system].append(race({name: round_trip}, rounds=5)[name])
    our_time, rays_time = map(statistics.median, times.values())
    return [name, micro(our_time), micro(rays_time), against(rays_time / our_time, least=least)]


def idle_percent(system: Any, worker: Any) -> float:
    """What the graph adds to its actor's use of a core."""
    pids = [ray.get(worker.pid.remote())]
    without = cpu_share(pids, 3)
    with system(graph_of(chain, [worker]), 0) as round_trip:
        round_trip()
        return max(0.0, cpu_share(pids, 3) - without) * 100


def planning(workers: list[Any], nodes: int) -> Call:
    graph = chain(dag.InputNode(), [dag.actor(workers[i % len(workers)]) for i in range(nodes)])
    return lambda: dag.plan(graph)


def main() -> None:
    print(describe_machine())
    DAGContext.get_current().teardown_timeout = 2
    nodes = [{"resources": {name: 9}, "object_store_memory": 2**30} for name in ("near", "far")]
    with ray_cluster(*nodes):
        near = [Worker.options(resources={"near": 1}).remote() for _ in range(4)]
        far = Worker.options(resources={"far": 1}).remote()
        ray.get([worker.pid.remote() for worker in (*near, far)])
        rows = [
            # Ray has a short cut for bytes, so they are the payload unless another is named.
            compare("One actor", chain, near[:1], b"x", 20),
            compare("One actor, with an int", chain, near[:1], 1, 20),
            compare("Chain of 4", chain, near, b"x", 10),
            compare("Fan-out to 4", fan_out, near, b"x", 6),
            compare("4 KiB all-reduce on 2 actors", allreduce, near[:2], b"x", 100),
            compare("One actor on another node", chain, [far], b"x", 8),
            compare("16 MiB through 2 actors", chain, near[2:], torch.ones(4 << 20), 5),
        ]
        print_table("Round trips", ["Graph", "Rankwise µs", "Ray µs", "Speed-up"], rows)
        idle = [against(idle_percent(ours, near[0]), most=2), against(idle_percent(rays, near[0]))]
        print_table("An idle graph, in % of a core for each actor", ["Rankwise", "Ray"], [idle])
        small, large = race({str(n): planning(near[:2], n) for n in (100, 1000)}).values()
        print_table(
            "dag.plan of a chain over 2 actors",
            ["100 nodes µs", "1,000 nodes µs", "Ratio"],
            [[micro(small), micro(large), against(large / small)]],
        )


if __name__ == "__main__":
    main()
