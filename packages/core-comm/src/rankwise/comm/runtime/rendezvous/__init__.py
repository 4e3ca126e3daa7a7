"""How processes first find each other: through a torch Store."""

from rankwise.comm.runtime.rendezvous.handshake import LostRanks, Member, Rendezvous
from rankwise.comm.runtime.rendezvous.server import RendezvousInfo, RendezvousServer
from rankwise.comm.runtime.rendezvous.stores import (
    as_timedelta,
    call_store,
    forget_stores,
    host_store,
    store_from_environment,
    store_host,
)
