"""Fine-tunes SmolLM2-135M-Instruct on a text file with two workers, one of which is killed.

    python examples/finetune.py OUTPUT
    rankwise serve OUTPUT/model

The kill costs no step, since the other worker keeps the state in memory. Run it again with the same
OUTPUT, and it goes on from its last checkpoint.
"""

import argparse
import os
import signal
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from rankwise import train
from rankwise.train.torch import TorchTrainer, prepare_model


def train_loop(config: dict) -> None:
    disable_progress_bar()
    rank = train.get_context().get_world_rank()
    checkpoint = train.get_checkpoint()
    source = checkpoint.path if checkpoint else config["model"]
    tokenizer = AutoTokenizer.from_pretrained(source)
    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    # Training the last layers alone keeps the example quick on a CPU.
    network.requires_grad_(False).model.layers[-4:].requires_grad_(True)
    model = prepare_model(network)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    sampler = train.ResumableSampler(config["lines"], batch_size=2)
    if checkpoint:
        saved = torch.load(Path(source, "training.pt"))
        optimiser.load_state_dict(saved["optimiser"])
        sampler.load_state_dict(saved["sampler"])
    state = train.keep(model=network, optimiser=optimiser, sampler=sampler)
    is_first_call = state.step == 0

    while sampler.epoch < config["epochs"]:
        if sampler.epoch == 4 and rank == 1 and is_first_call:
            print("killing this worker, to show the recovery")
            os.kill(os.getpid(), signal.SIGKILL)
        for lines in DataLoader(config["lines"], batch_sampler=sampler):
            texts = [line + tokenizer.eos_token for line in lines]
            batch = tokenizer(texts, padding=True, return_tensors="pt")
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            loss = model(**batch, labels=labels).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            sampler.advance()
            state.commit()

        metrics = {"epoch": sampler.epoch, "loss": loss}
        if rank != 0 or (sampler.epoch % 3 and sampler.epoch < config["epochs"]):
            train.report(metrics)
            continue
        with tempfile.TemporaryDirectory() as folder:
            network.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            saved = {"optimiser": optimiser.state_dict(), "sampler": sampler.state_dict()}
            torch.save(saved, Path(folder, "training.pt"))
            train.report(metrics, train.Checkpoint.from_directory(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=9)
    options = parser.parse_args()
    lines = options.text.read_text(encoding="utf-8-sig").splitlines()

    result = TorchTrainer(
        train_loop,
        train_loop_config={
            "model": options.model,
            "epochs": options.epochs,
            "lines": [line.strip() for line in lines if line.strip()],
        },
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name="run",
            storage_path=options.output,
            failure_config=train.FailureConfig(max_failures=1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=1),
        ),
    ).fit()
    print(f"The model is in {result.checkpoint.to_directory(options.output / 'model')}")


if __name__ == "__main__":
    main()
