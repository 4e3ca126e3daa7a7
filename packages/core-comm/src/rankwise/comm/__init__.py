"""Collectives, channels and worker groups for PyTorch. Every wait ends."""

from rankwise.comm import _environment, devices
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
)
from rankwise.comm._spawn import spawn
from rankwise.comm._weights.push import push_weights
from rankwise.comm._workers.group import WorkerGroup
from rankwise.comm.devices._layout import WorkerMetadata

__all__ = [
    "ClosedError",
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "Communicator",
    "PeerLostError",
    "RankwiseError",
    "ReduceOp",
    "Work",
    "WorkerGroup",
    "WorkerMetadata",
    "devices",
    "init",
    "push_weights",
    "spawn",
]

_environment.prepare_process()
_torch_backend.register()
