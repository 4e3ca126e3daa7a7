"""The wheels that an offline GPU machine needs, beside its torch, Triton, CuPy and transformers."""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from gpu_check import ROOT

TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout"]
# The last two come with transformers, which may not work with other versions of them.
_LEFT_OUT = re.compile(r"(torch|transformers|numpy|huggingface.hub)(?![\w.])")
_INSTALL_SECONDS = 60


def _dependencies() -> dict[Path, list[str]]:
    """By package. One that pins a sibling lists its dependencies under the version hook."""
    found = {}
    for path in sorted(ROOT.glob("packages/*/pyproject.toml")):
        settings = tomllib.loads(path.read_text("utf-8"))
        hook = settings["tool"]["hatch"]["metadata"]["hooks"]["custom"]
        found[path.parent] = (hook | settings["project"])["dependencies"]
    return found


def _pip(*arguments: object, timeout: float | None = None) -> str:
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    if result.returncode:
        raise OSError(f"pip {arguments[0]} failed:\n{result.stderr.strip()}")
    return result.stdout


def gather(folder: Path, python_version: str) -> int:
    """For this machine's architecture, and a glibc at least as new. Returns the wheels' size."""
    if any(folder.glob("*.whl")):
        raise OSError(f"{folder} has wheels already; remove them, or name another folder")
    needs = {need for listed in _dependencies().values() for need in listed}
    needs = {need for need in needs if not (need.startswith("rankwise-") or _LEFT_OUT.match(need))}
    target = ["--only-binary=:all:", f"--python-version={python_version}"]
    with tempfile.TemporaryDirectory() as scratch:  # so that a failure leaves no half of a set
        _pip("download", *target, "--dest", scratch, *sorted(needs), *TEST_TOOLS)
        _pip("wheel", "--no-deps", "--wheel-dir", scratch, *_dependencies())
        folder.mkdir(parents=True, exist_ok=True)
        wanted = [each for each in Path(scratch).iterdir() if not _LEFT_OUT.match(each.name)]
        return sum((folder / each.name).write_bytes(each.read_bytes()) for each in wanted)


def install(folder: Path, target: Path) -> None:
    """Ours, and those that this Python lacks. Its own packages are left as they are."""
    ours = sorted(folder.glob("rankwise_*.whl"))
    if not ours:
        raise OSError(f"{folder} has no wheels of Rankwise; make them with --gather-wheels")
    offline = ["install", "--no-index", "--find-links", folder]
    plan = _pip(
        *offline, "--dry-run", "--report", "-", *ours, *TEST_TOOLS, timeout=_INSTALL_SECONDS
    )
    needed = {each["download_info"]["url"] for each in json.loads(plan)["install"]}
    others = sorted(url for url in needed if "/rankwise_" not in url[url.rindex("/") :])
    _pip(*offline, "--no-deps", "--target", target, *ours, *others, timeout=_INSTALL_SECONDS)
