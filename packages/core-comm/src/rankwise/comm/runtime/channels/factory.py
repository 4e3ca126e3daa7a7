"""Opens a channel: a ring if its two ends share memory, and a network channel otherwise."""

from rankwise.comm.runtime.channels.base import Peer, Writer
from rankwise.comm.runtime.channels.network import NetworkAddress, NetworkReader, NetworkWriter
from rankwise.comm.runtime.channels.ring import RingAddress, RingReader, RingWriter
from rankwise.comm.runtime.platform import Place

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
