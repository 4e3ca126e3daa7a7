"""Ordered messages from one process to another: a ring on one host, ZeroMQ between hosts.

Open the reader first. Its `address` grants access, so pass it to the writer over a trusted path.
"""

from rankwise.comm.runtime.channels.base import Peer, Reader, Writer
from rankwise.comm.runtime.channels.codec import (
    Frames,
    TensorLayout,
    decode,
    encode,
    holds,
    is_dense,
    snapshot,
)
from rankwise.comm.runtime.channels.factory import Address, open_reader, open_writer
from rankwise.comm.runtime.channels.network import NetworkAddress, NetworkReader, NetworkWriter
