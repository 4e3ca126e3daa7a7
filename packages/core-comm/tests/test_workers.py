"""WorkerGroup and spawn, under both launchers."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from rankwise import comm
from rankwise.comm.runtime.workers import ElasticWorkerGroup, WorkerRequest
from testkit import processes
from testkit.clusters import ray_cluster
from testkit.values import assert_identical, awkward_values

LAUNCHERS = ["mp", "ray"]


@pytest.fixture(scope="module")
def cluster():
    head = {"num_cpus": 4, "num_gpus": 2, "labels": {"zone": "a"}}
    with ray_cluster(head, {"num_cpus": 4, "num_gpus": 1, "labels": {"zone": "b"}}) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=LAUNCHERS)
def launcher(request, cluster):
    return request.param


@pytest.fixture(scope="module")
def group(launcher):
    with comm.WorkerGroup(2, launcher=launcher) as group:
        yield group


def test_execute_gives_results_by_rank(group):
    offset = 10
    assert len(group) == 2
    assert group.execute(os.getpid) == [worker.metadata.pid for worker in group.workers]
    assert group.execute(lambda a, function: a + function + offset, 1, function=2) == [13, 13]
    assert [future.result() for future in group.execute_async(abs, -1)] == [1, 1]


def test_values_keep_their_exact_types(group):
    assert_identical(group.execute(lambda x: x, awkward_values()), [awkward_values()] * 2)
    assert group.execute(lambda array: array.flags.writeable, torch.ones(1).numpy()) == [True] * 2


def test_objects_keep_their_state(group):
    first, second = group.create(list, [1])
    first.execute(list.append, 2)
    assert (first.execute(list.copy), second.execute(list.copy)) == ([1, 2], [1])


def test_workers_draw_different_random_numbers(group):
    assert len(set(group.execute(lambda: torch.rand(1, dtype=torch.float64).item()))) == 2


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_errors_keep_their_type_and_leave_the_group_usable(group):
    def fail():
        raise NeedsTwo(1, 2)

    with pytest.raises(NeedsTwo, match="1 and 2") as caught:
        group.workers[1].execute(fail)
    assert "rank 1" in caught.value.__notes__[0]
    with pytest.raises(comm.RankwiseError, match="SystemExit"):
        group.execute(sys.exit, 3)
    with pytest.raises(TypeError, match="pickle"):
        group.execute(lambda: threading.Lock())
    assert group.execute(int) == [0, 0]


def test_a_killed_worker_is_named_while_the_other_sleeps(launcher):
    with comm.WorkerGroup(2, launcher=launcher) as group:
        pids = [worker.metadata.pid for worker in group.workers]
        start = time.monotonic()
        with pytest.raises(comm.PeerLostError, match=rf"rank 1 \(pid {pids[1]}") as caught:
            group.execute(lambda: os.kill(pids[1], 9) if os.getpid() == pids[1] else time.sleep(99))
        assert time.monotonic() - start < 5
        assert caught.value.rank == 1
    processes.await_end(pids)
    group.shutdown()
    with pytest.raises(comm.ClosedError):
        group.execute(int)


def test_spawn_uses_ray_when_it_is_running(cluster):
    def work(c):
        import ray

        c.allreduce(x := torch.ones(2) * (c.rank + 1))
        return x.tolist(), ray.is_initialized()

    assert comm.spawn(work, world_size=2) == [([3, 3], True)] * 2


def test_ranks_are_contiguous_by_node_and_ordered_by_device(cluster):
    zones = [{"zone": zone} for zone in "aba"]
    with comm.WorkerGroup(3, resources_per_worker={"GPU": 1}, label_selector=zones) as group:
        metadata = [worker.metadata for worker in group.workers]
        masks = group.execute(os.getenv, "CUDA_VISIBLE_DEVICES")
    assert [each.node_id == cluster.head_node.node_id for each in metadata] == [True, True, False]
    assert [each.accelerator_ids for each in metadata] == [{"GPU": [n]} for n in "010"]
    assert masks == ["0", "1", "0"]
    assert comm.devices.shared_visible_ids(metadata, "GPU") == ["0,1", "0,1", "0"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"num_workers": 0}, "at least 1"),
        ({"launcher": "mpi"}, "auto, mp or ray"),
        ({"placement_strategy": "pack"}, "PACK"),
        ({"label_selector": [{}]}, "1 selectors for 2 workers"),
        ({"resources_per_worker": {"CPU": -1}}, "negative"),
        ({"launcher": "mp", "resources_per_worker": {"TPU": 1}}, "can't provide the resource TPU"),
    ],
)
def test_bad_requests_are_refused(options, text):
    with pytest.raises(ValueError, match=text):
        comm.WorkerGroup(**{"num_workers": 2, **options})


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("launcher", ["mp", pytest.param("ray", marks=pytest.mark.heavy)])
def test_the_drivers_end_leaves_no_process(launcher, ending, tmp_path):
    """The script has no `__main__` guard, and Ray starts by itself."""
    ready = tmp_path / "ready"
    script = processes.python(f"""
        import subprocess, time
        from rankwise import comm

        def work(c):
            c.barrier()
            if c.rank == 0:
                subprocess.Popen(["sleep", "99"])
                open({str(ready)!r}, "w")
                time.sleep(99)
            c.barrier()

        comm.spawn(work, 2, launcher={launcher!r})
    """)
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with processes.started(script, env=os.environ | {"RAY_ADDRESS": "local"}, **quiet) as driver:
        processes.eventually(ready.exists, 120)
        family = [driver, *driver.children(recursive=True)]
        assert processes.listening_addresses(each.pid for each in family) == {"127.0.0.1"}
        if ending == signal.SIGINT:
            os.killpg(driver.pid, ending)  # as a terminal does
        else:
            driver.kill()
        processes.await_end(family, 20)


@pytest.mark.parametrize("is_in_a_call", [False, True])
def test_a_group_that_was_shut_down_holds_nothing_of_rays(cluster, tmp_path, is_in_a_call):
    """Ray ends the process if another thread collects a reference during `ray.shutdown()`."""
    import ray

    references = ray._private.worker.global_worker.core_worker.get_all_reference_counts
    before = set(references())
    with comm.WorkerGroup(1, launcher="ray") as group:
        call = group.execute_async(
            lambda: (tmp_path / "begun").touch() or time.sleep(60 * is_in_a_call)
        )
        processes.eventually(
            lambda: (tmp_path / "begun").exists() and (is_in_a_call or call[0].done())
        )
    assert isinstance(call[0].exception(), comm.ClosedError) == is_in_a_call
    held = {each for each, counts in references().items() if counts["local"]}
    assert held <= before


@pytest.mark.heavy
def test_env_vars_are_set_before_anything_is_imported(launcher, tmp_path):
    (tmp_path / "only_there.py").write_text("ANSWER = 42")
    variables = {
        "OMP_NUM_THREADS": "3",
        "MKL_DYNAMIC": "FALSE",
        "PYTHONPATH": f"{tmp_path}:${{PYTHONPATH}}",
        "JOINED": "${HOME} ${NOT_SET}$NOT_SET",
    }

    def look():
        import only_there

        return only_there.ANSWER, torch.get_num_threads(), os.environ["JOINED"]

    group = ElasticWorkerGroup(WorkerRequest(1, {}, runtime_env={"env_vars": variables}), launcher)
    try:
        for _ in ("the first worker", "its replacement"):
            group.assign_ranks(group.await_workers())
            assert group.members[0].execute(look) == (42, 3, f"{Path.home()} $NOT_SET")
            group.replace_ranks([0])
    finally:
        group.shutdown()
    assert "JOINED" not in os.environ


@pytest.mark.parametrize(
    ("runtime_env", "kind", "words"),
    [
        ({"env_vars": {}, "pip": ["six"]}, ValueError, "not 'pip'.*launcher='ray'"),
        ({"env_vars": {"A": 1}}, TypeError, "maps 'A' to int"),
        ({"env_vars": {"A=B": "1"}}, ValueError, "can't set 'A=B'"),
        ({"env_vars": ["A"]}, TypeError, "must be a dict, not list"),
        ("A=1", TypeError, "must be a dict, not str"),
    ],
)
def test_a_runtime_env_that_local_workers_cannot_have_is_refused(runtime_env, kind, words):
    with pytest.raises(kind, match=words):
        ElasticWorkerGroup(WorkerRequest(1, {}, runtime_env=runtime_env), "mp")
