"""How processes first find each other: through a torch Store."""

from .handshake import LostRanks, Member, Rendezvous
from .server import RendezvousInfo, RendezvousServer
from .stores import (
    as_timedelta,
    call_store,
    forget_stores,
    host_store,
    store_from_environment,
    store_host,
)
