"""What `state.commit()` adds to a step of the fine-tuning example, on 2 workers."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchkit import against, describe_machine, print_table
from rankwise import train
from rankwise.train.torch import TorchTrainer, prepare_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[2] / "examples/lighthouse.txt"


def train_loop(config: dict) -> tuple[float, float, float]:
    """The example's model, batches and optimiser. Gives the median seconds of a step and of its
    commit, and those of the first commit."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    network.requires_grad_(False).model.layers[-4:].requires_grad_(True)
    model = prepare_model(network, parallel_strategy=config["strategy"])
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    lines = config["lines"]
    sampler = train.ResumableSampler(lines, batch_size=2)
    state = train.keep(model=network, optimiser=optimiser, sampler=sampler)
    steps, commits = [], []
    for _ in range(config["steps"]):
        start = time.perf_counter()
        texts = [lines[index] + tokenizer.eos_token for index in next(iter(sampler))]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        loss = model(**batch, labels=labels).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        sampler.advance()
        dist.barrier()  # or the commit would be charged with the wait for the slower rank
        middle = time.perf_counter()
        state.commit()
        steps.append(middle - start)
        commits.append(time.perf_counter() - middle)
    return statistics.median(steps), statistics.median(commits), commits[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    print(describe_machine())
    rows, lines = [], TEXT.read_text().splitlines()
    for strategy, target in (("ddp", 5), ("fsdp", None)):
        with tempfile.TemporaryDirectory() as folder:
            step, commit, first = (
                TorchTrainer(
                    train_loop,
                    train_loop_config={
                        "strategy": strategy,
                        "lines": lines,
                        "steps": options.steps,
                    },
                    scaling_config=train.ScalingConfig(num_workers=2, launcher="mp"),
                    run_config=train.RunConfig(storage_path=folder),
                )
                .fit()
                .return_value
            )
        times = [f"{seconds * 1e3:.1f}" for seconds in (step, commit, first)]
        rows.append([strategy.upper(), *times, against(100 * commit / step, most=target)])
    header = ["Model in", "Step, ms", "Commit, ms", "First commit, ms", "Commit, % of a step"]
    print_table("Committing", header, rows)


if __name__ == "__main__":
    main()
