"""Ordered messages from one process to another: a ring on one host, ZeroMQ between hosts.

Open the reader first. Its `address` grants access, so pass it to the writer over a trusted path.
"""

from .base import Peer, Reader, Writer
from .codec import Frames, TensorLayout, decode, encode, holds, is_dense, snapshot
from .factory import Address, open_reader, open_writer
from .network import NetworkAddress, NetworkReader, NetworkWriter
