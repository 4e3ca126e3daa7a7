"""Serving across two hosts: network namespaces that have one core each. It needs root.

The frontend and the engine share the first host's core, as llama.cpp's client does.
"""

import argparse
import collections
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from serve import probe, take_turns
from serve_contenders import ENGINE_OPTIONS, Rankwise, gguf_of

from benchkit import against, describe_machine, print_table
from rankwise.serve import LLM
from rankwise.serve._models.loaders.gguf import source_of
from testkit.networks import Network, network
from testkit.processes import eventually

OPTIONS = ENGINE_OPTIONS | {"max_model_len": 512}
LAYOUTS = {
    "One host": {"distributed_executor_backend": "mp"},
    "`-tp 2`": {"tensor_parallel_size": 2},
    "`-pp 2`": {"pipeline_parallel_size": 2},
}
ONE, TP, PP = LAYOUTS
THREADS = "One process on both cores"
# Seconds of delay each way, and bits a second.
LINKS = {
    "No delay": {},
    "0.1 ms": {"delay": 1e-4},
    "1 ms": {"delay": 1e-3},
    "10 ms": {"delay": 1e-2},
    "0.1 ms, 1 Gbit/s": {"delay": 1e-4, "rate": 1e9},
}
DECODED, BRIEFLY_DECODED, BATCH, PROMPT = 32, 6, 16, 128
RPC_PORT = 50052
# What comes before llama-bench, and its flags. RPC servers can't split by row. Split by tensor, the
# client spins on the first server's core, so it is also tried at the lowest priority.
RPC_SETTINGS = {
    "layer": ("", "-sm layer -fa off"),
    "layer-flash": ("", "-sm layer -fa on"),
    "tensor": ("", "-sm tensor -fa on"),
    "tensor-idle-client": ("chrt --idle 0", "-sm tensor -fa on"),
}

Work = Callable[[Rankwise], object]


def start_layouts(
    net: Network, model: Path, names: list[str], work: Work, decoded: int
) -> dict[str, Callable[[], object]]:
    """For each layout, a call that does the work once more."""

    def repeat(layout: dict[str, object]) -> Iterator[object]:
        with LLM(model, **OPTIONS | layout) as llm:
            ours = Rankwise(llm, decoded)
            workers = llm._service.engine_client.engine.executor.group.workers
            yield [worker.place.host for worker in workers]
            yield from map(work, itertools.repeat(ours))

    drivers = {name: net.hosts[0].drive(repeat, LAYOUTS[name]).resume() for name in names}
    for driver in drivers.values():
        hosts = driver.answer()
        assert len(set(hosts)) == len(hosts), "two workers share a host"
    return {name: functools.partial(next, driver) for name, driver in drivers.items()}


class LlamaCppRpc:
    """`llama-bench` on the first host, and an RPC server with one thread on each."""

    def __init__(self, net: Network, checkout: Path, gguf: Path) -> None:
        self._client, programs = net.hosts[0], checkout.resolve() / "build/bin"
        for host in net.hosts:
            server = [programs / "ggml-rpc-server", "-H", host.ip, "-p", RPC_PORT, "-t", 1]
            host.start(*server, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            eventually(lambda host=host: f":{RPC_PORT}" in host.run("ss", "-ltn"))
        servers = ",".join(host.address(RPC_PORT) for host in net.hosts)
        self._command = [programs / "llama-bench", "--rpc", servers, "-m", gguf, "-ts", "1/1"]
        self._command += ["-ngl", 999, "-t", 1, "-r", 1, "-p", 0, "-n", DECODED, "-o", "jsonl"]

    def decode(self, setting: str) -> float:
        prefix, flags = RPC_SETTINGS[setting]
        lines = self._client.run(*prefix.split(), *self._command, *flags.split()).splitlines()
        return float(json.loads(next(line for line in lines if line.startswith("{")))["avg_ts"])


def against_peers(net: Network, options: argparse.Namespace, gguf: Path) -> None:
    peer = LlamaCppRpc(net, options.llama_cpp, gguf)
    best, *others = options.rpc_settings
    if others:
        trials = {setting: peer.decode(setting) for setting in options.rpc_settings}
        rows = [[setting, against(rate)] for setting, rate in trials.items()]
        print_table("llama.cpp's settings, one trial each", ["Setting", "Tokens a second"], rows)
        best = max(trials, key=trials.get)
    contenders = start_layouts(net, gguf, [ONE, TP], lambda ours: ours.decode(1), DECODED)
    theirs = f"llama.cpp's RPC servers ({best})"
    contenders[theirs] = lambda: peer.decode(best)
    for cores in (1, 2):
        contenders[f"probe {cores}"] = lambda cores=cores: probe(cores)[2]
    with LLM(gguf, **OPTIONS | LAYOUTS[ONE]) as llm:  # the most that a split can get from the cores
        contenders[THREADS] = functools.partial(Rankwise(llm, DECODED).decode, 1)
        rates = take_turns(contenders, options.rounds)
    rows = [
        [name, *map(against, (rates[TP], rates[name])), against(rates[TP] / rates[name], least=x)]
        for name, x in {ONE: 1.6, theirs: 1.5, THREADS: None}.items()
    ]
    print_table("Decode, in tokens a second", ["Baseline", TP, "Baseline", "Ratio"], rows)
    size = gguf.stat().st_size
    rows = [
        [str(cores), *(against(x / 1e9) for x in (size * rates[name], rates[f"probe {cores}"]))]
        for cores, name in enumerate((ONE, TP), start=1)
    ]
    print_table("Reading memory, in GB/s", ["Cores", "Rankwise's decoding", "A bare loop"], rows)


def three_figures(ours: Rankwise) -> tuple[float, float, float]:
    return ours.decode(1), ours.decode_together(BATCH), PROMPT / ours.prefill(PROMPT)


def across_links(net: Network, options: argparse.Namespace, gguf: Path) -> None:
    layouts = start_layouts(net, gguf, list(LAYOUTS), three_figures, BRIEFLY_DECODED)
    results = collections.defaultdict(list)
    for _ in range(options.rounds):
        results[ONE].append(layouts[ONE]())
        for link, shape in LINKS.items():
            net.shape(**shape)
            for name in (TP, PP):
                results[link, name].append(layouts[name]())

    def medians(key: object) -> list[str]:
        return [against(statistics.median(each)) for each in zip(*results[key], strict=True)]

    titles = ["One stream", f"{BATCH} streams", "First token"]
    header = [f"{title}, {name}" for title in titles for name in (TP, PP)]
    pairs = {link: ((link, TP), (link, PP)) for link in LINKS} | {f"({ONE})": (ONE, ONE)}
    rows = [
        [link, *itertools.chain(*zip(*map(medians, keys), strict=True))]
        for link, keys in pairs.items()
    ]
    title = f"Tokens a second, and seconds to the first token after {PROMPT}"
    print_table(title, ["Link", *header], rows)


def main() -> None:
    parts = {"peers": against_peers, "links": across_links}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--type", default="f16", help="of the GGUF file that all contenders read")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="built with RPC in build/")
    parser.add_argument("--rpc-settings", nargs="+", choices=RPC_SETTINGS, default=[*RPC_SETTINGS])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    gguf = gguf_of(options.llama_cpp, source_of(options.model).folder(), options.type)
    print(f"{options.model} on {describe_machine()}; medians of {options.rounds} rounds")
    for part in options.only:
        with network(2) as net:
            for core, host in enumerate(net.hosts):
                host.pin(core)
                host.environment["PYTHONPATH"] = os.pathsep.join(sys.path)
            net.start_ray(1, 1)
            parts[part](net, options, gguf)


if __name__ == "__main__":
    main()
