"""Collectives, channels and worker groups for PyTorch. Every wait ends."""

import sys as _sys

from rankwise.comm import devices
from rankwise.comm._collectives import torch as _torch_backend
from rankwise.comm._collectives.calls import ReduceOp
from rankwise.comm._collectives.communicator import Communicator, Work
from rankwise.comm._collectives.connect import init
from rankwise.comm._errors import (
    ClosedError,
    CollectiveMismatchError,
    CollectiveTimeoutError,
    PeerLostError,
    RankwiseError,
    SetupError,
    WorkerDiedError,
)
from rankwise.comm._spawn import spawn
from rankwise.comm.devices._layout import WorkerMetadata
from rankwise.comm.runtime import version as _version
from rankwise.comm.runtime.platform import prepare_process as _prepare_process
from rankwise.comm.runtime.resharding import push_weights
from rankwise.comm.runtime.workers import WorkerGroup

__all__ = [
    "ClosedError",
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "Communicator",
    "PeerLostError",
    "RankwiseError",
    "ReduceOp",
    "SetupError",
    "Work",
    "WorkerDiedError",
    "WorkerGroup",
    "WorkerMetadata",
    "devices",
    "init",
    "push_weights",
    "spawn",
]

_prepare_process()
_torch_backend.register()


_sys.meta_path.append(_version.FirstReleaseGuard)
