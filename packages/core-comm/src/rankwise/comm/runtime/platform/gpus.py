"""This process's GPUs: which ones it was assigned, and their torch devices."""

import collections
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.comm.devices._masks import device_indices, gpu_variable, mask_update, visible_ids
from rankwise.comm.runtime.platform import cuda_driver, ray_context
from rankwise.comm.runtime.platform.network import boot_id

_HIGH_PRIORITY = -1
_DRIVER_FILES = {"NVIDIA": "nvidiactl", "AMD": "kfd", "Intel": "dri", "WSL": "dxg"}

_claimed: list[str] = []
# By device. They are never destroyed, since torch's allocator remembers every stream.
_spare_streams: dict[int, list[torch.cuda.Stream]] = collections.defaultdict(list)


def has_gpu_driver(*vendors: str) -> bool:
    """Whether a driver of one of `vendors` (by default, any) is loaded, usable by torch or not."""
    return any(
        os.path.exists(f"/dev/{_DRIVER_FILES[vendor]}") for vendor in vendors or _DRIVER_FILES
    )


def local_gpu_ids() -> list[str]:
    """The GPUs that this process may give to workers, as ids for CUDA_VISIBLE_DEVICES."""
    count = torch.cuda.device_count()
    visible = visible_ids(gpu_variable(os.environ), os.environ) if count else None
    return [str(index) for index in range(count)] if visible is None else visible[:count]


def claim_gpus(ids: list[str]) -> None:
    """Assigns these GPUs to this new local worker, and hides the others."""
    _claimed[:] = ids
    os.environ.update(mask_update(gpu_variable(os.environ), ids, os.environ))
    # A local worker's peers are on this machine, so keep NCCL from listening on the network.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def accelerator_ids() -> dict[str, list[str]]:
    """The accelerators that the launcher assigned to this worker, by Ray's resource name."""
    return {"GPU": list(_claimed)} if _claimed else ray_context.accelerator_ids()


def own_devices() -> list[torch.device]:
    """The GPUs that this worker was given, as torch numbers them under the current mask."""
    own = accelerator_ids().get("GPU")
    if not own or not torch.cuda.is_available():
        return []
    visible = visible_ids(gpu_variable(os.environ), os.environ)
    return [torch.device("cuda", index) for index in sorted(device_indices(own, visible))]


def own_device() -> torch.device | None:
    """The current device if it is this worker's, else its first. A shared mask shows others too."""
    own = own_devices()
    if len(own) < 2:
        return next(iter(own), None)
    return next((each for each in own if each.index == torch.cuda.current_device()), own[0])


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU that this process computes on."""

    index: int

    @classmethod
    def in_use(cls) -> "Gpu | None":
        """The GPU that this process was assigned or has begun to use, if any."""
        return cls.current() if own_devices() or torch.cuda.is_initialized() else None

    @classmethod
    def current(cls) -> "Gpu | None":
        if not (torch.version.cuda and torch.cuda.is_available()):
            return None
        own = own_device()
        return cls(torch.cuda.current_device() if own is None else own.index)

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.index)

    @property
    def global_id(self) -> str:
        """The same in every process, under any mask. As in NCCL, a GPU's MIG slices share it."""
        found: Any = torch.cuda.get_device_properties(self.index)
        address = f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}"
        return f"{address} of machine {os.environ.get('NCCL_HOSTID') or boot_id()[:13]}"

    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.index)

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[torch.cuda.Stream]:
        """Lends an exclusive stream. It has high priority, since a peer waits for its work.

        `torch.cuda.Stream()` cycles through a pool of 32, so a kernel that waits for a peer there
        would block other users of the same stream.
        """
        spares = _spare_streams[self.index]
        try:
            stream = spares.pop()
        except IndexError:
            torch.cuda.init()
            pointer = cuda_driver.create_stream(self.index, _HIGH_PRIORITY)
            stream = torch.cuda.ExternalStream(pointer, self.index)
        try:
            yield stream
        finally:
            spares.append(stream)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda and tensor.get_device() == self.index

    def has_reached(self, event: torch.cuda.Event) -> bool:
        """Unlike `event.query()`, this lets other threads run if the driver blocks."""
        status = cuda_driver.query_event(event.cuda_event)
        return status == 0 or (status != cuda_driver.NOT_READY and event.query())

    def adopt_thread(self) -> None:
        """Prepares a background thread, whose event queries would break a graph capture."""
        torch.cuda.set_device(self.index)
        cuda_driver.relax_capture_mode()


def gpu_id_in_use() -> str | None:
    gpu = Gpu.in_use()
    return None if gpu is None else gpu.global_id
