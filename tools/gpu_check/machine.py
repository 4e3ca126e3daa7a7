"""Prints this machine's versions and GPUs as JSON. It has a process to itself: CUDA may hang."""

import importlib.metadata
import json
import platform
import re
import shutil
import subprocess

from gpu_check import ROOT

_NAMES = re.compile(r"torch|triton|transformers|numpy|ray|(rankwise|cupy|nvidia.nccl).*")


def _output_of(*command: str) -> str:
    if not shutil.which(command[0]):
        return f"{command[0]} is not on PATH"
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    return "; ".join((result.stdout or result.stderr).strip().splitlines())


def _show(name: str, value: object) -> None:
    """One at a time, so that a crash loses only the later ones."""
    print(json.dumps([name, value]), flush=True)


def main() -> None:
    _show("Python", platform.python_version())
    _show("System", platform.platform())
    _show("Commit", _output_of("git", "describe", "--always", "--dirty"))
    for name in sorted({each.name for each in importlib.metadata.distributions()} - {None}):
        if _NAMES.fullmatch(name):
            _show(name, importlib.metadata.version(name))
    fields = "name,memory.total,compute_cap,driver_version,mig.mode.current"
    _show("nvidia-smi", _output_of("nvidia-smi", f"--query-gpu={fields}", "--format=csv"))

    import torch

    _show("torch's CUDA", torch.version.cuda or "none: a CPU build")
    _show("GPUs", torch.cuda.device_count() if torch.cuda.is_available() else 0)


if __name__ == "__main__":
    main()
