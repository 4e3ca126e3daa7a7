"""Ordered messages from one process to another: a ring on one host, ZeroMQ between hosts.

The reader opens first, and its `address` goes to the writer by some trusted way.
"""

from rankwise.comm.runtime.channels.codec import (
    Frames,
    TensorLayout,
    decode,
    encode,
    holds,
    is_dense,
    snapshot,
)
from rankwise.comm.runtime.channels.ends import Peer, Reader, Writer
from rankwise.comm.runtime.channels.network import NetworkAddress, NetworkReader, NetworkWriter
from rankwise.comm.runtime.channels.opening import Address, open_reader, open_writer
