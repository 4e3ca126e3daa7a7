"""Where a process runs, and so how it can reach another."""

import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rankwise.comm._errors import RankwiseError
from rankwise.comm._workers import ray_runtime

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


class Place(msgspec.Struct, frozen=True, array_like=True):
    host: str  # processes that agree on this can see each other and share memory
    network: str  # processes that agree on this have one loopback interface
    label: str | None  # Ray's node id or RANKWISE_NODE_ID, which divide a host further
    ip: str  # loopback if no better address is known

    @classmethod
    def here(cls, towards: str | None = None) -> "Place":
        """`towards` is a host that the peers reach too; it picks among this one's addresses."""
        boot = boot_id()
        ray_node_id, ray_ip = ray_runtime.current_node() or (None, None)
        return cls(
            host=f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}-{os.getuid()}",
            network=f"{boot}-{os.stat('/proc/self/ns/net').st_ino}",
            label=os.environ.get("RANKWISE_NODE_ID") or ray_node_id,
            ip=_chosen_address() or ray_ip or (_address_towards(towards) if towards else LOOPBACK),
        )

    @property
    def node_id(self) -> str:
        return self.label or self.host

    def shares_memory_with(self, other: "Place") -> bool:
        divided = self.label and other.label and self.label != other.label
        return self.host == other.host and not divided

    def listen_address(self, peers: Sequence["Place"]) -> str:
        """The narrowest address of this process that all `peers` can connect to."""
        remote = [peer for peer in peers if peer.network != self.network]
        if not remote:
            return LOOPBACK
        if not _is_loopback(self.ip):
            return self.ip
        for peer in remote:
            if not _is_loopback(peer.ip):
                return _address_towards(peer.ip)
        raise RankwiseError(
            "the ranks are on several hosts, and none knows an address beyond loopback; "
            "set GLOO_SOCKET_IFNAME to the interface that joins them"
        )


def boot_id() -> str:
    """Tells machines apart, whatever containers they run."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def _address_towards(host: str) -> str:
    # Connecting a datagram socket sends nothing; it only asks the routing table.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))
        except OSError:
            return LOOPBACK
        return str(probe.getsockname()[0])


def _chosen_address() -> str | None:
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if not interface:
        return None
    if address := _address_of(interface):
        return address
    raise RankwiseError(
        f"GLOO_SOCKET_IFNAME names {interface!r}, which has no IPv4 address here; "
        "pick one that `ip -4 address` lists"
    )


def interface_with(ip: str) -> str | None:
    """None unless this is some interface's first address."""
    return next((name for _, name in socket.if_nameindex() if _address_of(name) == ip), None)


def _address_of(interface: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            return None
    return socket.inet_ntoa(reply[20:24])
