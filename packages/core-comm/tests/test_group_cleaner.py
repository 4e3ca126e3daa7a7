"""A worker group's placement group goes when the Ray actor that made it is killed."""

import sys

import pytest

from rankwise import comm
from testkit.clusters import add_node, ray_cluster
from testkit.processes import eventually

pytestmark = pytest.mark.heavy


class Creator:
    def start(self):
        self.group = comm.WorkerGroup(1, launcher="ray", resources_per_worker={"worker": 1})

    def stop(self):
        self.group.shutdown()


@pytest.fixture(scope="module")
def cluster():
    head = {"num_cpus": 1, "resources": {"worker": 1}}
    with ray_cluster(head, by_value=sys.modules[__name__]) as cluster:
        yield cluster


@pytest.mark.parametrize("ending", ["stopped", "killed", "node lost"])
def test_the_group_and_its_cleaner_end_with_their_creator(cluster, ending):
    import ray

    def groups():
        return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]

    def cleaners():
        actors = ray._private.state.actors().values()
        return [a for a in actors if "Cleaner" in a["ActorClassName"] and a["State"] != "DEAD"]

    node = add_node(cluster, num_cpus=1, resources={ending.split()[0]: 1})
    creator = ray.remote(resources={ending.split()[0]: 1})(Creator).remote()
    ray.get(creator.start.remote())
    eventually(lambda: [each["State"] for each in cleaners()] == ["ALIVE"], 60)
    assert len(groups()) == 1

    if ending == "stopped":
        ray.get(creator.stop.remote())
    elif ending == "killed":
        ray.kill(creator)
    else:
        cluster.remove_node(node)
    eventually(lambda: not groups() and not cleaners(), 60)
    eventually(lambda: ray.available_resources().get("worker") == 1)
