"""Proves Rankwise's GPU path on this machine within 9 minutes, with no network and no Ray."""

import argparse
import importlib.util
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import report, wheels
from gpu_check.checking import Check, environment_with
from gpu_check.stages import STAGES

_LIMIT_SECONDS = 9 * 60 - 5
_MODULES = ["rankwise", *(name.replace("-", "_") for name in wheels.TEST_TOOLS)]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/gpu-check", description=__doc__)
    add, folder = parser.add_argument, {"type": Path, "metavar": "DIR"}
    add("--out", default="gpu-check", help="for report.md and log.txt (./gpu-check)", **folder)
    add("--rehearse", action="store_true", help="run all that can run without a GPU")
    add("--only", default="", metavar="TEXT", help="run the stages with this in their names")
    add("--wheels", help="take Rankwise, and whatever this Python lacks, from here", **folder)
    add("--gather-wheels", help="only fill a folder for --wheels; needs a network", **folder)
    add(
        "--python-version",
        default="{}.{}".format(*sys.version_info),
        metavar="X.Y",
        help="the offline machine's, for --gather-wheels (this Python's)",
    )
    options = parser.parse_args()
    options.stages = [each for each in STAGES if options.only.lower() in each.name.lower()]
    if not options.stages:
        parser.error(f"no stage has that name; they are: {'; '.join(s.name for s in STAGES)}")
    return options


def _check(options: argparse.Namespace, packages: Path) -> int:
    deadline = time.monotonic() + _LIMIT_SECONDS
    options.out.mkdir(parents=True, exist_ok=True)
    if options.wheels:
        wheels.install(options.wheels.resolve(), packages)
    elif missing := [name for name in _MODULES if not importlib.util.find_spec(name)]:
        print(
            f"{sys.executable} lacks {', '.join(missing)}, so stages will fail. Run `pip install "
            f"./packages/* {' '.join(wheels.TEST_TOOLS)}`, or give --wheels",
            file=sys.stderr,
        )
    check = Check(options.out, environment_with(packages), deadline, options.rehearse)
    try:
        check.run(options.stages)
    finally:
        results = list(check.results.values())
        print(f"\n{report.summary(results, options.rehearse)} See {options.out / 'report.md'}")
    if not (check.gpus or options.rehearse):
        print(
            "torch sees no GPU; check nvidia-smi and torch's build, or give --rehearse",
            file=sys.stderr,
        )
        return 2
    return int(any(each.is_fault for each in results))


def main() -> int:
    options = _parse()
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the stage under way is ended too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        if options.gather_wheels:
            size = wheels.gather(options.gather_wheels, options.python_version)
            print(
                f"{options.gather_wheels}: {size / 2**20:.0f} MiB, Python {options.python_version}"
            )
            return 0
        with tempfile.TemporaryDirectory() as packages:
            return _check(options, Path(packages))
    except (OSError, subprocess.TimeoutExpired) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
