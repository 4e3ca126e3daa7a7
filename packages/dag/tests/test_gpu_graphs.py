"""Graphs over actors with GPUs. Most tests run on pretend ones, and on real ones if there are."""

import contextlib
import os
import signal
import threading

import pytest
import torch

from rankwise import comm, dag
from rankwise.comm.runtime.platform.gpus import Gpu
from testkit import pretend
from testkit.actors import Box, ask, local_actors, pid_of
from testkit.pretend import cuda, nccl
from testkit.processes import eventually
from testkit.ranks import pass_for_another_host


class GpuBox(Box):
    def settle(self, index, is_real):
        if not is_real:
            pretend.gpus_for_good()
        elif torch.cuda.device_count() == 1:
            pass_for_another_host()
            index = 0
        if index is not None:
            torch.cuda.set_device(index)
            torch.cuda.set_stream(torch.cuda.Stream())

    def fill(self, value, shape=(4,)):
        return torch.full(shape, float(value), device=Gpu.current().device)

    def listed(self, tensor):
        assert Gpu.current().holds(tensor)
        return tensor.tolist()


@contextlib.contextmanager
def on_gpus(indices, is_real=False):
    with local_actors(len(indices), GpuBox) as actors:
        for actor, index in zip(actors, indices, strict=True):
            ask(actor, GpuBox.settle, index, is_real)
        yield actors


@pytest.fixture(scope="module")
def pretending():
    with on_gpus([0, 1, 0, None, 2]) as actors:
        yield actors
        assert [ask(actor, lambda _: nccl.violations) for actor in actors[:4]] == [[]] * 4


@pytest.fixture(scope="module")
def real():
    with on_gpus([0, 1], is_real=True) as actors:
        yield actors


@pytest.fixture(params=["pretending", pytest.param("real", marks=pytest.mark.gpu)])
def pair(request):
    return request.getfixturevalue(request.param)[:2]


def backends(compiled):
    return [group.backend for group in compiled.plan.groups]


@pytest.mark.parametrize("transport", ["auto", "nccl"])
def test_collectives_run_on_nccl(pair, transport):
    with dag.InputNode() as inp:
        made = [actor.fill.bind(inp[index], (2,)) for index, actor in enumerate(pair)]
        outputs = [
            actor.listed.bind(node)
            for kind in (dag.allreduce, dag.allgather, dag.reducescatter, dag.broadcast)
            for actor, node in zip(pair, kind.bind(made, transport=transport), strict=True)
        ]
    with dag.compile(dag.MultiOutputNode(outputs)) as compiled:
        assert backends(compiled) == ["nccl"]
        for x, ref in [(x, compiled.execute(x, 1)) for x in range(5)]:
            rows = [[x + 1] * 2, [x, x, 1, 1], [x + 1], [x, x]]
            assert ref.get(60) == [row for row in rows for _ in pair]


@pytest.mark.parametrize("transport", ["auto", "nccl"])
def test_tensors_of_any_shape_cross_both_ways_and_host_tensors_stay_there(pair, transport):
    def pack(box, size):
        return {"rows": [box.fill(size, (size, 2))], "sizes": cuda.on_host(torch.tensor([size]))}

    def double(box, value):
        assert value["sizes"].is_cpu
        return torch.cat(value["rows"] * 2) + value["sizes"].item()

    first, second = pair
    with dag.InputNode() as inp:
        there = first.with_self.bind(pack, inp).with_tensor_transport(transport)
        back = second.with_self.bind(double, there).with_tensor_transport(transport)
    with dag.compile(first.listed.bind(back)) as compiled:
        assert backends(compiled) == ["nccl"]
        for size, ref in [(size, compiled.execute(size)) for size in (3, 0, 1, 500)]:
            assert ref.get(60) == [[2 * size] * 2] * 2 * size


def test_a_sender_computes_on_while_its_tensor_waits_and_may_change_it(pair, tmp_path):
    def count(box, number):
        box.kept = box.fill(0) if number == 0 else box.kept
        (tmp_path / f"computed {number}").touch()
        return box.kept.add_(1)

    def linger(number):
        eventually((tmp_path / f"computed {min(number + 1, 3)}").exists)

    first, second = pair
    with dag.InputNode() as inp:
        lingered = second.call.bind(linger, inp)
        counted = first.with_self.bind(count, inp).with_tensor_transport()
        graph = dag.MultiOutputNode([lingered, second.listed.bind(counted)])
    with dag.compile(graph) as compiled:
        refs = [compiled.execute(number) for number in range(4)]
        assert [ref.get(60)[1] for ref in refs] == [[number + 1] * 4 for number in range(4)]


def test_methods_run_on_the_actors_device_and_stream(pair):
    def where(*_):
        return torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream

    with dag.compile(pair[1].call.bind(where, dag.InputNode())) as compiled:
        assert compiled.execute(0).get(60) == ask(pair[1], where)
    assert ask(pair[1], where)[0] == ask(pair[1], lambda _: 1 % torch.cuda.device_count())


def test_graphs_that_share_gpus_take_turns(pair):
    def graph():
        with dag.InputNode() as inp:
            made = [actor.fill.bind(actor.record.bind(inp)) for actor in pair]
            sums = zip(pair, dag.allreduce.bind(made), strict=True)
            return dag.MultiOutputNode([actor.listed.bind(node) for actor, node in sums])

    def submit(compiled, numbers):
        refs.update({number: compiled.execute(number) for number in numbers})

    refs = {}
    with dag.compile(graph()) as odd, dag.compile(graph()) as even:
        other = threading.Thread(target=submit, args=(odd, range(1, 40, 2)))
        other.start()
        submit(even, range(0, 40, 2))
        other.join()
        assert [refs[n].get(60) for n in range(40)] == [[[2 * n] * 4] * 2 for n in range(40)]
    first, second = (ask(actor, lambda box: box.log[-40:]) for actor in pair)
    assert first == second


def test_a_background_collective_leaves_the_actors_stream_free(pretending, tmp_path):
    def compute(box, _):
        value = box.fill(1).sum().item()
        (tmp_path / "computed").touch()
        return value

    def stall(box, number):
        tensor = box.fill(number)
        cuda.later(0, lambda: eventually((tmp_path / "computed").exists))
        return tensor

    first, second = pretending[:2]
    with dag.InputNode() as inp:
        sums = dag.allreduce.bind([first.fill.bind(inp), second.with_self.bind(stall, inp)])
        graph = dag.MultiOutputNode([first.with_self.bind(compute, inp), *sums])
    with dag.compile(graph) as compiled:
        value, *totals = compiled.execute(3).get(60)
    assert (value, [total.tolist() for total in totals]) == (4, [[6] * 4] * 2)


def test_auto_uses_nccl_only_between_different_gpus(pretending):
    first, second, sharing, bare, _ = pretending
    node = first.fill.bind(dag.InputNode())
    for actor in (second, sharing, first, bare):
        node = actor.call.bind(lambda x: x + 1, node.with_tensor_transport())
    with dag.compile(node) as compiled:
        groups = [(group.backend, list(group.actors)) for group in compiled.plan.groups]
        assert groups == [
            ("nccl", [first, second]),
            ("nccl", [second, sharing]),
            ("auto", [sharing, first, bare]),
        ]
        assert compiled.execute(1).get(60).tolist() == [5] * 4


def test_nccl_on_one_gpu_is_refused(pretending):
    inp = dag.InputNode()
    made = [actor.fill.bind(inp) for actor in pretending[:3:2]]
    with pytest.raises(ValueError, match="share the GPU"):
        dag.compile(dag.allreduce.bind(made, transport="nccl")[0])


def test_one_actors_tensor_on_the_wrong_device_fails_only_that_execution(pretending):
    def make(box, is_wrong):
        return cuda.on_host(torch.ones(2)) if is_wrong else torch.ones(3)

    with dag.InputNode() as inp:
        made = [actor.with_self.bind(make, inp[i]) for i, actor in enumerate(pretending[:2])]
    with dag.compile(dag.allreduce.bind(made, transport="nccl")[0]) as compiled:
        with pytest.raises(ValueError, match="move it with"):
            compiled.execute(False, True).get(60)
        assert compiled.execute(False, False).get(60).tolist() == [2] * 3


def test_an_actor_that_dies_in_nccl_gives_an_error_and_no_result(pretending):
    def die_after_agreeing(box, pid):
        tensor = box.fill(1)
        nccl.NcclCommunicator.allReduce = lambda *_: os.kill(pid, signal.SIGKILL)
        return tensor

    survivor, victim = pretending[0], pretending[4]
    with dag.InputNode() as inp:
        made = [survivor.fill.bind(inp), victim.with_self.bind(die_after_agreeing, inp)]
    pid = pid_of(victim)
    with (
        dag.compile(dag.allreduce.bind(made)[0]) as compiled,
        pytest.raises(comm.PeerLostError, match=f"pid {pid}"),
    ):
        compiled.execute(pid).get(60)
    eventually(lambda: not ask(survivor, lambda _: len(nccl.alive)))
