"""The test kit's links do what they say. Times have only lower bounds, which load can't break."""

import os
import socket
import time

import psutil
import pytest

from testkit.networks import network

pytestmark = pytest.mark.heavy
PORT = 7000


def family(ip):
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def exchange_datagrams(ip, peer, count):
    """In turn sends `count` numbered datagrams, and lists the numbers that have arrived."""
    with socket.socket(family(ip), socket.SOCK_DGRAM) as ours:
        ours.setsockopt(socket.SOL_SOCKET, 33, 2**24)  # SO_RCVBUFFORCE
        ours.bind((ip, PORT))
        ours.settimeout(0.5)
        yield
        while True:
            for number in range(count):
                ours.sendto(b"%d" % number, (peer, PORT))
            yield
            arrived = []
            with pytest.raises(TimeoutError):  # noqa: PT012
                while True:
                    arrived.append(int(ours.recv(16)))
            yield arrived


def datagram_rounds(net, count):
    """Each round gives what the two hosts have received."""
    ends = [h.drive(exchange_datagrams, h.ip, peer.ip, count) for h, peer in pairs(net)]
    list(map(next, ends))
    while True:
        list(map(next, ends))
        yield list(map(next, ends))


def pairs(net):
    return zip(net.hosts, reversed(net.hosts), strict=True)


@pytest.mark.parametrize(("ipv6", "delay"), [(False, 0), (True, 0.001)])
def test_a_cut_drops_the_direction_that_it_names(ipv6, delay):
    with network(2, ipv6) as net:
        net.shape(delay)
        rounds, sent = datagram_rounds(net, 3), [0, 1, 2]
        for direction, expected in {"in": [sent, []], "out": [[], sent], "both": [[], []]}.items():
            net.cut(net.hosts[1], direction)
            assert next(rounds) == expected
            net.mend(net.hosts[1])
        assert next(rounds) == [sent, sent]


def test_loss_takes_its_share_and_can_be_undone():
    with network(2) as net:
        rounds = datagram_rounds(net, 500)
        net.shape(loss=0.2)
        for arrived in next(rounds):
            assert 350 < len(arrived) < 450  # over five standard deviations
        net.shape()
        assert [sorted(arrived) for arrived in next(rounds)] == [list(range(500))] * 2


@pytest.mark.parametrize("ipv6", [False, True])
def test_one_connection_follows_changes_of_delay_and_rate(ipv6):
    sizes = [1, 4_000_000, 1_000_000, 4_000_000]

    def serve(ip):
        with socket.create_server((ip, PORT), family=family(ip)) as listener:
            yield
            connection, _ = listener.accept()
        for size in sizes:
            connection.sendall(connection.recv(size, socket.MSG_WAITALL))
        yield

    def echo(ip):
        with socket.create_connection((ip, PORT)) as connection:
            for data in map(os.urandom, sizes):
                began = time.monotonic()
                connection.sendall(data)
                assert connection.recv(len(data), socket.MSG_WAITALL) == data
                yield time.monotonic() - began

    with network(2, ipv6) as net:
        next(server := net.hosts[0].drive(serve, net.hosts[0].ip))
        server.resume()
        client = net.hosts[1].drive(echo, net.hosts[0].ip)
        net.shape(delay=0.3)
        assert next(client) >= 0.599
        net.shape(delay=0.001, loss=0.02)
        next(client)
        net.shape(rate=16e6)
        assert next(client) >= 0.98
        net.shape()
        assert "tbf" not in net._switch.run("tc", "qdisc")
        assert not net._switch.run("tc", "filter", "show", "dev", "host-0", "ingress")
        next(client)


def test_a_host_has_only_its_own_cores_and_addresses():
    def describe():
        addresses = psutil.net_if_addrs()["eth0"]
        yield os.sched_getaffinity(0), {each.family for each in addresses}

    with network(1, ipv6=True) as net:
        net.hosts[0].pin(-1)
        cores, families = next(net.hosts[0].drive(describe))
    assert cores == {max(os.sched_getaffinity(0))}
    assert families == {socket.AF_INET6, socket.AF_PACKET}
