"""Serving beside llama.cpp and transformers, taking turns on the same cores."""

import argparse
import compileall
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from serve_contenders import (
    CACHE,
    ENGINE_OPTIONS,
    LlamaCpp,
    Rankwise,
    Transformers,
    batch_through_http,
    bytes_per_token,
    gguf_of,
)

from benchkit import PLAIN_FLAGS, against, describe_machine, print_table
from rankwise.comm.runtime.platform.cores import usable_cores
from rankwise.serve import LLM
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._models.spec import ModelSpec
from testkit.models import SMOL
from testkit.processes import cpu_share
from testkit.servers import rankwise, serving

ON_CPU = ["--device", "cpu"]
SERVER_FLAGS = [
    *ON_CPU,
    "--dtype",
    "float16",
    "--no-enable-prefix-caching",
    "--max-model-len",
    4096,
]
# Each kind of work: its title, the contenders' method with its arguments, and the least ratio to
# llama.cpp.
WORK = {
    "decode": ("Decode, one stream", "decode", [1], 1.2),
    "prefill-256": ("Prefill of 256", "prefill", [256], 1.0),
    "prefill-2048": ("Prefill of 2,048", "prefill", [2048], 1.0),
    "decode-2048": ("Decode at 2,048 of context", "decode", [2048], 1.0),
    "batch": ("16 requests, 128 in and 64 out", "batch", [], 1.2),
}
PARTS = [*WORK, "tp", "pp", "start", "idle", "checkout"]

Rates = dict[str, float]


def take_turns(contenders: dict[str, Callable[[], float]], rounds: int) -> Rates:
    results = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in results) for name in contenders}


def random_llama() -> Path:
    """1.07 billion weights, with a tokenizer that llama.cpp's converter knows."""
    folder = CACHE / "random-1b"
    if not folder.exists():
        config = transformers.LlamaConfig(
            vocab_size=49152,
            hidden_size=2048,
            intermediate_size=5632,
            num_hidden_layers=22,
            num_attention_heads=32,
            num_key_value_heads=4,
            max_position_embeddings=4096,
            tie_word_embeddings=True,
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


def probe(threads: int = 0) -> list[float]:
    """The three figures of `serve_limits.c`, by default on all cores."""
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("serve_limits.c"), Path(scratch, "limits")
        subprocess.run(
            ["cc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True
        )
        environment = os.environ | {"OMP_NUM_THREADS": str(threads or usable_cores())}
        return list(map(float, subprocess.check_output([program], env=environment).split()))


def share_of_limit(spec: ModelSpec, work: str, rate: float, limits: tuple[float, float]) -> str:
    """Decoding is bound by memory, and the rest by arithmetic."""
    _, method, arguments, _ = WORK[work]
    if method == "decode":
        return f"{bytes_per_token(spec, arguments[0]) * rate / limits[0]:.0%} of bandwidth"
    layers, head = sum(map(spec.weights_of, range(spec.layers))), spec.vocab_size * spec.hidden_size
    per_position = 2 * spec.layers * spec.head_size
    if method == "prefill":
        products = layers + per_position * spec.heads * arguments[0] / 2
    else:  # three tokens go through the layers for each that comes out
        products = 3 * (layers + per_position * spec.heads * 96) + head
    return f"{2 * products * rate / limits[1]:.0%} of FMA rate"


def compare(
    work: str,
    ours: Callable[[], float],
    peers: dict[str, object],
    rounds: int,
    **others: Callable[[], float],
) -> Rates:
    _, method, arguments, _ = WORK[work]
    if work in ("decode", "prefill-256"):  # under a second, and so at the mercy of noise
        rounds *= 3
    contenders = {"Rankwise": ours}
    for name, peer in peers.items():
        contenders[name] = run = functools.partial(getattr(peer, method), *arguments)
        if isinstance(peer, LlamaCpp):  # with flash attention on or off, whichever is faster
            if rounds == 1:  # the trial's better run counts, which saves minutes
                run = functools.cache(run)
            contenders[name] = functools.partial(run, max(("on", "off"), key=run))
    return take_turns(contenders | others, rounds)


def print_comparisons(
    results: dict[str, Rates], spec: ModelSpec, limits: tuple[float, float]
) -> None:
    rows = []
    for work, rates in results.items():
        title, *_, target = WORK[work]
        least = {"llama.cpp": target, "transformers": 3 if work == "decode" else None}
        (_, ours), *peers = rates.items()
        ratios = [against(ours / rate, least=least[name]) for name, rate in peers]
        rows.append([title, *map(against, rates.values()), *ratios])
        rows[-1].append(share_of_limit(spec, work, ours, limits))
    header = ["Work", *rates, *(f"Ratio to {name}" for name, _ in peers), "Rankwise reaches"]
    print_table("Tokens a second; for the 16 requests, output tokens through HTTP", header, rows)
    print(f"\nThe cores read {limits[0] / 1e9:.1f} GB/s and compute {limits[1] / 1e9:.0f} GFLOP/s.")


def plot(results: dict[str, Rates], path: Path) -> None:
    from matplotlib import pyplot

    figure, _ = pyplot.subplots(
        1, len(results), figsize=(2.3 * len(results), 3), layout="constrained"
    )
    for panel, (work, rates) in zip(figure.axes, results.items(), strict=True):
        bars = panel.bar(list(rates), list(rates.values()), color=["C0", "0.55", "0.75"])
        panel.bar_label(bars, fmt="%.0f")
        panel.set_title(WORK[work][0], fontsize=9)
        panel.tick_params(axis="x", labelsize=7.5)
        panel.margins(y=0.12)
    figure.axes[0].set_ylabel("tokens a second")
    pyplot.rcParams["svg.fonttype"] = "none"
    figure.savefig(path, metadata={"Date": None})


def split_ratio(model: Path, whole: Rankwise, part: str, rounds: int) -> list[str]:
    size, least = {"tp": ("tensor_parallel_size", 0.85), "pp": ("pipeline_parallel_size", 0.8)}[
        part
    ]
    with LLM(model, **ENGINE_OPTIONS, **{size: 2}) as llm:
        engines = {"split": Rankwise(llm), "whole": whole}
        runs = {
            name: functools.partial(engine.decode, 1) if part == "tp" else engine.batch
            for name, engine in engines.items()
        }
        rates = take_turns(runs, rounds)
    title = (
        f"{part} 2 against one rank, {'decode' if part == 'tp' else '16 requests'}: tokens a second"
    )
    return [
        title,
        *map(against, rates.values()),
        against(rates["split"] / rates["whole"], least=least),
    ]


def close_ratio(
    title: str, runs: list[Callable[[], float]], rounds: int, least: float
) -> list[str]:
    """The machine drifts by more than the margin, so each ratio is of four runs, in ABBA order."""
    for run in runs:
        run()
    quads = [[runs[side]() for side in (0, 1, 1, 0)] for _ in range(rounds)]
    rates = [(a + d) / 2 for a, _, _, d in quads], [(b + c) / 2 for _, b, c, _ in quads]
    ratio = statistics.median(a / b for a, b in zip(*rates, strict=True))
    return [title, *(against(statistics.median(x)) for x in rates), against(ratio, least=least)]


def checkout_ratios(model: Path, checkout: Path, rounds: int) -> list[list[str]]:
    """The other checkout's interpreter runs this one's launcher script, and so its own packages.

    It may be older than `--speculative-config`, and is then given no such flag."""
    knows_flag = any(checkout.glob("packages/**/_speculative_config.py"))
    flags = SERVER_FLAGS + (PLAIN_FLAGS if knows_flag else [])
    works = {"16 requests": ((), rounds, 0.97), "One stream": ([[1]], 3 * rounds, 0.99)}
    with (
        serving(model, *SERVER_FLAGS, *PLAIN_FLAGS) as ours,
        serving(model, *flags, prefix=[checkout / ".venv/bin/python"]) as theirs,
    ):
        return [
            close_ratio(
                f"{name} through HTTP, against another checkout: tokens a second",
                [functools.partial(batch_through_http, x.url, prompts) for x in (ours, theirs)],
                *rest,
            )
            for name, (prompts, *rest) in works.items()
        ]


def start_ratios(model: Path, rounds: int) -> list[list[str]]:
    def generate() -> float:
        start = time.perf_counter()
        with rankwise("generate", model, "Hello", "--temperature", 0, *ON_CPU) as command:
            assert command.program.stdout.read(1), command.log
            return time.perf_counter() - start

    def serve() -> float:
        start = time.perf_counter()
        with serving(model, *ON_CPU) as server:
            server.post("/v1/completions", {"prompt": "Hello", "max_tokens": 1}).raise_for_status()
            return time.perf_counter() - start

    def bare() -> float:
        start = time.perf_counter()
        script = "import os, torch; from transformers import AutoTokenizer; os._exit(0)"
        subprocess.run([sys.executable, "-c", script], check=True)
        return time.perf_counter() - start

    # As pip does for all but an editable install.
    compileall.compile_dir(Path(__file__).parents[2] / "packages", quiet=1)
    *ours, (_, imports) = take_turns(
        {"generate": generate, "serve": serve, "": bare}, rounds
    ).items()
    return [
        [
            f"`{name}` to first token, against a bare import: seconds",
            against(seconds),
            against(imports),
            against(seconds / imports, most=3),
        ]
        for name, seconds in ours
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="a folder, a hub name, or random-1b")
    parser.add_argument("--llama-cpp", type=Path, help="its sources, built natively in build/")
    parser.add_argument("--checkout", type=Path, help="another one of Rankwise, with its .venv")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    model = random_llama() if options.model == "random-1b" else ModelSource(options.model).folder()
    print(f"{options.model} on {describe_machine()}; medians of {options.rounds} rounds")

    peers: dict[str, object] = {}
    if options.llama_cpp:
        gguf = gguf_of(options.llama_cpp, model, "f16")
        peers["llama.cpp"] = LlamaCpp(options.llama_cpp, gguf, usable_cores())
    if not options.no_transformers and WORK.keys() & options.only:
        peers["transformers"] = Transformers(model)
    with contextlib.ExitStack() as running:
        ours = Rankwise(running.enter_context(LLM(model, **ENGINE_OPTIONS)))
        if {"batch", "idle"} & set(options.only):
            server = running.enter_context(serving(model, *SERVER_FLAGS, *PLAIN_FLAGS))
            server.complete("Hello")
        results, limits = {}, (0.0, 0.0)
        for work in (work for work in WORK if work in options.only):
            run = functools.partial(getattr(ours, WORK[work][1]), *WORK[work][2])
            if work == "batch":
                run = functools.partial(batch_through_http, server.url)
            results[work] = compare(work, run, peers, options.rounds)
            limits = tuple(map(max, limits, probe()))  # the best seen, on a noisy machine
        if results:
            print_comparisons(results, read_model(ModelSource(str(model)), False)[0].spec, limits)
        rows = [
            split_ratio(model, ours, p, options.rounds) for p in ("tp", "pp") if p in options.only
        ]
        if "idle" in options.only:
            busiest = 100 * cpu_share([process.pid for process in server.processes()], seconds=5)
            rows.append(
                ["An idle server's busiest process: % of a core", against(busiest, most=2), "", ""]
            )
    if options.checkout and "checkout" in options.only:
        rows += checkout_ratios(model, options.checkout, options.rounds)
    if "start" in options.only:
        rows += start_ratios(model, options.rounds)
    if rows:
        print_table("Layouts and overheads", ["Measure", "Rankwise", "Baseline", "Ratio"], rows)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
