"""Teaches a served model to start its words with S: sample, score, train, push, and again.

    export RANKWISE_WEIGHTS_KEY=$(openssl rand -hex 16)
    rankwise serve HuggingFaceTB/SmolLM2-135M-Instruct &
    python examples/reinforce.py    # once the server is up; it needs `pip install openai`

The reward rises, and the server answers with the new weights from each step on.
"""

import argparse
import os
import tempfile
import warnings

import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from rankwise import comm, train
from rankwise.train.torch import TorchTrainer, prepare_model

PROMPT = "At the seaside we saw"


def reward_of(text: str) -> float:
    """How many different words start with S."""
    return sum(word.startswith("s") for word in set(text.lower().split()))


def train_loop(config: dict) -> None:
    disable_progress_bar()
    warnings.filterwarnings("ignore", "deprecated$")  # openai, of its completions API
    rank, url, key = train.get_context().get_world_rank(), config["url"], config["key"]
    client = openai.OpenAI(base_url=url, api_key=config["api_key"])
    name = client.models.list().data[0].root
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # Training the last layers alone keeps the example quick on a CPU.
    network.requires_grad_(False).model.layers[-4:].requires_grad_(True)
    model = prepare_model(network)
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    for step in range(config["steps"]):
        version = comm.push_weights(model, url, key)
        answer = client.completions.create(
            model=name, prompt=PROMPT, n=16, max_tokens=6, temperature=1, seed=1000 * step + rank
        )
        assert answer.system_fingerprint == version  # these samples are this very model's
        texts = [choice.text for choice in answer.choices]
        rewards = torch.tensor([reward_of(text) for text in texts], dtype=torch.float32)

        # REINFORCE: make the samples that beat the mean likelier, and the others less likely.
        batch = tokenizer([PROMPT + text for text in texts], padding=True, return_tensors="pt")
        start = len(tokenizer(PROMPT).input_ids)
        logits, tokens = model(**batch).logits[:, start - 1 : -1], batch.input_ids[:, start:]
        logprobs = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        likelihoods = (logprobs * batch.attention_mask[:, start:]).sum(1)
        optimiser.zero_grad()
        (-(rewards - rewards.mean()) * likelihoods).mean().backward()
        optimiser.step()

        if rank == 0:
            print(f"{version}: reward {rewards.mean():.2f}, as in {PROMPT + texts[0]!r}")
    comm.push_weights(model, url, key)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    if not (key := os.environ.get("RANKWISE_WEIGHTS_KEY")):
        parser.error("set RANKWISE_WEIGHTS_KEY, to the same key as for the server")
    api_key = os.environ.get("RANKWISE_API_KEY", "none")
    with tempfile.TemporaryDirectory() as folder:
        TorchTrainer(
            train_loop,
            train_loop_config={**vars(options), "key": key, "api_key": api_key},
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(storage_path=folder),
        ).fit()


if __name__ == "__main__":
    main()
