"""This process's GPUs: which it was given, and what torch calls them."""

import collections
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.comm import _cuda
from rankwise.comm._place import boot_id
from rankwise.comm._workers import ray_runtime
from rankwise.comm.devices._masks import device_indices, gpu_variable, mask_update, visible_ids

_AHEAD_OF_COMPUTE = -1

_taken: list[str] = []
# By device. None is ever destroyed, since torch's allocator remembers each.
_spare_streams: dict[int, list[torch.cuda.Stream]] = collections.defaultdict(list)


def local_ids() -> list[str]:
    """The GPUs that this process may hand to workers, as a mask names them."""
    count = torch.cuda.device_count()
    visible = visible_ids(gpu_variable(os.environ), os.environ) if count else None
    return [str(index) for index in range(count)] if visible is None else visible[:count]


def take(ids: list[str]) -> None:
    """Makes these a new local worker's own, and hides the others."""
    _taken[:] = ids
    os.environ.update(mask_update(gpu_variable(os.environ), ids, os.environ))
    # Its peers are on this machine, and NCCL would listen on the network.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def accelerator_ids() -> dict[str, list[str]]:
    """What this worker's launcher gave it, by Ray's resource name."""
    return {"GPU": list(_taken)} if _taken else ray_runtime.accelerator_ids()


def own_devices() -> list[torch.device]:
    """The GPUs that this worker was given, as torch numbers them under the current mask."""
    own = accelerator_ids().get("GPU")
    if not own or not torch.cuda.is_available():
        return []
    visible = visible_ids(gpu_variable(os.environ), os.environ)
    return [torch.device("cuda", index) for index in sorted(device_indices(own, visible))]


def own_device() -> torch.device | None:
    """The current device if it is this worker's, which under a shared mask it needn't be."""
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
        """The one that this process was given or has begun to use, if any."""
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
    def card(self) -> str:
        """The same in every process, under any mask. As for NCCL, a card's MIG slices are one."""
        found: Any = torch.cuda.get_device_properties(self.index)
        address = f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}"
        return f"{address} of machine {os.environ.get('NCCL_HOSTID') or boot_id()[:13]}"

    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.index)

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[torch.cuda.Stream]:
        """One that nothing else uses meanwhile, and that goes first, since a peer waits too.

        `torch.cuda.Stream()` deals out the same 32 in turn, and a kernel that waits for a peer
        would hold up whoever else was dealt its stream.
        """
        spares = _spare_streams[self.index]
        try:
            stream = spares.pop()
        except IndexError:
            torch.cuda.init()
            pointer = _cuda.create_stream(self.index, _AHEAD_OF_COMPUTE)
            stream = torch.cuda.ExternalStream(pointer, self.index)
        try:
            yield stream
        finally:
            spares.append(stream)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda and tensor.get_device() == self.index

    def has_reached(self, event: torch.cuda.Event) -> bool:
        """Unlike `event.query()`, this lets other threads run if the driver blocks."""
        status = _cuda.query_event(event.cuda_event)
        return status == 0 or (status != _cuda.NOT_READY and event.query())

    def adopt_thread(self) -> None:
        """For a background thread, whose look at an event would spoil another's graph capture."""
        torch.cuda.set_device(self.index)
        _cuda.relax_capture_mode()


def card_in_use() -> str | None:
    gpu = Gpu.in_use()
    return None if gpu is None else gpu.card
