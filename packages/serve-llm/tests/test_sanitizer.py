"""The tests of the kernels, and of damaged checkpoints, once more under AddressSanitizer."""

import os
import runpy
import subprocess
import sysconfig
from pathlib import Path

import pytest

from testkit.processes import python

PACKAGE = Path(__file__).parent.parent

RUN_KERNEL_TESTS = """
    import importlib.util, sys
    import pytest, torch

    name = "rankwise.serve._kernels._native"
    sys.modules[name] = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location(name, sys.argv[1])
    )
    from rankwise.serve._kernels import memory
    from rankwise.serve._kernels.cpu import ops

    # Buffers of the exact size, from malloc: the sanitizer can't see the ends of mapped ones.
    ops.reserve = lambda shape, dtype, **_: torch.zeros(shape, dtype=dtype)
    memory.Arena.take = staticmethod(ops.reserve)
    assert ops._native.__file__ == sys.argv[1]
    sys.exit(pytest.main(["-q", "-x", "--capture=no", *sys.argv[2:]]))
"""


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_the_kernels_and_the_loaders_stay_inside_their_buffers(tmp_path):
    compiler, extension = os.environ.get("CC", "cc"), tmp_path / "_native.abi3.so"
    flags = [*runpy.run_path(PACKAGE / "build_native.py")["FLAGS"], "-O1", "-fsanitize=address"]
    sources, include = PACKAGE.glob("native/*.c"), f"-I{sysconfig.get_path('include')}"
    subprocess.run([compiler, *flags, include, *sources, "-o", extension, "-lm"], check=True)
    # torch throws C++ exceptions, which the sanitizer must find a library for as it starts.
    preloaded = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    environment = {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    environment["FUZZ_EXAMPLES"] = "2000"
    files = [PACKAGE / f"tests/test_{x}.py" for x in ("kernels", "quantized_kernels", "fuzzing")]
    command = [*python(RUN_KERNEL_TESTS), extension, *files]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
