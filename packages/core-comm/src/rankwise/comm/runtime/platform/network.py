"""Where a process runs, and so how it can reach another."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec
import psutil

from rankwise.comm._errors import RankwiseError
from rankwise.comm.runtime.platform import ray_context

LOOPBACK = "127.0.0.1"


class Place(msgspec.Struct, frozen=True, array_like=True):
    host: str  # equal for processes that can see each other and share memory
    network: str  # equal for processes that share a loopback interface
    label: str | None  # Ray's node id or RANKWISE_NODE_ID, which divide a host further
    ip: str  # loopback if no better address is known

    @classmethod
    def here(cls, towards: str | None = None) -> "Place":
        """`towards` is a host that the peers also reach; the route to it picks our address."""
        boot = boot_id()
        ray_node_id, ray_ip = ray_context.current_node() or (None, None)
        return cls(
            host=f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}-{os.getuid()}",
            network=f"{boot}-{os.stat('/proc/self/ns/net').st_ino}",
            label=os.environ.get("RANKWISE_NODE_ID") or ray_node_id,
            ip=_chosen_address(prefers_ipv6=":" in (ray_ip or towards or ""))
            or ray_ip
            or (_address_towards(towards) if towards else LOOPBACK),
        )

    @property
    def node_id(self) -> str:
        return self.label or self.host

    def shares_memory_with(self, other: "Place") -> bool:
        divided = self.label and other.label and self.label != other.label
        return self.host == other.host and not divided

    def listen_address(self, peers: Sequence["Place"]) -> str:
        """Loopback if all `peers` share it, or else our address on the network that joins them."""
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
    """Identifies the machine: all of its containers have the same id."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def address_family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def join_host_port(host: str, port: int | str) -> str:
    """As a URL has them, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> list[str]:
    """A name's addresses, IPv4 first, so that all ranks with both families pick the same."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted((_unmapped(str(address[0])) for *_, address in found), key=address_family)


def _unmapped(ip: str) -> str:
    return ip.removeprefix("::ffff:") if "." in ip else ip


def _address_towards(host: str) -> str:
    with contextlib.suppress(OSError):
        for ip in resolve(host):
            # Connecting a datagram socket sends nothing; it only asks the routing table.
            with (
                contextlib.suppress(OSError),
                socket.socket(address_family(ip), socket.SOCK_DGRAM) as probe,
            ):
                probe.connect((ip, 9))
                return str(probe.getsockname()[0])
    return LOOPBACK


def _chosen_address(prefers_ipv6: bool) -> str | None:
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if not interface:
        return None
    if addresses := _interfaces().get(interface):
        return addresses[-1 if prefers_ipv6 else 0]
    raise RankwiseError(
        f"GLOO_SOCKET_IFNAME names {interface!r}, which has no IPv4 address here, nor an IPv6 one "
        "that is more than link-local; pick one that `ip address` lists"
    )


def interface_with(ip: str) -> str | None:
    """The interface whose first address of that family is `ip`, if there is one."""
    return next((name for name, firsts in _interfaces().items() if ip in firsts), None)


def _interfaces() -> dict[str, list[str]]:
    """Each interface's first IPv4 address and then its first IPv6 one, of those that it has."""
    interfaces = {}
    for name, found in psutil.net_if_addrs().items():
        # A link-local address ends in this host's name for the link, which is no use to a peer.
        firsts = {each.family: each.address for each in reversed(found) if "%" not in each.address}
        interfaces[name] = [firsts[f] for f in (socket.AF_INET, socket.AF_INET6) if f in firsts]
    return interfaces
