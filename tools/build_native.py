"""Hatch build hook: compiles a package's `native/*.c` into one stable-ABI extension.

Each package with C links to this file, so its sdist carries a copy.
"""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FLAGS = [
    *("-std=gnu11", "-O3", "-Wall", "-Wextra", "-shared", "-fPIC", "-pthread"),
    "-fvisibility=hidden",
    "-DPy_LIMITED_API=0x030B0000",
    "-D_GNU_SOURCE",
    # A multiply and an add are fused only where the source says so: results depend on it.
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
]


class NativeBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        extension = root / self.config["extension"]
        subprocess.run(
            [
                *shlex.split(os.environ.get("CC", "cc")),
                *FLAGS,
                *shlex.split(os.environ.get("CFLAGS", "")),
                f"-I{sysconfig.get_path('include')}",
                *sorted(root.glob("native/*.c")),
                *("-o", extension, "-lm"),
            ],
            check=True,
        )
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(f"/{self.config['extension']}")
        build_data["pure_python"] = False
        build_data["tag"] = f"cp311-abi3-{platform}"
