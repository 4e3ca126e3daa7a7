"""Serving GGUF files beside llama.cpp, taking turns on the same cores and the same file."""

import argparse
import functools
import math
import statistics
import subprocess
import tempfile
from pathlib import Path

from serve import ON_CPU, WORK, compare, probe, start_ratios
from serve_contenders import (
    ENGINE_OPTIONS,
    LlamaCpp,
    Rankwise,
    batch_through_http,
    bytes_per_token,
    gguf_of,
)

from benchkit import PLAIN_FLAGS, against, describe_machine, print_table
from rankwise.comm import WorkerGroup
from rankwise.comm.runtime.platform.cores import usable_cores
from rankwise.serve import LLM, SamplingParams
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._models.loaders.gguf import source_of
from rankwise.serve._worker.settings import WorkerContext
from testkit.layouts import checked_model, loaded
from testkit.servers import serving

OPTIONS = ENGINE_OPTIONS | {"dtype": "auto"}
FLAGS = [*ON_CPU, *PLAIN_FLAGS, "--no-enable-prefix-caching", "--max-model-len", 4096]
# The least ratios to llama.cpp.
TARGETS = {"decode": 1.15, "prefill-256": 1.5, "prefill-2048": 1.5, "batch": 1.5}
F16_TARGETS = {"decode": 1.1}
PARTS = [*TARGETS, "perplexity", "start", "memory"]
# A text that never changes, and that no model was trained on: the manual of the first release.
TEXT = [f"9f9c911:docs/{page}.md" for page in ("architecture", "failures", "serve")]
CONTEXT, CHUNKS = 512, 8

Row = list[str]


def speeds(file: Path, peer: LlamaCpp, targets: dict[str, float], rounds: int) -> list[Row]:
    rows = []
    for work, least in targets.items():
        title, method, arguments, _ = WORK[work]
        with serving(file, *FLAGS) if work == "batch" else LLM(file, **OPTIONS) as ours:
            if work == "batch":
                run = functools.partial(batch_through_http, ours.url)
            else:
                run = functools.partial(getattr(Rankwise(ours), method), *arguments)
            others = {"bandwidth": lambda: probe()[2] / 1e9} if work == "decode" else {}
            rates = compare(work, run, {"llama.cpp": peer}, rounds, **others)
        rate = rates["Rankwise"]
        rows.append(ratio(f"{title}: tokens a second", rate, rates["llama.cpp"], least=least))
        if work == "decode":
            model = checked_model(file)
            read = bytes_per_token(model.spec, 1, weights_read(model.source.header)) * rate / 1e9
            title = "The same, against the bandwidth: GB/s"
            rows.append(ratio(title, read, rates["bandwidth"], least=0.9))
    return rows


def weights_read(header) -> int:
    """The file's bytes, less an embedding that isn't also the head."""
    unread = "token_embd.weight" if "output.weight" in header.tensors else None
    return sum(tensor.size for name, tensor in header.tensors.items() if name != unread)


def ratio(title: str, ours: float, theirs: float, **target: float) -> Row:
    return [title, against(ours), against(theirs), against(ours / theirs, **target)]


def perplexity(file: Path, peer: LlamaCpp) -> Row:
    """As llama-perplexity has it: each chunk's second half is scored, given its first."""
    text = subprocess.check_output(["git", "show", *TEXT], cwd=Path(__file__).parent, text=True)
    with LLM(file, **OPTIONS) as llm:
        tokenizer = llm.get_tokenizer()
        tokens, start = tokenizer.encode(text), tokenizer.encode("")
        chunks = [tokens[at : at + CONTEXT] for at in range(0, CHUNKS * CONTEXT, CONTEXT)]
        prompts = [{"prompt_token_ids": start + chunk[len(start) :]} for chunk in chunks]
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        results = llm.generate(prompts, params, use_tqdm=False)
    logprobs = [
        result.prompt_logprobs[index][result.prompt_token_ids[index]].logprob
        for result in results
        for index in range(CONTEXT // 2 + 1, CONTEXT)
    ]
    ours = math.exp(-statistics.fmean(logprobs))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text")).write_text(text)
        theirs = peer.perplexity(path, CONTEXT, CHUNKS)
    difference = against(100 * abs(ours / theirs - 1), most=0.5)
    return ["Perplexity, and the difference in %", f"{ours:.3f}", f"{theirs:.3f}", difference]


def peak_while_loading(file: Path) -> int:
    """How far a new worker's resident memory, mapped files included, ever rises as it loads."""

    def resident(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])

    def load() -> int:
        before = resident("VmRSS:")
        loaded(plan.settings, WorkerContext(plan.stages[0], 0, None, 0, 1))
        return resident("VmHWM:") - before

    plan = make_plan(EngineOptions(**OPTIONS), checked_model(file))
    with WorkerGroup(1, launcher="mp") as group:
        return group.workers[0].execute(load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="built natively in build/")
    parser.add_argument("--types", nargs="+", default=["Q4_K_M", "Q4_0", "Q8_0", "f16"])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = source_of(options.model).folder()
    print(f"{options.model} on {describe_machine()}; medians of {options.rounds} rounds")
    for kind in options.types:
        file = gguf_of(options.llama_cpp, model, kind)
        peer = LlamaCpp(options.llama_cpp, file, usable_cores())
        targets = F16_TARGETS if kind == "f16" else TARGETS
        targets = {work: least for work, least in targets.items() if work in options.only}
        rows = speeds(file, peer, targets, options.rounds)
        if "perplexity" in options.only:
            rows.append(perplexity(file, peer))
        if "start" in options.only:
            rows += start_ratios(file, options.rounds)
        if "memory" in options.only:
            peak, size = peak_while_loading(file) / 2**20, file.stat().st_size / 2**20
            rows.append(ratio("Most memory while loading, to the file: MiB", peak, size, most=1.15))
        print_table(kind, ["Measure", "Rankwise", "llama.cpp or baseline", "Ratio"], rows)


if __name__ == "__main__":
    main()
