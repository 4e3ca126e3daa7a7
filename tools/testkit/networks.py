"""Several hosts on one machine, each with its own address, name, processes and /dev/shm.

They meet at a bridge in yet another namespace, so nothing touches this machine's interfaces and no
route leads out. No namespace has a name: each lasts while a shell in it reads a pipe from this
process, so the kernel clears everything away however the test ends.
"""

import contextlib
import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import pytest

from rankwise.comm.runtime.failures.failure import Failure

# For a cut, which is stated to show within seconds. This leaves a slow machine room, and is still
# before Ray or any timeout would step in.
NOTICED_SECONDS = 40

_UNSHARE = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
_HOST_SETUP = """
    mount -t tmpfs tmpfs /dev/shm
    echo nameserver 127.0.0.1 >/dev/shm/resolv.conf
    [ ! -e /etc/resolv.conf ] || mount --bind /dev/shm/resolv.conf /etc/resolv.conf
    ip link set lo up
"""
# What is sent to `sink` goes no further.
_SWITCH_SETUP = """
    ip link add switch up type bridge
    ip link add sink up type veth peer name drain
    ip link set drain up
"""
# The bridge must not learn that the hosts are behind the relay, nor send it anything itself.
_RELAY_SETUP = """
    ip link set relay up txqueuelen 10000 master switch
    bridge link set dev relay learning off flood off mcast_flood off
"""
# A host's traffic, as the filters on its port of the switch see it.
_HOOKS = {"both": ("ingress", "egress"), "out": ("ingress",), "in": ("egress",)}
_PRIORITIES = {"sink": 1, "relay": 2}
# `ray start`, less its looks outwards: for a route to a public host, and for cloud metadata.
_RAY = """
import ray._private.node, ray._private.services, ray.scripts.scripts
ray._private.services.node_ip_address_from_perspective = lambda *_: {ip!r}
ray._private.node.Node.start_api_server = lambda *_, **__: None
ray.scripts.scripts.main()
"""


class Host:
    def __init__(self, name, number, setup, owned, ipv6=False):
        self.name, self.mac = name, f"02:00:00:00:00:{number:02x}"
        self.ip = f"fd77::{number}" if ipv6 else f"10.77.0.{number}"
        self._owned, self._pinning = owned, []
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")},
            "TMPDIR": "/dev/shm",
            "RAY_TMPDIR": "/dev/shm",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_worker_prestart": "0",
            "HF_HUB_OFFLINE": "1",
        }
        script = f"{setup}\necho {name} >/proc/sys/kernel/hostname; echo ready; cat"
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self._holder = owned.enter_context(
            subprocess.Popen([*_UNSHARE, "sh", "-ec", script], text=True, **pipes)
        )
        self.pid = self._holder.pid
        if not self._holder.stdout.readline():
            pytest.skip(f"this machine allows no namespaces: {self._holder.stderr.read().strip()}")

    def address(self, port):
        return f"[{self.ip}]:{port}" if ":" in self.ip else f"{self.ip}:{port}"

    def use_congestion_control(self, name):
        """For the connections that are made from now on."""
        self.run("sh", "-c", 'echo "$0" >/proc/sys/net/ipv4/tcp_congestion_control', name)

    def pin(self, *cores):
        """What starts here from now on runs on these cores. 0 is the first that we may use."""
        allowed = sorted(os.sched_getaffinity(0))
        self._pinning = ["taskset", "--cpu-list", ",".join(str(allowed[n]) for n in cores)]

    def start(self, *command, **options):
        """It ends with the host at the latest."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--ipc", "--mount"]
        enter += [f"--pid=/proc/{self.pid}/ns/pid_for_children", f"--wd={os.getcwd()}"]
        options = {"env": self.environment, "stdin": subprocess.DEVNULL} | options
        program = subprocess.Popen([*self._pinning, *enter, *map(str, command)], **options)
        self._owned.callback(program.wait)
        self._owned.callback(self._holder.stdin.close)
        return program

    def kill(self):
        """Ends all of its processes, and with them its link."""
        self._holder.stdin.close()
        self._holder.wait()

    def run(self, *command):
        program = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output, _ = program.communicate(timeout=170)
        assert program.returncode == 0, f"{command} failed on {self.name}: {output}"
        return output

    def drive(self, generator, *args):
        """Runs a generator in a new process here. It goes on to its next `yield` when asked to."""
        ours, theirs = multiprocessing.Pipe()
        self._owned.enter_context(ours)
        with theirs:
            code = f"from {__name__} import _drive; _drive({theirs.fileno()})"
            self.start(sys.executable, "-c", code, pass_fds=[theirs.fileno()])
        ours.send_bytes(cloudpickle.dumps((generator, args)))
        return Driver(ours)


class Driver:
    def __init__(self, connection):
        self._connection = connection

    def resume(self):
        self._connection.send(True)
        return self

    def has_answered(self):
        return self._connection.poll()

    def answer(self):
        value, failure = cloudpickle.loads(self._connection.recv_bytes())
        if failure:
            raise failure.error()
        return value

    def __next__(self):
        return self.resume().answer()


def _drive(descriptor):
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection:
        generator, args = cloudpickle.loads(connection.recv_bytes())
        steps = generator(*args)
        try:
            while connection.recv():
                connection.send_bytes(cloudpickle.dumps((next(steps), None)))
        except BaseException as error:
            connection.send_bytes(cloudpickle.dumps((None, Failure.of(error, "the driver"))))


def timed_failure(function, *args):
    """The error that the call raises, and when. All hosts have this machine's clock."""
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(*args)
    return caught.value, time.monotonic()


@functools.cache
def _build_relay():
    """The folder lasts as long as this process."""
    folder = tempfile.TemporaryDirectory(prefix="rankwise-relay-")
    source = Path(__file__).with_name("relay.c")
    subprocess.run(["cc", "-O2", "-Wall", source, "-o", f"{folder.name}/relay"], check=True)
    return folder


class Network:
    def __init__(self, count, owned, ipv6):
        self._owned, self._relay = owned, None
        self._redirected, self._is_limited = set(), False
        self._switch = Host("switch", 0, _SWITCH_SETUP, owned)
        self.hosts = [Host(f"host-{n}", n + 1, _HOST_SETUP, owned, ipv6) for n in range(count)]
        for host in self.hosts:
            peer = f"peer name eth0 address {host.mac} netns {host.pid}"
            # From outside the switch's PID namespace, where that number means something else.
            link = f"ip link add {host.name} up master switch type veth {peer}"
            subprocess.run(
                ["nsenter", f"--target={self._switch.pid}", "--net", *link.split()], check=True
            )
            address = f"{host.ip}/64 nodad" if ipv6 else f"{host.ip}/24"
            steps = [f"ip address add {address} dev eth0", "ip link set eth0 up"]
            # Or a failing ARP would report a cut, as it does not beyond a router.
            steps += [
                f"ip neighbour add {other.ip} lladdr {other.mac} dev eth0 nud permanent"
                for other in self.hosts
                if other is not host
            ]
            host.run("sh", "-ec", "; ".join(steps))

    def cut(self, host, direction="both"):
        """Its packets vanish, while its interface stays up. Returns when.

        With "in" it hears nothing and is still heard; with "out" it is the other way round.
        """
        for hook in _HOOKS[direction]:
            self._redirect(host, hook, "sink", True)
        return time.monotonic()

    def drop_large_frames(self, host):
        """From now on the host receives only frames of a few hundred bytes."""
        self._tc(f"qdisc replace dev {host.name} root tbf rate 1gbit burst 600 limit 100000")

    def mend(self, host):
        for hook in _HOOKS["both"]:
            self._redirect(host, hook, "sink", False)

    def shape(self, delay=0.0, loss=0.0, rate=None, seed=0):
        """Replaces the earlier shaping of all links, so `shape()` undoes it. Connections stay up.

        `delay` is in seconds, one way. `loss` is the share of frames that vanish, where a frame is
        a burst of up to 64 KiB. `rate` is the bits a second that each host can receive, behind a
        queue of 50 ms.

        To time a delay, connect after it is set: BBR goes by a shorter round trip for 10 s more.
        """
        if delay or loss:
            self._relay = self._relay or self._start_relay()
            print(round(delay * 1e9), loss, seed, file=self._relay.stdin, flush=True)
            assert self._relay.stdout.readline(), "the relay has ended"
        for host in self.hosts:
            self._redirect(host, "ingress", "relay", bool(delay or loss))
            if rate:
                burst = max(round(rate / 8 * 0.005), 4000)
                bucket = f"tbf rate {round(rate)}bit burst {burst} latency 50ms"
                self._tc(f"qdisc replace dev {host.name} root {bucket}")
            elif self._is_limited:
                self._tc(f"qdisc delete dev {host.name} root")
        self._is_limited = bool(rate)

    def _start_relay(self):
        if not os.path.exists("/dev/net/tun"):
            pytest.skip("delay and loss need /dev/net/tun")
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        relay = self._switch.start(f"{_build_relay().name}/relay", "relay", text=True, **pipes)
        self._owned.enter_context(relay)
        assert relay.stdout.readline(), "the relay did not start"
        entries = [f"bridge fdb replace {h.mac} dev {h.name} master static" for h in self.hosts]
        self._switch.run("sh", "-ec", _RELAY_SETUP + "; ".join(entries))
        return relay

    def _redirect(self, host, hook, device, is_wanted):
        """Begins or ends sending all that passes a hook of the host's port to `device`."""
        if is_wanted == ((key := (host, hook, device)) in self._redirected):
            return
        where = f"dev {host.name} {hook} priority {_PRIORITIES[device]}"
        if is_wanted:
            self._tc(f"qdisc replace dev {host.name} clsact")
            action = f"action mirred egress redirect dev {device}"
            self._tc(f"filter add {where} u32 match u32 0 0 {action}")
        else:
            self._tc(f"filter delete {where}")
        self._redirected ^= {key}

    def _tc(self, command):
        self._switch.run("tc", *command.split())

    def start_ray(self, *cpus):
        """A node on each host, with these CPUs and the label `host`. The first is the head."""
        address = self.hosts[0].address(6379)
        for host, count in zip(self.hosts, cpus, strict=False):
            role = "--head --include-dashboard=false" if host is self.hosts[0] else ""
            flags = (
                f"{role or f'--address={address}'} --node-ip-address={host.ip} --num-cpus={count} "
                f"--labels=host={host.name} --object-store-memory={100 * 2**20}"
            )
            command = [sys.executable, "-c", _RAY.format(ip=host.ip), "start", *flags.split()]
            assert host.start(*command, stdout=subprocess.DEVNULL).wait() == 0
            host.environment["RAY_ADDRESS"] = address


@contextlib.contextmanager
def network(count, ipv6=False):
    """With `ipv6`, only loopback has IPv4. Skips the test on a machine that can't do it."""
    if missing := [tool for tool in ("ip", "tc", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}, from iproute2 and util-linux")
    with contextlib.ExitStack() as owned:
        yield Network(count, owned, ipv6)
