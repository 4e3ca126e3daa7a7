"""The communicator's internals, as far as dag, train and serve need them."""

from rankwise.comm._collectives.backends.nccl import library
from rankwise.comm._collectives.calls import (
    ALLGATHER,
    ALLREDUCE,
    BARRIER,
    BROADCAST,
    GRAPH_NODE,
    REDUCESCATTER,
)
from rankwise.comm._collectives.checks import dtype_code
from rankwise.comm._collectives.choice import sharing, suits_nccl
from rankwise.comm._collectives.connect import BackendSpec, check_backend, join
from rankwise.comm._collectives.control.watch import open_watches
from rankwise.comm._collectives.managed import ManagedCommunicator
