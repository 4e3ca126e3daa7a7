"""Ordered messages from one process to another: a ring on one host, ZeroMQ between hosts.

The reader opens first, and its `address` goes to the writer by some trusted way.
"""

from rankwise.comm._channels.ends import Peer, Reader, Writer
from rankwise.comm._channels.network import NetworkAddress, NetworkReader, NetworkWriter
from rankwise.comm._channels.ring import RingAddress, RingReader, RingWriter
from rankwise.comm._place import Place

__all__ = ["Address", "Peer", "Reader", "Writer", "open_reader", "open_writer"]

Address = RingAddress | NetworkAddress

# Small enough to stay in the second-level cache; larger messages spill.
DEFAULT_RING_BYTES = 256 * 1024


def open_reader(
    writer: Peer, here: Place, there: Place, ring_bytes: int = DEFAULT_RING_BYTES
) -> RingReader | NetworkReader:
    if here.shares_memory_with(there):
        return RingReader(writer, ring_bytes)
    return NetworkReader(writer, here.listen_address([there]))


def open_writer(reader: Peer, address: Address) -> Writer:
    if isinstance(address, RingAddress):
        return RingWriter(reader, address)
    return NetworkWriter(reader, address)
