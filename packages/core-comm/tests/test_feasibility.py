"""Requests that a Ray cluster of this machine alone could never place."""

import time

import pytest

from rankwise import comm
from rankwise.comm.runtime.platform.ray_context import ray_is_in_use
from rankwise.comm.runtime.workers.ray.feasibility import on_one_node
from rankwise.comm.runtime.workers.request import WorkerRequest
from testkit.networks import network

NODE = {"CPU": 4, "GPU": 2, "gpus": 1}, {"zone": "a"}


@pytest.mark.parametrize(
    ("request_", "problem"),
    [
        (WorkerRequest(4, {"CPU": 1, "GPU": 0.5, "disk": 0}), None),
        (WorkerRequest(1, {"gpus": 1}), None),
        (WorkerRequest(5, {"CPU": 1}), "5 worker(s) ask for 1 of the resource 'CPU' each"),
        (WorkerRequest(3, {"GPU": 0.6}), "this machine has 2"),
        (WorkerRequest(8, {"GPU": 1}, gang=False, min_workers=2), None),
        (WorkerRequest(8, {"GPU": 1}, gang=False, min_workers=3), "3 worker(s)"),
        (WorkerRequest(1, {"TPU": 4}), "this machine has 0"),
        (WorkerRequest(1, {"num_cpus": 1}), "did you mean 'CPU'?"),
        (WorkerRequest(2, {}, "SPREAD"), None),
        (WorkerRequest(2, {}, "STRICT_SPREAD"), "needs 2 nodes"),
        (WorkerRequest(2, {}, labels={"zone": "in(b, a)", "spot": "!true"}), None),
        (
            WorkerRequest(2, {}, labels=[{"zone": "a"}, {"zone": "!in(a,b)"}]),
            "{'zone': '!in(a,b)'}",
        ),
        (WorkerRequest(1, {}, labels={"rack": "1"}), "label selector"),
    ],
)
def test_one_node_takes_what_fits_it(request_, problem):
    found = on_one_node(request_, *NODE)
    assert found is None if problem is None else problem in found


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_a_private_cluster_refuses_what_no_node_will_bring():
    def drive():
        def refusal(**options):
            start = time.monotonic()
            with pytest.raises(comm.RankwiseError) as caught:
                comm.WorkerGroup(1, **options)
            assert time.monotonic() - start < 60  # which is when it would give up waiting
            return str(caught.value), ray_is_in_use()

        yield refusal(resources_per_worker={"disk": 1})
        with comm.WorkerGroup(1, launcher="ray", resources_per_worker={"CPU": 1}) as group:
            yield refusal(label_selector={"zone": "a"})
            yield group.execute(int)

    with network(1) as net:
        driver = net.hosts[0].drive(drive)
        (first, was_left_running), (second, _) = next(driver), next(driver)
        assert ("the resource 'disk'" in first, was_left_running) == (True, False)
        assert "label selector" in second
        assert next(driver) == [0]
