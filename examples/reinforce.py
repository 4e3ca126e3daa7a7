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
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from rankwise import comm, train
from rankwise.train.torch import TorchTrainer, prepare_model

PROMPT = "At the seaside we saw"


def reward_of(text: str) -> float:
    """How many different words start with S."""
    return sum(word.startswith("s") for word in set(text.lower().split()))


def log_likelihoods(model: torch.nn.Module, prompt: list[int], samples: list[list[int]]) -> Tensor:
    """Of each sample, as the sum over its tokens."""
    tokens = pad_sequence([torch.tensor(prompt + sample) for sample in samples], batch_first=True)
    drawn = pad_sequence([torch.ones(len(sample)) for sample in samples], batch_first=True)
    logits = model(input_ids=tokens).logits[:, len(prompt) - 1 : -1]  # no token sees the padding
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None])[..., 0]
    return (logprobs * drawn).sum(1)


def train_loop(config: dict) -> None:
    disable_progress_bar()
    warnings.filterwarnings("ignore", "deprecated$")  # openai, of its completions API
    rank, url, key = train.get_context().get_world_rank(), config["url"], config["key"]
    client = openai.OpenAI(base_url=url, api_key=config["api_key"])
    name = client.models.list().data[0].root
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # Training the last layers alone keeps the example quick on a CPU.
    network.requires_grad_(False).model.layers[-4:].requires_grad_(True)
    model = prepare_model(network)
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    version = comm.push_weights(model, url, key)
    for step in range(config["steps"]):
        # Ids in and ids out: tokenised again, a sample's text may give ids that were never drawn.
        answer = client.completions.create(
            model=name,
            prompt=prompt,
            n=16,
            max_tokens=6,
            temperature=1,
            seed=1000 * step + rank,
            extra_body={"return_token_ids": True},
        )
        assert answer.system_fingerprint == version  # these samples are this very model's
        samples = [choice.token_ids for choice in answer.choices]
        rewards = torch.tensor([float(reward_of(choice.text)) for choice in answer.choices])
        if rank == 0:
            text = PROMPT + answer.choices[0].text
            print(f"{version}: reward {rewards.mean():.2f}, as in {text!r}")

        # REINFORCE: make the samples that beat the mean likelier, and the others less likely.
        optimiser.zero_grad()
        (-(rewards - rewards.mean()) * log_likelihoods(model, prompt, samples)).mean().backward()
        optimiser.step()
        version = comm.push_weights(model, url, key, partial=True)  # only the trained layers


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
