"""Requests spread over four LoRA adapters, against the base model on a server without LoRA."""

import argparse
import functools
from pathlib import Path

import peft
import torch
import transformers
from experts import TEMPERATURE
from quantized import FLAGS
from serve import close_ratio
from serve_contenders import CACHE, batch_prompts, batch_through_http

from benchkit import describe_machine, print_table
from rankwise.serve._models.loaders.source import ModelSource
from testkit.layouts import checked_model
from testkit.servers import serving

ADAPTERS, RANK = 4, 16
# In a mixture of experts, only the first four are linear layers.
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def adapters_of(model: Path, has_experts: bool) -> dict[str, Path]:
    folders = {f"lora{i}": CACHE / f"{model.name}-lora{i}" for i in range(ADAPTERS)}
    for folder in (folder for folder in folders.values() if not folder.exists()):
        base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        modules = MODULES[:4] if has_experts else MODULES
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules=modules))
        for name, weight in adapted.named_parameters():
            if "lora_B" in name:  # which PEFT starts at zero
                weight.data.normal_(0, 0.01)
        adapted.save_pretrained(folder)
    return folders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = ModelSource(options.model).folder()
    spec, flags = checked_model(model).spec, [*FLAGS, "--quantization", "q8_0"]
    adapters = adapters_of(model, spec.experts is not None)
    modules = [f"{name}={folder}" for name, folder in adapters.items()]
    print(f"{options.model} on {describe_machine()}; medians of {options.rounds} rounds")
    with (
        serving(model, *flags, "--enable-lora", "--lora-modules", *modules) as adapted,
        serving(model, *flags) as plain,
    ):
        prompts = batch_prompts(spec.vocab_size)
        runs = [
            functools.partial(batch_through_http, server.url, prompts, names, TEMPERATURE)
            for server, names in ((adapted, list(adapters)), (plain, ()))
        ]
        row = close_ratio("16 requests, 128 in and 64 out", runs, options.rounds, least=0.85)
    print_table("q8_0", ["Tokens a second", "Four adapters", "Base model", "Ratio"], [row])


if __name__ == "__main__":
    main()
