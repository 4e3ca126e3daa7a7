"""On GPUs: serving beside transformers and vLLM, and the all-reduce beside torch's NCCL backend.

The model has Llama 3 8B's shape, or on a small GPU Llama 3.2 1B's, and made-up weights, so nothing
is downloaded. The engines have the GPU one after another.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from serve_contenders import DECODED, Rankwise, Transformers, batch_prompts, bytes_per_token

from benchkit import PLAIN, against, micro, print_table, race
from rankwise import comm
from rankwise.comm.runtime.threads import gather
from rankwise.serve import LLM
from rankwise.serve._models.loaders.config import read_config
from rankwise.serve._models.loaders.source import ModelSource
from testkit.models import random_tokens, tiny_checkpoint

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LEAST_SHARE = 70  # percent of the bandwidth, for one stream
MAX_LENGTH = 4096
CALLS_PER_WAIT = 20


class Scale(NamedTuple):
    device: str
    dtype: str
    shape: tuple[int, ...]  # layers, hidden size, MLP size, heads, KV heads, vocabulary
    long_prompt: int
    read_bytes: int
    allreduce_bytes: list[int]
    decoded: int = DECODED  # by Rankwise; the interpreter would take minutes for that many


REAL = Scale(
    "cuda",
    "bfloat16",
    (32, 4096, 14336, 32, 8, 128256),
    2048,
    4 * GIB,
    [8 * KIB, 256 * KIB, 16 * MIB, 256 * MIB],
)
SMALL = REAL._replace(shape=(16, 2048, 8192, 32, 8, 128256), read_bytes=GIB)
LEAST_BYTES_FOR_REAL = 22 * GIB
REHEARSAL = Scale("cpu", "float16", (1, 32, 64, 2, 1, 301), 70, MIB, [8 * KIB], decoded=2)

# By title: the contenders' method, and its arguments.
Work = dict[str, tuple[str, list[int]]]


def work_at(scale: Scale) -> Work:
    long = scale.long_prompt
    return {
        "Decode, one stream": ("decode", [1]),
        f"Decode at {long:,} of context": ("decode", [long]),
        f"Prefill of {long:,}": ("prefill", [long]),
        "16 requests, 128 in and 64 out": ("batch", []),
    }


def write_model(folder: Path, scale: Scale) -> None:
    names = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
    sizes = dict(zip([*names, "num_key_value_heads", "vocab_size"], scale.shape, strict=True))
    transformers.LlamaConfig(
        **sizes,
        architectures=["LlamaForCausalLM"],
        max_position_embeddings=MAX_LENGTH,
        dtype=scale.dtype,
    ).save_pretrained(folder)
    for path in tiny_checkpoint("llama").glob("tokenizer*"):
        shutil.copy(path, folder)


def rates(engine: object, work: Work, rounds: int) -> dict[str, float]:
    """Medians, after a round to warm up."""
    runs = {
        title: functools.partial(getattr(engine, m), *args) for title, (m, args) in work.items()
    }
    return {
        title: statistics.median([run() for _ in range(1 + rounds)][1:])
        for title, run in runs.items()
    }


def workers(count: int, scale: Scale) -> comm.WorkerGroup:
    resources = {"GPU": 1} if scale.device == "cuda" else None
    return comm.WorkerGroup(count, launcher="mp", resources_per_worker=resources)


def in_own_process(scale: Scale, function: Callable[..., Any], *args: object) -> Any:
    """So that the GPU is empty again afterwards."""
    with workers(1, scale) as group:
        return group.execute(function, scale, *args)[0]


def waited_for(call: Callable[[], object], scale: Scale) -> Callable[[], None]:
    def run() -> None:
        for _ in range(CALLS_PER_WAIT):
            call()
        torch.get_device_module(scale.device).synchronize()

    return run


def card_bytes(_: Scale) -> int:
    return torch.cuda.mem_get_info()[1]


def describe_gpu(scale: Scale) -> tuple[str, float]:
    """Its name, and the most bytes a second that a sum or a copy moves."""
    memory = torch.ones(scale.read_bytes // 4, device=scale.device)
    calls = {"sum": memory.sum, "copy": functools.partial(torch.Tensor.copy_, *memory.chunk(2))}
    seconds = race({name: waited_for(call, scale) for name, call in calls.items()})
    name = torch.cuda.get_device_name() if scale.device == "cuda" else "no GPU"
    return name, memory.nbytes * CALLS_PER_WAIT / min(seconds.values())


class MadeUpTransformers(Transformers):
    def __init__(self, folder: Path, scale: Scale) -> None:
        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device(scale.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype)
        self._for_decode = self._for_prefill = model.eval()


def transformers_rates(scale: Scale, folder: Path, rounds: int) -> dict[str, float]:
    return rates(MadeUpTransformers(folder, scale), work_at(scale), rounds)


def vllm_rates(python: str, scale: Scale, folder: Path, rounds: int) -> dict[str, float]:
    work = {
        title: (method, [random_tokens(*args)] if args else batch_prompts())
        for title, (method, args) in work_at(scale).items()
    }
    task = folder / "vllm-task"
    task.write_text(json.dumps({"work": work, "decoded": DECODED, "rounds": rounds}))
    subprocess.run(
        [python, Path(__file__).with_name("gpu_vllm.py"), folder, task],
        env=os.environ | {"VLLM_NO_USAGE_STATS": "1"},
        stdout=sys.stderr,
        check=True,
    )
    return dict(json.loads(task.read_text()))


def compare_serving(scale: Scale, vllm_python: str | None, rounds: int, folder: Path) -> None:
    write_model(folder, scale)
    gpu, bandwidth = in_own_process(scale, describe_gpu)
    print(f"{gpu}, torch {torch.__version__}: {bandwidth / 1e9:,.0f} GB/s measured", flush=True)
    print("Layers, hidden size, MLP size, heads, KV heads and vocabulary:", *scale.shape)
    options = {"load_format": "dummy", "enable_prefix_caching": False, "speculative_config": PLAIN}
    with LLM(folder, device="cuda", **options) as llm:
        ours = rates(Rankwise(llm, scale.decoded), work_at(scale), rounds)
    for title, rate in ours.items():  # now, in case a peer fails
        print(f"{title}: {rate:,.1f} tokens a second", flush=True)
    peers = {"transformers": in_own_process(scale, transformers_rates, folder, rounds)}
    if vllm_python:
        peers["vLLM"] = vllm_rates(vllm_python, scale, folder, rounds)
    else:
        print("vLLM is left out; --vllm-python names a Python that has it")
    spec, rows = read_config(ModelSource(str(folder)), False)[1], []
    for title, (method, args) in work_at(scale).items():
        row = [title, against(ours[title])]
        for theirs in peers.values():
            row += [against(theirs[title]), against(ours[title] / theirs[title])]
        share = ours[title] * bytes_per_token(spec, *args) / bandwidth if method == "decode" else 0
        rows.append([*row, against(100 * share, least=LEAST_SHARE) if share else ""])
    header = ["Work", "Rankwise", *(each for name in peers for each in (name, "Ratio"))]
    print_table(f"Tokens a second, medians of {rounds}", [*header, "% of bandwidth"], rows)


def allreduce_seconds(scale: Scale, path: str, rank: int, size: int) -> list[dict[str, float]]:
    backend, store = "nccl" if scale.device == "cuda" else "gloo", dist.FileStore(path)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        c = stack.enter_context(comm.init(backend, rank=rank, world_size=size, store=store))

        def agree(count: int) -> int:
            most = torch.tensor([count], device=scale.device)
            c.allreduce(most, op=comm.ReduceOp.MAX)
            return int(most)

        def contenders(zeros: torch.Tensor) -> dict[str, Callable[[], None]]:
            ours = waited_for(functools.partial(c.allreduce, zeros), scale)

            def unchecked() -> None:
                with c.unchecked():
                    ours()

            theirs = waited_for(functools.partial(dist.all_reduce, zeros), scale)
            return {"torch": theirs, "Rankwise": ours, "Rankwise, unchecked": unchecked}

        tensors = (torch.zeros(n // 4, device=scale.device) for n in scale.allreduce_bytes)
        return [race(contenders(zeros), agree=agree) for zeros in tensors]


def compare_allreduce(scale: Scale, ranks: int, folder: Path) -> None:
    with workers(ranks, scale) as group:
        calls = [
            worker.execute_async(allreduce_seconds, scale, str(folder / "store"), rank, ranks)
            for rank, worker in enumerate(group.workers)
        ]
        results = gather(calls)[0]
    rows = [
        [
            f"{size // KIB:,} KiB",
            *(micro(each / CALLS_PER_WAIT) for each in seconds.values()),
            against(seconds["Rankwise"] / seconds["torch"]),
        ]
        for size, seconds in zip(scale.allreduce_bytes, results, strict=True)
    ]
    header = ["Size", *results[0], "Rankwise / torch"]
    print_table(f"All-reduce of float32 on {ranks} ranks: microseconds", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["serve", "allreduce"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm-python", help="a Python that has vLLM, if this one does not")
    parser.add_argument("--without-vllm", action="store_true", help="it takes minutes to start")
    parser.add_argument(
        "--rehearse", action="store_true", help="check this script with no GPU, on a tiny shape"
    )
    options = parser.parse_args()
    scale, gpus = REAL, torch.cuda.device_count()
    if options.rehearse:
        scale, gpus = REHEARSAL, 2
        print("A rehearsal on Triton's interpreter and Gloo: these figures mean nothing")
    elif not gpus:
        sys.exit(
            f"This benchmark needs an NVIDIA GPU, and torch {torch.__version__} sees none; check "
            "nvidia-smi and that torch is a CUDA build. --rehearse only checks the script."
        )
    elif in_own_process(scale, card_bytes) < LEAST_BYTES_FOR_REAL:
        scale = SMALL
    os.environ["TRITON_INTERPRET"] = str(int(options.rehearse))
    has_vllm = importlib.util.find_spec("vllm") and not (options.rehearse or options.without_vllm)
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "allreduce":
            vllm_python = options.vllm_python or (sys.executable if has_vllm else None)
            compare_serving(scale, vllm_python, options.rounds, Path(folder))
        if options.only != "serve" and gpus > 1:
            compare_allreduce(scale, gpus, Path(folder))
        elif options.only != "serve":
            print("\nThe all-reduce needs two GPUs, and is left out")


if __name__ == "__main__":
    main()
