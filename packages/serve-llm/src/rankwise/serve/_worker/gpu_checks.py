"""Whether this worker's GPU can serve, and how much memory it has."""

import importlib.util

import torch

from rankwise.comm import SetupError
from rankwise.comm.runtime.collectives import library
from rankwise.comm.runtime.platform import MemoryInfo, own_device

_OLDEST = (8, 0)


def torch_has_cuda() -> bool:
    return torch.version.cuda is not None


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise SetupError(
            "--device cuda needs Triton; run `pip install triton`, or use --device cpu"
        )


def select_gpu() -> torch.device:
    """Returns this worker's GPU, and makes it the thread's current device."""
    device = own_device() if torch.cuda.is_available() else None
    if device is None:
        raise SetupError(
            f"a worker's torch {torch.__version__} can't use its GPU; check the driver with "
            "nvidia-smi and that torch is built for its CUDA, or use --device cpu"
        )
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST:
        raise SetupError(
            f"{torch.cuda.get_device_name(device)} has compute capability "
            f"{capability[0]}.{capability[1]}, and the kernels need 8.0; use --device cpu"
        )
    torch.cuda.set_device(device)
    return device


def gpu_memory(needs_nccl: bool) -> MemoryInfo:
    """Also checks for Triton and NCCL, whose absence would otherwise show only after loading."""
    require_triton()
    gpu = select_gpu()
    if needs_nccl:
        library.load(without="serve on one GPU")
    return MemoryInfo(*torch.cuda.mem_get_info(gpu))
