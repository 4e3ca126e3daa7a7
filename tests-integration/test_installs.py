"""Each way to install, in a new environment outside the checkout, and then each package's job.

These need the package index that pip is set up for.
"""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from testkit.models import reference_continuation, tiny_checkpoint

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parent.parent
TORCH = re.search(r"^torch==\S+", (ROOT / "tools/requirements.txt").read_text(), re.MULTILINE)[0]
# The README's commands that name the clone or a folder in it.
README_COMMANDS = re.findall(
    r"""^(pip install ["']?\..*?) *(?:#.*)?$""", (ROOT / "README.md").read_text(), re.MULTILINE
)
FOLDERS = {"comm": "core-comm", "dag": "dag", "train": "train", "serve": "serve-llm"}
NEEDS = {
    "comm": ["comm"],
    "dag": ["comm", "dag"],
    "train": ["comm", "train"],
    "serve": ["comm", "dag", "serve"],
}


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    def __init__(self, folder, like=None):
        """It starts with hard links to what `like` has, which saves unpacking torch again."""
        self.folder = folder
        call(sys.executable, "-m", "venv", folder / "venv", *(["--without-pip"] if like else []))
        (self.packages,) = folder.glob("venv/lib/python*/site-packages")
        if like:
            call("cp", "-al", f"{like.packages}/.", self.packages)
        self.variables = os.environ | {
            "PATH": os.pathsep.join([str(folder / "venv/bin"), os.defpath]),
            "PYTHONPATH": "",
            "CFLAGS": "-O0",  # optimising is most of an install's time; `built` does it once
            "PIP_COMPILE": "false",
        }

    def run(self, *command, cwd=None):
        return call(*command, cwd=cwd or self.folder, env=self.variables)

    def python(self, source, *arguments):
        return self.run("python", "-c", textwrap.dedent(source), *arguments)

    def pip(self, *arguments, cwd=None):
        return self.run("python", "-m", "pip", *arguments, cwd=cwd)

    def installed(self):
        folders = self.packages.glob("*.dist-info")
        return {each.name.partition("-")[0].replace("_", "-").lower() for each in folders}


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    """Users bring the torch that suits their machine."""
    environment = Environment(tmp_path_factory.mktemp("torch"))
    environment.pip("install", TORCH)
    environment.python("import torch")  # compiles it once for all
    yield environment
    shutil.rmtree(environment.folder)


@pytest.fixture
def environment(with_torch, tmp_path):
    yield Environment(tmp_path, like=with_torch)
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository with the checkout's files as they are now, and nothing built."""
    folder = tmp_path_factory.mktemp("clone")
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = functools.partial(call, "git", "-c", "user.name=-", "-c", "user.email=-", cwd=folder)
    git("init")
    git("add", ".")
    git("commit", "--no-gpg-sign", "--no-verify", "--message", "Snapshot")
    return folder


@pytest.fixture(scope="module")
def built(clone, tmp_path_factory):
    """A wheel of each package, made from its sdist, and the root's sdist."""
    folder = tmp_path_factory.mktemp("dist")
    build = functools.partial(call, sys.executable, "-m", "build", "--no-isolation", "-o", folder)
    build("--sdist", clone)
    for name in FOLDERS.values():
        build(clone / "packages" / name)
    return folder


def comm_works(environment):
    source = """
        import torch
        from rankwise import comm

        def work(c):
            c.allreduce(total := torch.tensor([c.rank + 1]))
            return total.item()

        print(comm.spawn(work, 2))
    """
    assert environment.python(source) == "[3, 3]\n"
    assert "ok      self-test" in environment.run("rankwise", "doctor")


def dag_works(environment):
    source = """
        import torch
        from rankwise import comm, dag

        class Worker:
            def make(self, value):
                return torch.tensor([value])

        with comm.WorkerGroup(2) as group, dag.InputNode() as given:
            made = [dag.actor(each).make.bind(given) for each in group.create(Worker)]
            with dag.compile(dag.MultiOutputNode(dag.allreduce.bind(made))) as compiled:
                print(compiled.execute(3).get())
    """
    assert environment.python(source) == "[tensor([6]), tensor([6])]\n"


def train_works(environment):
    source = """
        import pathlib, tempfile, torch
        from rankwise import train
        from rankwise.train.torch import TorchTrainer, prepare_model

        def loop():
            model = prepare_model(torch.nn.Linear(1, 1, bias=False))
            model(torch.tensor([[2.0 * train.get_context().get_world_rank()]])).sum().backward()
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "state").write_text("saved")
                checkpoint = train.Checkpoint.from_directory(folder)
                train.report({"mean": next(model.parameters()).grad.item()}, checkpoint)

        result = TorchTrainer(
            loop,
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(storage_path="runs"),
        ).fit()
        print(result.metrics["mean"], pathlib.Path(result.checkpoint.path, "state").read_text())
    """
    assert environment.python(source).endswith("1.0 saved\n")


def serve_works(environment):
    """The server, with a chat template, a grammar and a push, which between them import all."""
    source = """
        import json, re, subprocess, sys, urllib.request
        from safetensors.torch import load_file
        from rankwise import comm

        command = ["rankwise", "serve", sys.argv[1], "--port", "0", "--weights-key", "key"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                for line in server.stderr:
                    print(line, file=sys.stderr)
                    if found := re.match(r"Serving .* at (.*)", line):
                        break
                comm.push_weights(load_file(sys.argv[1] + "/model.safetensors"), found[1], "key")
                body = {
                    "messages": [{"role": "user", "content": "Hi"}],
                    "structured_outputs": {"choice": ["yes"]},
                }
                request = urllib.request.Request(
                    found[1] + "/chat/completions",
                    json.dumps(body).encode(),
                    {"Content-Type": "application/json"},
                )
                answer = json.load(urllib.request.urlopen(request))
                print(answer["system_fingerprint"], answer["choices"][0]["message"]["content"])
            finally:
                server.terminate()
    """
    assert environment.python(source, tiny_checkpoint("llama")) == "weights-1 yes\n"


def all_works(environment):
    model, flags = tiny_checkpoint("llama"), ("--temperature", 0, "--max-tokens", 8, "-tp", 2)
    said = environment.run("rankwise", "generate", model, "Hello", *flags)
    expected = bytes(t for t in reference_continuation(model, list(b"Hello"), 8) if t < 256)
    assert re.findall("[!-~]", said) == re.findall("[!-~]", expected.decode("latin-1")) != []
    environment.python("import ray, rankwise.train.torch")


def check(environment):
    """Runs the job of the topmost package that is there. Returns that package's name."""
    installed = environment.installed()
    ours = {name.removeprefix("rankwise-") for name in installed if name.startswith("rankwise")}
    # pip notes this for a package that it was pointed to, and then asks no index for the name.
    assert len([*environment.packages.glob("rankwise*.dist-info/direct_url.json")]) == len(ours)
    environment.pip("check")
    if "rankwise" in ours:
        assert ours == {"rankwise", *NEEDS}
        all_works(environment)
        return "root"
    (name,) = [name for name, needs in NEEDS.items() if {*needs} == ours]
    assert "ray" not in installed
    assert ("transformers" in installed) == (name == "serve")
    {"comm": comm_works, "dag": dag_works, "train": train_works, "serve": serve_works}[name](
        environment
    )
    return name


def test_the_readme_has_a_command_for_each_package():
    for folder in FOLDERS.values():
        assert any(f"./packages/{folder}" in command for command in README_COMMANDS)
    assert "pip install ." in README_COMMANDS


@pytest.mark.parametrize("command", README_COMMANDS)
def test_the_readmes_commands(environment, clone, command):
    environment.pip(*shlex.split(command)[1:], cwd=clone)
    check(environment)
    assert any("cupy" in name for name in environment.installed()) == ("cuda" in command)


@pytest.mark.parametrize(
    ("extra", "source"),
    [
        ("lightning", "import rankwise.train.lightning"),
        ("transformers", "import rankwise.train.huggingface.transformers"),
        ("tune", "from rankwise.train.tune import *; TuneReportCallback()"),
    ],
)
def test_an_integration_names_its_extra_and_the_extra_is_enough(environment, built, extra, source):
    def error():
        command = ["python", "-c", source]
        return subprocess.run(command, env=environment.variables, capture_output=True).stderr

    comm, train = (next(built.glob(f"rankwise_{name}-*.whl")) for name in NEEDS["train"])
    environment.pip("install", comm, train)
    assert f"the {extra} extra".encode() in error()
    environment.pip("install", comm, f"{train}[{extra}]")
    environment.pip("check")
    if extra == "tune":
        assert b"inside the function that Tune runs" in error()
    else:
        environment.python(source)


@pytest.mark.parametrize("name", [*NEEDS, "root"])
def test_from_built_packages(environment, built, name):
    patterns = [f"rankwise_{each}-*.whl" for each in NEEDS.get(name, ())] or ["rankwise-*.tar.gz"]
    environment.pip("install", *(next(built.glob(pattern)) for pattern in patterns))
    assert check(environment) == name


@pytest.mark.parametrize("name", [*NEEDS, "root"])
def test_from_a_git_url(environment, clone, name):
    url = f"git+{clone.as_uri()}"
    parts = [f"{url}#subdirectory=packages/{FOLDERS[each]}" for each in NEEDS.get(name, ())]
    environment.pip("install", *parts or [url])
    assert check(environment) == name
