"""A mixture of experts beside llama.cpp, on the same cores and the same GGUF file."""

import argparse
import functools
from pathlib import Path

from quantized import FLAGS, OPTIONS, Row, ratio
from serve import WORK, compare
from serve_contenders import LlamaCpp, Rankwise, batch_prompts, batch_through_http, gguf_of

from benchkit import describe_machine, print_table
from rankwise.comm.runtime.platform.cores import usable_cores
from rankwise.serve import LLM
from rankwise.serve._models.loaders.gguf import source_of
from testkit.layouts import checked_model
from testkit.servers import serving

# The least ratios to llama.cpp.
TARGETS = {
    "f16": {"decode": 1.3, "batch": 2},
    "Q8_0": {"decode": 1.3, "prefill-256": 2.5, "batch": 2},
}
# llama.cpp's programs feed in random tokens, which reach many experts. Greedy streams would repeat
# a few tokens and so reach fewer, so ours are sampled almost at random too.
TEMPERATURE = 2


def speed(file: Path, peer: LlamaCpp, work: str, least: float, rounds: int) -> Row:
    vocab = checked_model(file).spec.vocab_size
    with serving(file, *FLAGS) if work == "batch" else LLM(file, **OPTIONS) as ours:
        if work == "batch":
            prompts = batch_prompts(vocab)
            run = functools.partial(batch_through_http, ours.url, prompts, (), TEMPERATURE)
        elif work == "decode":
            run = functools.partial(Rankwise(ours).decode, 1)
        else:
            run = functools.partial(Rankwise(ours).prefill, 256, vocab)
        rates = compare(work, run, {"llama.cpp": peer}, rounds)
    return ratio(WORK[work][0], rates["Rankwise"], rates["llama.cpp"], least=least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="built natively in build/")
    parser.add_argument("--only", nargs="+", choices=TARGETS["Q8_0"], default=TARGETS["Q8_0"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = source_of(options.model).folder()
    print(f"{options.model} on {describe_machine()}; medians of {options.rounds} rounds")
    for kind, targets in TARGETS.items():
        file = gguf_of(options.llama_cpp, model, kind)
        peer = LlamaCpp(options.llama_cpp, file, usable_cores())
        works = [pair for pair in targets.items() if pair[0] in options.only]
        rows = [speed(file, peer, *pair, options.rounds) for pair in works]
        print_table(kind, ["Tokens a second", "Rankwise", "llama.cpp", "Ratio"], rows)


if __name__ == "__main__":
    main()
