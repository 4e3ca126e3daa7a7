"""Graphs built with `ray.dag`, with Ray Compiled Graph as the reference."""

import asyncio
import contextvars
import copy
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

from rankwise import comm, dag
from testkit.actors import Box, ray_actors
from testkit.clusters import ray_cluster


@pytest.fixture(scope="module")
def ray():
    import ray
    import ray.dag

    with ray_cluster({"num_cpus": 4, "num_gpus": 2}, by_value=sys.modules[__name__]):
        yield ray


@pytest.fixture(scope="module")
def pair(ray):
    return [actor._handle for actor in ray_actors(2)]


class Configured(Box):
    def __init__(self):
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(3)
        self.variable = contextvars.ContextVar("variable")
        self.variable.set("set")

    def state(self, _):
        made = torch.ones(1)
        torchs = torch.is_grad_enabled(), made.device.type, made.dtype, torch.get_num_threads()
        return *torchs, self.variable.get(None)


class ConfiguredAsync(Configured):
    async def loop(self, _):
        return id(asyncio.get_running_loop())

    async def quit(self, code):
        return sys.exit(code) if code else "alive"


@pytest.fixture(scope="module")
def configured(ray):
    """An actor of each class, with one of the cluster's declared GPUs."""
    return {cls: ray_actors(1, cls, num_gpus=1)[0] for cls in (Configured, ConfiguredAsync)}


def chain(inp, a, b):
    return a.add.bind(b.add.bind(a.add.bind(inp[0], 1), inp.key), 100)


def diamond(inp, a, b):
    quotient, rest = a.call.options(num_returns=2).bind(divmod, inp[0], inp.key)
    return [b.add.bind(quotient, rest), a.add.bind(rest, 5)]


def in_bind_order(inp, a, b):
    def remember(box, value):
        previous, box.kept = getattr(box, "kept", None), value
        return previous

    first = a.with_self.bind(remember, b.echo.bind(inp[0]))
    second = a.with_self.bind(remember, inp.key)
    return [second, b.call.bind(lambda _: 0, first)]


def tensor_edge(inp, a, b):
    return b.add.bind(a.fill.bind(inp[0]).with_tensor_transport(), inp.key)


def allreduce(inp, a, b):
    from ray.experimental import collective
    from ray.experimental.channel import CPUCommunicator
    from ray.experimental.util.types import ReduceOp

    tensors = [a.fill.bind(inp[0]), b.fill.bind(inp.key)]
    products = collective.allreduce.bind(tensors, ReduceOp.PRODUCT, CPUCommunicator(2, [a, b]))
    return [actor.echo.bind(node) for actor, node in zip((a, b), products, strict=True)]


@pytest.mark.parametrize("make", [chain, diamond, in_bind_order, tensor_edge, allreduce])
def test_the_same_graph_gives_the_same_results(ray, pair, make):
    def build():
        with ray.dag.InputNode() as inp:
            outputs = make(inp, *pair)
        return ray.dag.MultiOutputNode(outputs) if isinstance(outputs, list) else outputs

    with dag.compile(build()) as ours:
        results = [ours.execute(value, key=3).get() for value in (7, 11)]
    theirs = build().experimental_compile()
    try:
        # Ray's first all-reduce starts an actor, which can outlast its default of 10 s.
        expected = [ray.get(theirs.execute(value, key=3), timeout=120) for value in (7, 11)]
        assert_close(results, expected)
    finally:
        theirs.teardown()


def test_rays_collectives_that_it_runs_only_on_gpus(ray, pair):
    from ray.experimental import collective

    with ray.dag.InputNode() as inp:
        xs, ys = ([a.fill.bind(inp[i], (2,)) for i, a in enumerate(pair)] for _ in range(2))
        fused = collective.allreduce.bind([xs, ys])
        outputs = [*collective.allgather.bind(xs), *collective.reducescatter.bind(xs), *fused[1]]
    with dag.compile(ray.dag.MultiOutputNode(outputs)) as running:
        results = [tensor.tolist() for tensor in running.execute(1, 2).get()]
    assert results == [[1, 1, 2, 2]] * 2 + [[3]] * 2 + [[3, 3]] * 2


def test_a_graph_of_tasks_is_refused(ray):
    with pytest.raises(ValueError, match="only actors' methods"):
        dag.compile(ray.remote(lambda x: x).bind(1))


def test_nccl_is_planned_on_declared_gpus_and_refused_without(pair, configured):
    def summed(actors):
        inp = dag.InputNode()
        nodes = [dag.actor(actor).echo.bind(inp) for actor in actors]
        return dag.MultiOutputNode(dag.allreduce.bind(nodes, transport="nccl"))

    with_gpus = list(configured.values())
    (group,) = dag.plan(summed(with_gpus)).groups
    assert (list(group.actors), group.backend) == (with_gpus, "nccl")
    with pytest.raises(ValueError, match=r"actor 1, Box \(pid .* has none"):
        dag.compile(summed([with_gpus[0], pair[0]]))


def test_async_methods_run_on_the_actors_own_event_loop(ray, configured):
    actor = configured[ConfiguredAsync]
    with dag.compile(actor.loop.bind(dag.InputNode())) as running:
        assert running.execute(0).get() == ray.get(actor._handle.loop.remote(0))


@pytest.mark.parametrize("cls", [Configured, ConfiguredAsync])
def test_compiled_methods_see_the_state_that_ordinary_calls_do(ray, configured, cls):
    actor = configured[cls]
    ordinary = ray.get(actor._handle.state.remote(0))
    with dag.compile(actor.state.bind(dag.InputNode())) as running:
        assert running.execute(0).get() == ordinary
    assert ordinary[:4] == (False, "meta", torch.float64, 3)


def test_calls_that_rays_graph_does_not_reach_are_named(ray, pair):
    a = copy.copy(pair[0])  # Ray counts the bound calls of each handle, from 0
    with ray.dag.InputNode() as inp:
        a.nap.bind(0)
        graph = a.echo.bind(inp)
        a.nap.bind(0)
        held = a.record.bind(1)
    with pytest.warns(UserWarning, match="3 bound call") as caught:
        dag.plan(graph)
    for text in ("record on", "bound before echo on", "bound after echo on"):
        assert text in str(caught[0].message)
    del held

    first, second = ray.dag.InputNode(), ray.dag.InputNode()
    for _ in range(2):
        first, second = a.add.bind(first, a.echo.bind(1)), a.echo.bind(second)
    with warnings.catch_warnings(action="error"):
        dag.plan(first)
        dag.plan(second)


def test_an_async_methods_system_exit_spares_the_actors_event_loop(configured):
    actor = configured[ConfiguredAsync]
    with dag.compile(actor.quit.bind(dag.InputNode())) as running:
        with pytest.raises(comm.RankwiseError, match="SystemExit: 3"):
            running.execute(3).get(30)
        assert running.execute(0).get(30) == "alive"
