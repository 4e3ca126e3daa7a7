"""The manual's code blocks run as they are written, and its links lead somewhere."""

import contextlib
import os
import re
import shlex
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

from testkit import processes
from testkit.clusters import ray_cluster
from testkit.servers import serving

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# Commands that can't run inside this test, and what runs them.
ELSEWHERE = {
    "pip install": "test_installs.py",
    "tools/test": "CI",
    "tools/gpu-check": "test_gpu_check.py",
    "tools/bench/": "whoever updates the figures",
    "cmake": "whoever updates the figures",
}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    text = "".join(code for language, code in blocks(page) if language == "sh")
    lines = [shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines()]
    return [words for words in lines if words and not " ".join(words).startswith(tuple(ELSEWHERE))]


def program(page):
    """A page's Python blocks build on each other."""
    return "\n".join(code for language, code in blocks(page) if language == "python")


def has_code_to_run(page):
    """The commands for several machines are those that test_network_*.py gives its hosts."""
    return page.stem != "clusters" and (commands(page) or program(page))


def case(page):
    marks = [pytest.mark.multi_gpu] if page.stem == "gpu" else []
    if page.stem not in ("comm", "dag"):  # the others train, serve or start Ray
        marks.append(pytest.mark.heavy)
    return pytest.param(page, id=page.stem, marks=marks)


def succeeds(command, **options):
    result = processes.run(command, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [case(page) for page in PAGES if has_code_to_run(page)])
def test_a_pages_code_runs(page, tmp_path):
    source = program(page)
    environment = os.environ | {"HOME": str(tmp_path), "HF_HOME": HF_HOME}
    with contextlib.ExitStack() as running:
        for words in commands(page):
            if words[0] == "export":
                name, _, value = " ".join(words[1:]).partition("=")
                environment[name] = processes.run(["sh", "-c", f"echo {value}"]).stdout.strip()
            elif words[:2] in (["rankwise", "serve"], ["tools/run", "serve"]):
                server = running.enter_context(serving(*words[2:], env=environment))
                source = source.replace("http://127.0.0.1:8000", server.url)
            else:
                succeeds(words, cwd=ROOT, env=environment)
        if re.search(r"\b(import|from) ray\b", source):
            cluster = running.enter_context(ray_cluster({"num_cpus": 4}))
            # As it is inside the cluster, which keeps Ray on loopback and finds its token.
            environment = os.environ | {"RAY_ADDRESS": cluster.address}
        assert "127.0.0.1:8000" not in source
        succeeds(processes.python(source), cwd=tmp_path, env=environment)


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        assert {language for language, _ in blocks(page)} <= {"python", "sh", ""}, page
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?:comm|dag|train|serve)/\S+)`", text)
    assert paths
    assert [path for path in paths if not [*ROOT.glob(f"packages/*/src/rankwise/{path}")]] == []
