"""Mixed versions are refused, by an error that names both versions and the machine."""

import importlib.metadata
import os
import socket
import subprocess
from unittest import mock

import pytest
from build_version import version_of
from torch import distributed

from rankwise import comm, dag
from testkit import processes
from testkit.clusters import ray_cluster

OURS = importlib.metadata.version("rankwise-comm")
OTHER = "0.1.20990101+gabcdef0"


@pytest.fixture(scope="module")
def other_comm(tmp_path_factory):
    """A folder that, first on a process's path, makes rankwise-comm's version `OTHER`."""
    return with_comm_version(tmp_path_factory.mktemp("other"), OTHER)


def with_comm_version(folder, version):
    (info := folder / f"rankwise_comm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: rankwise-comm\nVersion: {version}\n")
    return folder


def path_with(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}


def assert_names_all(message):
    for part in (OURS, OTHER, socket.gethostname(), "from the same commit"):
        assert part in str(message)


def test_the_version_is_the_commits_day_and_hash(tmp_path):
    (package := tmp_path / "packages/dag").mkdir(parents=True)
    assert version_of(package) == "0.1.1+unknown"

    def git(*arguments):
        command = ["git", "-c", "user.name=-", "-c", "user.email=-", *arguments]
        dated = os.environ | {"GIT_COMMITTER_DATE": "2031-02-03T12:00:00Z"}
        return subprocess.check_output(command, cwd=tmp_path, env=dated, text=True)

    git("init", "--quiet")
    git("commit", "--no-gpg-sign", "--no-verify", "--allow-empty", "--message", "One")
    expected = f"0.1.20310203+g{git('rev-parse', 'HEAD')[:7]}"
    assert version_of(package) == version_of(tmp_path) == expected


@pytest.mark.parametrize("package", ["dag", "train", "serve"])
def test_a_sibling_refuses_another_comm(other_comm, package):
    command = processes.python(f"import rankwise.{package}")
    error = processes.run(command, env=os.environ | path_with(other_comm)).stderr.splitlines()[-1]
    assert error.startswith("ImportError")
    assert f"rankwise-{package}" in error
    assert_names_all(error)


def test_local_workers_after_an_upgrade_under_a_running_driver(other_comm, monkeypatch):
    monkeypatch.syspath_prepend(other_comm)
    with pytest.raises(comm.SetupError) as caught:
        comm.WorkerGroup(1, launcher="mp")
    assert_names_all(caught.value)


def test_a_build_without_git_is_not_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(with_comm_version(tmp_path, "0.1.1+unknown"))
    with comm.WorkerGroup(1, launcher="mp") as group:
        assert group.execute(importlib.metadata.version, "rankwise-comm") == ["0.1.1+unknown"]


def test_both_peers_of_a_communicator_are_told(other_comm, tmp_path):
    source = f"""
        from torch import distributed
        from rankwise import comm

        comm.init(rank=1, world_size=2, store=distributed.FileStore("{tmp_path}/store"))
    """
    with processes.started(
        processes.python(source), env=os.environ | path_with(other_comm)
    ) as peer:
        with pytest.raises(comm.SetupError, match="rank 1 on") as caught:
            comm.init(rank=0, world_size=2, store=distributed.FileStore(f"{tmp_path}/store"))
        theirs = peer.communicate(timeout=60)[1].splitlines()[-1]
    assert_names_all(caught.value)
    assert "SetupError: rank 0 on" in theirs
    assert_names_all(theirs)


def test_a_ray_node_with_another_version(other_comm):
    import ray

    @ray.remote(num_cpus=0)
    class Echo:
        def echo(self, value):
            return value

    with mock.patch.dict(os.environ, path_with(other_comm)), ray_cluster({"num_cpus": 1}):
        with pytest.raises(comm.SetupError, match="a Ray worker") as caught:
            comm.WorkerGroup(1, launcher="ray")
        assert_names_all(caught.value)

        actor = Echo.remote()
        with dag.InputNode() as value:
            graph = dag.actor(actor).echo.bind(value)
        with pytest.raises(comm.SetupError, match="Echo") as caught:
            dag.compile(graph)
        assert_names_all(caught.value)
        assert ray.get(actor.echo.remote(1)) == 1
