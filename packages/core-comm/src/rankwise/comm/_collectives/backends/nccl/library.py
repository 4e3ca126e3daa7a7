"""The one place that imports CuPy, and only when it is needed."""

from dataclasses import dataclass
from typing import Any

import torch

from rankwise.comm._errors import RankwiseError


@dataclass(frozen=True)
class NcclLibrary:
    nccl: Any  # `cupy.cuda.nccl`
    major: int  # CuPy's version

    def new_id(self) -> list[int]:
        return list(self.nccl.get_unique_id())

    def connect(self, size: int, unique_id: list[int], rank: int) -> Any:
        """Blocks until all `size` ranks have called it, and can't be interrupted."""
        form = bytes if self.major >= 14 else tuple
        return self.nccl.NcclCommunicator(size, form(unique_id), rank)


def load(without: str = "go through host memory with backend='host'") -> NcclLibrary:
    """Needs a CUDA build of torch. `without` is the alternative that the error suggests."""
    cuda = int(str(torch.version.cuda).partition(".")[0])
    install = f"`pip install cupy-cuda{cuda}x` (the cuda{cuda} extra of rankwise-comm)"
    try:
        import cupy
        from cupy.cuda import nccl
    except ImportError as error:
        raise RankwiseError(
            f"NCCL needs CuPy, which can't be imported ({error}); remove any other CuPy and run "
            f"{install}, or {without}"
        ) from error
    built_for = cupy.cuda.driver.get_build_version() // 1000
    if built_for != cuda:
        raise RankwiseError(
            f"CuPy is built for CUDA {built_for}, and torch for CUDA {cuda}; run "
            f"`pip uninstall cupy-cuda{built_for}x`, then {install}"
        )
    if not nccl.available:
        raise RankwiseError(f"CuPy finds no NCCL library; run `pip install nvidia-nccl-cu{cuda}`")
    return NcclLibrary(nccl, int(cupy.__version__.partition(".")[0]))
