"""Making a communicator: rendezvous with the other ranks, pick a backend, and start it."""

import os
import warnings
from collections.abc import Callable

import torch.distributed as dist

from rankwise.comm._collectives.backends.custom import CustomBackend
from rankwise.comm._collectives.backends.gloo import GlooGroup
from rankwise.comm._collectives.backends.guarded import GuardedTransport
from rankwise.comm._collectives.backends.native.communicator import NativeCommunicator
from rankwise.comm._collectives.backends.native.transport import NativeTransport
from rankwise.comm._collectives.backends.nccl.communicator import NcclCommunicator
from rankwise.comm._collectives.backends.nccl.transport import NcclTransport
from rankwise.comm._collectives.backends.shm.transport import ShmTransport
from rankwise.comm._collectives.backends.tcp.transport import TcpTransport
from rankwise.comm._collectives.checks import check_rank
from rankwise.comm._collectives.choice import BACKENDS, check_nccl, choose_backend, sharing
from rankwise.comm._collectives.communicator import Communicator
from rankwise.comm._collectives.managed import ManagedCommunicator
from rankwise.comm._collectives.subgroups import SubgroupFactory
from rankwise.comm._collectives.transport import Transport
from rankwise.comm.runtime.failures import DEFAULT_TIMEOUT_SECONDS, check_timeout
from rankwise.comm.runtime.platform import (
    Gpu,
    Place,
    Process,
    explain_shortage,
    explaining_shortages,
    prepare_process,
)
from rankwise.comm.runtime.rendezvous import (
    LostRanks,
    Member,
    Rendezvous,
    RendezvousInfo,
    store_from_environment,
    store_host,
)

BackendSpec = str | Callable[[int, int, dist.Store], Communicator]

_STAGING_WARNING = (
    "tensors on a device go through host memory, which is slow, because not every rank had an "
    "NVIDIA GPU of its own when the communicator was made; use backend='nccl', or backend='host' "
    "if this is intended"
)


def init(
    backend: BackendSpec = "auto",
    *,
    rank: int | None = None,
    world_size: int | None = None,
    store: dist.Store | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> Communicator:
    """Joins a group of `world_size` ranks. What is left out comes from torchrun's variables.

    `backend` is a name, or a factory `(rank, world_size, store) -> Communicator`. `timeout` bounds
    each wait, in seconds.
    """
    check_backend(backend)
    check_timeout(timeout)
    world_size = _from_environment("world_size") if world_size is None else world_size
    check_world_size(world_size)
    rank = check_rank("rank", _from_environment("rank") if rank is None else rank, world_size)
    prepare_process()

    gpu = Gpu.current() if backend == "nccl" else Gpu.in_use() if backend == "auto" else None
    with explaining_shortages():
        store = store_from_environment(rank, timeout) if store is None else store
        return _connect(backend, rank, world_size, store, timeout, gpu)


def join(info: RendezvousInfo) -> Communicator:
    """Joins a group that a driver's RendezvousServer has made."""
    rank, size = info.rank, info.world_size
    return init(info.backend, rank=rank, world_size=size, store=info.store(), timeout=info.timeout)


def check_backend(backend: BackendSpec) -> None:
    if backend not in BACKENDS and not callable(backend):
        raise ValueError(
            f"backend must be one of {', '.join(BACKENDS)} or a factory, not {backend!r}"
        )


def check_world_size(world_size: int) -> None:
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")


def _from_environment(argument: str) -> int:
    text = os.environ.get(argument.upper(), "")
    if not text.isdecimal():
        raise ValueError(
            f"init() needs {argument}=, or {argument.upper()} set to a number as torchrun does"
        )
    return int(text)


def _connect(
    backend: BackendSpec,
    rank: int,
    world_size: int,
    store: dist.Store,
    timeout: float,
    gpu: Gpu | None,
    gone: LostRanks | None = None,
) -> Communicator:
    asked = backend if isinstance(backend, str) else Communicator.backend
    place, gpu_id = Place.here(store_host(store)), None if gpu is None else gpu.global_id
    me = Member(place, Process.current(), asked, world_size, gpu_id)
    rendezvous = Rendezvous(store, rank, me, timeout, gone)

    def subgroup(prefix: str, rank: int, world_size: int, gone: LostRanks) -> Communicator:
        store = dist.PrefixStore(prefix, rendezvous.store)
        with explaining_shortages():
            return _connect(backend, rank, world_size, store, timeout, gpu, gone)

    try:
        return _make(backend, rendezvous, subgroup, gpu)
    except BaseException as error:
        rendezvous.give_up(explain_shortage(error))
        raise


def _make(
    backend: BackendSpec, rendezvous: Rendezvous, subgroup: SubgroupFactory, gpu: Gpu | None
) -> Communicator:
    rank, size, members = rendezvous.rank, rendezvous.world_size, rendezvous.members
    asked, gpu_ids = members[rank].backend, [member.gpu_id for member in members]
    name = choose_backend(asked, [len(ranks) for ranks in rendezvous.nodes()], gpu_ids)
    if name == "nccl":
        check_nccl(gpu_ids, may_share=os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1")
        assert gpu is not None
        # With `auto` the caller didn't ask for NCCL, so CPU tensors must work too.
        return NcclCommunicator(
            rank, size, NcclTransport(rendezvous, gpu), subgroup, gpu, asked == "auto"
        )

    transport = _start(name if isinstance(backend, str) else backend, rendezvous)
    kind = NativeCommunicator if isinstance(transport, NativeTransport) else ManagedCommunicator
    communicator = kind(rank, size, name, transport, subgroup)
    if asked == "auto" and size > 1:
        if not (shared := sharing(gpu_ids)):
            communicator._staging_warning = _STAGING_WARNING
        elif rank == 0:
            warnings.warn(f"{shared}, so their tensors go through host memory", stacklevel=4)
    return communicator


def _start(backend: BackendSpec, rendezvous: Rendezvous) -> Transport:
    if backend == "shm":
        return ShmTransport(rendezvous)
    if backend in ("tcp", "hierarchical"):
        return TcpTransport(rendezvous, shares_memory=backend == "hierarchical")
    rank, size = rendezvous.rank, rendezvous.world_size
    store = dist.PrefixStore("backend", rendezvous.store)
    if callable(backend):
        return GuardedTransport(rendezvous, lambda _: CustomBackend(backend(rank, size, store)))

    places = [member.place for member in rendezvous.members]
    ip = places[rank].listen_address(places)
    return GuardedTransport(
        rendezvous, lambda watch: GlooGroup(store, rank, size, ip, watch.timeout)
    )
