"""Collectives between hosts, beside Gloo and Open MPI on the same TCP, in the very same processes.

The hosts are network namespaces. Needs root, and Open MPI 5's `mpirun` on PATH.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import collectives
from benchkit import describe_machine, print_table
from collectives import HEADER, OTHERS, SIZES, Case, Times, mpirun, row, size_name
from testkit.networks import network

# The most of MPI's time, for the all-reduce on two hosts.
TARGETS = dict(zip(SIZES, [1.0, 1.0, 1.0, 0.8], strict=True))
# In place of ssh: each host has a shell that runs what is written to its pipe.
_AGENT = '#!/bin/sh\npipe="$(dirname "$0")/$1"; shift; echo "$@" >"$pipe"\n'


def measure(count: int, cases: list[Case], congestion_control: str | None) -> Times:
    with tempfile.TemporaryDirectory() as folder, network(count) as net:
        (agent := Path(folder, "agent")).write_text(_AGENT)
        agent.chmod(0o700)
        for host in net.hosts:
            host.environment["GLOO_SOCKET_IFNAME"] = "eth0"
            if congestion_control:
                host.use_congestion_control(congestion_control)
        for host in net.hosts[1:]:
            os.mkfifo(pipe := Path(folder, host.ip))
            host.start("sh", "-c", 'sh <"$0"', pipe)
        command = mpirun(count, ",".join(host.ip for host in net.hosts), "tcp")
        command += ["--mca", "btl_tcp_if_include", "eth0", "--prtemca", "plm_ssh_agent", str(agent)]
        command += ["--prtemca", "plm_ssh_no_tree_spawn", "1"]
        command += [sys.executable, collectives.__file__, "--as-rank", folder, json.dumps(cases)]
        assert net.hosts[0].start(*command).wait() == 0
        return dict(zip(cases, json.loads(Path(folder, "times").read_text()), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--congestion-control", help="such as reno; by default the machine's")
    choice = parser.parse_args().congestion_control
    print(describe_machine())
    sums = [("allreduce", size) for size in SIZES]
    others = [(operation, size) for operation in OTHERS for size in SIZES[::2]]
    two, four = measure(2, sums + others, choice), measure(4, sums, choice)
    print_table(
        "All-reduce of float32",
        ["Hosts", "Size", *HEADER],
        [["2", size_name(s), *row(two["allreduce", s], None, TARGETS[s])] for s in SIZES]
        + [["4", size_name(s), *row(four["allreduce", s], None, None)] for s in SIZES],
    )
    print_table(
        "Other operations, on 2 hosts",
        ["Operation", "Size", *HEADER],
        [[name, size_name(size), *row(two[name, size], None, None)] for name, size in others],
    )


if __name__ == "__main__":
    main()
