"""`rankwise doctor`: what this machine has, whether two ranks work on it, and what to fix."""

import os
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
import typer

from rankwise.comm._collectives.backends.nccl import library
from rankwise.comm._collectives.backends.shm.memory import bytes_needed
from rankwise.comm._collectives.communicator import Communicator
from rankwise.comm._errors import RankwiseError
from rankwise.comm._spawn import spawn
from rankwise.comm.devices._masks import ACCELERATORS, visible_ids
from rankwise.comm.runtime.platform import Segment, cpu_flags, has_gpu_driver, usable_cores
from rankwise.comm.runtime.version import VERSION, version_probe

_CPU_FEATURES = ("avx512f", "avx2", "fma", "f16c", "asimd")
_RANKS_PLANNED_FOR = 8


@dataclass(frozen=True)
class Finding:
    text: str
    is_problem: bool = False  # if so, the text ends with the remedy


def doctor() -> None:
    """Show what this machine has, run a two-rank self-test, and say what to fix."""
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "software": _software,
        "CPU": _cpu,
        "devices": _devices,
        "masks": lambda: masks(os.environ),
        "NCCL": _nccl,
        "shared memory": _shared_memory,
        "Ray": _ray,
        "self-test": _self_test,
    }
    problems = 0
    for topic, check in checks.items():
        for finding in check():
            problems += finding.is_problem
            print(
                f"{'PROBLEM' if finding.is_problem else 'ok':8}{topic:15}{finding.text}", flush=True
            )
    if problems:
        raise typer.Exit(1)


def _software() -> Iterator[Finding]:
    yield Finding(
        f"rankwise-comm {VERSION or 'unknown'}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, Linux {platform.release()}"
    )


def _cpu() -> Iterator[Finding]:
    flags = cpu_flags()
    features = ", ".join(name for name in _CPU_FEATURES if name in flags) or "no vector extensions"
    yield Finding(f"{platform.machine()}, {usable_cores()} usable cores, {features}")


def _devices() -> Iterator[Finding]:
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if not names and has_gpu_driver("NVIDIA") and not torch.version.cuda:
        yield Finding(
            "there is an NVIDIA GPU, but torch is a CPU build; install a CUDA build", True
        )
    else:
        yield Finding(", ".join(names) or "no GPU is visible")


def masks(environ: Mapping[str, str]) -> Iterator[Finding]:
    variables = [each.variable for each in ACCELERATORS if each.variable in environ]
    if not variables:
        yield Finding("none is set, so all devices are visible")
    for variable in variables:
        try:
            ids = visible_ids(variable, environ)
        except ValueError as error:
            yield Finding(f"{error}; correct the mask, or unset it", True)
        else:
            yield Finding(
                f"{variable}={environ[variable]!r} shows {', '.join(ids or ['no device'])}"
            )


def _nccl() -> Iterator[Finding]:
    if not (torch.version.cuda and torch.cuda.is_available()):
        yield Finding("not needed without an NVIDIA GPU")
        return
    try:
        version = library.load().nccl.get_version()
    except RankwiseError as error:
        yield Finding(str(error), is_problem=torch.cuda.device_count() > 1)
    else:
        yield Finding(f"{version // 10000}.{version // 100 % 100}.{version % 100}, through CuPy")


def _shared_memory() -> Iterator[Finding]:
    size = bytes_needed(_RANKS_PLANNED_FOR)
    try:
        Segment.create(size).close()
    except RankwiseError as error:
        yield Finding(str(error), True)
    else:
        need = f"{size / 2**20:.1f} MiB for {_RANKS_PLANNED_FOR} ranks"
        yield Finding(f"{need} is available; /dev/shm is not used")


def _ray() -> Iterator[Finding]:
    (_, version), address = version_probe()(package="ray"), os.environ.get("RAY_ADDRESS")
    if version:
        yield Finding(f"{version}, with RAY_ADDRESS {address or 'unset'}")
    elif address:
        yield Finding(
            "RAY_ADDRESS is set, but Ray is missing; run `pip install ray`, or unset it", True
        )
    else:
        yield Finding("not installed; it is needed only for several machines (`pip install ray`)")


def _self_test() -> Iterator[Finding]:
    try:
        results = spawn(_time_allreduce, 2, launcher="mp", timeout=30)
    except RankwiseError as error:
        yield Finding(f"two ranks failed: {error}", True)
        return
    if all(is_right for is_right, _ in results):
        yield Finding(f"two ranks agree, and all-reduce 4 KiB in {results[0][1] * 1e6:.1f} µs")
    else:
        yield Finding(
            "two ranks got a wrong sum; reinstall rankwise-comm, and test the memory", True
        )


def _time_allreduce(communicator: Communicator) -> tuple[bool, float]:
    values = torch.arange(1024.0) * (communicator.rank + 1)
    total, repeats = torch.empty_like(values), 2000
    communicator.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        communicator.allreduce(values, total)
    return torch.equal(total, torch.arange(1024.0) * 3), (time.perf_counter() - start) / repeats
