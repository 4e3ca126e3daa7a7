"""Several hosts on one machine, each with its own address, name, processes and /dev/shm.

They meet at a bridge in yet another namespace, so nothing touches this machine's interfaces and no
route leads out. No namespace has a name: each lasts while a shell in it reads a pipe from this
process, so the kernel clears everything away however the test ends.
"""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from multiprocessing.connection import Connection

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
_SWITCH_SETUP = "ip link add switch up type bridge; ip link add probe type veth"
# `ray start`, less its looks outwards: for a route to a public host, and for cloud metadata.
_RAY = """
import ray._private.node, ray._private.services, ray.scripts.scripts
ray._private.services.node_ip_address_from_perspective = lambda *_: {ip!r}
ray._private.node.Node.start_api_server = lambda *_, **__: None
ray.scripts.scripts.main()
"""


class Host:
    def __init__(self, name, number, setup, owned):
        self.name, self.ip, self.mac = name, f"10.77.0.{number}", f"02:00:00:00:00:{number:02x}"
        self._owned = owned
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

    def start(self, *command, **options):
        """It ends with the host at the latest."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--ipc", "--mount"]
        enter += [f"--pid=/proc/{self.pid}/ns/pid_for_children", f"--wd={os.getcwd()}"]
        program = subprocess.Popen(
            [*enter, *map(str, command)], env=self.environment, stdin=subprocess.DEVNULL, **options
        )
        self._owned.callback(program.wait)
        self._owned.callback(self._holder.stdin.close)
        return program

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


class Network:
    def __init__(self, count, owned):
        self._switch = Host("switch", 0, _SWITCH_SETUP, owned)
        self.hosts = [Host(f"host-{n}", n + 1, _HOST_SETUP, owned) for n in range(count)]
        for host in self.hosts:
            peer = f"peer name eth0 address {host.mac} netns {host.pid}"
            # From outside the switch's PID namespace, where that number means something else.
            link = f"ip link add {host.name} up master switch type veth {peer}"
            subprocess.run(
                ["nsenter", f"--target={self._switch.pid}", "--net", *link.split()], check=True
            )
            steps = [f"ip address add {host.ip}/24 dev eth0", "ip link set eth0 up"]
            # Or a failing ARP would report a cut, as it does not beyond a router.
            steps += [
                f"ip neighbour add {other.ip} lladdr {other.mac} dev eth0 nud permanent"
                for other in self.hosts
                if other is not host
            ]
            host.run("sh", "-ec", "; ".join(steps))

    def cut(self, host):
        """Its packets vanish both ways, while its interface stays up. Returns when."""
        self._switch.run("ip", "link", "set", host.name, "nomaster")
        return time.monotonic()

    def mend(self, host):
        self._switch.run("ip", "link", "set", host.name, "master", "switch")

    def start_ray(self, *cpus):
        """A node on each host, with these CPUs and the label `host`. The first is the head."""
        address = f"{self.hosts[0].ip}:6379"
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
def network(count):
    """Skips the test, with the reason, on a machine that can't do it."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}, from iproute2 and util-linux")
    with contextlib.ExitStack() as owned:
        yield Network(count, owned)
