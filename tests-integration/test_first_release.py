"""The first release, built from its commit, meets this version wherever users can make them."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch import distributed

from rankwise import comm
from testkit import processes
from testkit.models import random_tokens, tiny_checkpoint
from testkit.pushes import KEY, other_weights, saved
from testkit.servers import serving

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

RELEASE = "9f9c911"
OURS = importlib.metadata.version("rankwise-comm")
FOLDERS = ["core-comm", "dag", "serve-llm"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Gives the environment of a process that has some of the packages from the release."""
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parent.parent
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=root)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    for name in FOLDERS:
        subprocess.run([*pip, "--target", folder / name, folder / "packages" / name], check=True)

    def environment(*names):
        paths = [*(str(folder / name) for name in names), os.environ["PYTHONPATH"]]
        return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

    return environment


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A checkpoint, another with new weights, and what a server of the second answers."""
    old = tiny_checkpoint("llama")
    new = saved(other_weights(old, seed=1), old, tmp_path_factory.mktemp("new"))
    with serving(new) as server:
        return old, new, ask(server)


def ask(server):
    answer = server.complete(random_tokens(20), max_tokens=8, temperature=0, logprobs=0)
    return answer.choices[0].logprobs.token_logprobs


def push(folder, server, environment):
    source = f"""
        from safetensors.torch import load_file
        from rankwise import comm

        for _ in range(2):
            comm.push_weights(load_file("{folder}/model.safetensors"), "{server.url}", "{KEY}")
        try:
            comm.push_weights({{}}, "{server.url}", "{KEY}")
        except ValueError as error:
            print(error)
    """
    result = processes.run(processes.python(source), env=environment)
    assert result.returncode == 0, result.stderr
    assert "push the model that the server was started with" in result.stdout
    return result.stderr


def warnings_in(log, who):
    return re.findall(rf"{who} on 127\.0\.0\.1 has Rankwise 0\.1\.0, .*{re.escape(OURS)}", log)


def test_its_trainer_pushes_to_this_server(released, models):
    old, new, expected = models
    with serving(old, "-tp", 2, "--weights-key", KEY) as server:
        assert ask(server) != expected
        push(new, server, released("core-comm"))
        assert ask(server) == expected
        assert len(warnings_in(server.log, "the trainer")) == 1


def test_this_trainer_pushes_to_its_server(released, models):
    old, new, expected = models
    with serving(old, "-tp", 2, "--weights-key", KEY, env=released(*FOLDERS)) as server:
        assert ask(server) != expected
        log = push(new, server, os.environ)
        assert ask(server) == pytest.approx(expected, abs=1e-3)
        assert len(warnings_in(log, "the server")) == 1


@pytest.mark.parametrize("old", ["core-comm", "dag"])
def test_its_packages_dont_mix_with_these(released, old):
    result = processes.run(processes.python("import rankwise.dag"), env=released(old))
    error = result.stderr.splitlines()[-1]
    assert re.match(r"ImportError: .*from the same commit", error), result.stderr
    assert OURS in error
    assert "0.1.0" in error


def test_its_rank_and_ours_both_learn_of_the_mismatch(released, tmp_path):
    source = f"""
        from torch import distributed
        from rankwise import comm

        comm.init(rank=1, world_size=2, store=distributed.FileStore("{tmp_path}/store"))
    """
    with processes.started(processes.python(source), env=released("core-comm")) as peer:
        with pytest.raises(comm.SetupError, match=r"rank 1 on \S+ has Rankwise 0\.1\.0"):
            comm.init(rank=0, world_size=2, store=distributed.FileStore(f"{tmp_path}/store"))
        assert OURS in peer.communicate(timeout=60)[1].splitlines()[-1]
