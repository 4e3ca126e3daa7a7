"""Whether this worker's GPU can serve, and how much room it has."""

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


def own_card() -> torch.device:
    """Makes it this thread's current device, too."""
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


def room_on_card(needs_nccl: bool) -> MemoryInfo:
    """It first checks what would otherwise be missed only after the model has loaded."""
    require_triton()
    card = own_card()
    if needs_nccl:
        library.load(without="serve on one GPU")
    return MemoryInfo(*torch.cuda.mem_get_info(card))
