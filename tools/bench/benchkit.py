"""What the benchmarks share: interleaved timing, and tables of ratios against targets."""

import json
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

from rankwise.comm.runtime.platform.cores import usable_cores

Call = Callable[[], object]
# Serving with no speculation, as the peers do.
PLAIN = {"method": "none"}
PLAIN_FLAGS = ["--speculative-config", json.dumps(PLAIN)]


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.machine()
    return f"{usable_cores()} cores of {cpu}, torch {torch.__version__}"


def seconds_per_call(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def race(
    contenders: Mapping[str, Call],
    rounds: int = 9,
    seconds: float = 0.05,
    agree: Callable[[int], int] = int,
) -> dict[str, float]:
    """Each contender's median time. They take turns of about `seconds`, so noise hits all alike.

    Where several processes race together, `agree` gives them all one count and lines them up.
    """
    repeats = {}
    for name, call in contenders.items():
        seconds_per_call(call, 3)
        repeats[name] = agree(max(2, round(seconds / seconds_per_call(call, 10))))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            agree(0)  # MPI may still owe a peer bytes, which it sends only inside its own calls
            call()
            times[name].append(seconds_per_call(call, agree(repeats[name])))
    return {name: statistics.median(each) for name, each in times.items()}


def micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}" if seconds < 1e-4 else f"{seconds * 1e6:,.0f}"


def against(value: float, *, least: float | None = None, most: float | None = None) -> str:
    """A figure with its target, if it has one."""
    text = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    if least is not None:
        return f"{text} (≥ {least:g}{'' if value >= least else ', MISSED'})"
    if most is not None:
        return f"{text} (≤ {most:g}{'' if value <= most else ', MISSED'})"
    return text


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    """In Markdown, as the docs hold it."""
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    print(f"\n{title}\n", *lines, sep="\n", flush=True)
