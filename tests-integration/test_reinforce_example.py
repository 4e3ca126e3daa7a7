"""Sampling from a server, training on the samples and pushing the weights back."""

import json
import os
import re
import statistics
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from testkit import processes
from testkit.models import SMOL
from testkit.servers import serving

EXAMPLE = Path(__file__).parent.parent / "examples/reinforce.py"

# Runs the example as it is, and notes in each worker what the server drew and what the loss got.
WATCHED = """
    import json, os, sys
    sys.path.insert(0, {examples!r})
    import reinforce

    def watched_loop(config):
        import reinforce
        from openai.resources import Completions

        create, score, notes = Completions.create, reinforce.log_likelihoods, []

        def drawing(self, **options):
            answer = create(self, **options, logprobs=0)
            notes.append({{"choices": [choice.model_dump() for choice in answer.choices]}})
            return answer

        def scoring(model, *arguments):
            def keep(_, args, kwargs):
                notes[-1]["inputs"] = kwargs["input_ids"].tolist()

            with model.register_forward_pre_hook(keep, with_kwargs=True):
                likelihoods = score(model, *arguments)
            likelihoods.register_hook(lambda _: notes[-1].update(trained=likelihoods.tolist()))
            return likelihoods

        Completions.create, reinforce.log_likelihoods = drawing, scoring
        reinforce.train_loop(config)
        with open(f"{notes}/{{os.getpid()}}.json", "w") as file:
            json.dump(notes, file)

    reinforce.train_loop = watched_loop
    sys.argv[1:] = ["--url", {url!r}]
    reinforce.main()
"""


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_it_trains_on_the_ids_that_were_drawn_and_the_reward_rises(tmp_path):
    environment = os.environ | {"RANKWISE_WEIGHTS_KEY": "key"}
    with serving(SMOL, "--dtype", "float32", env=environment) as server:
        source = WATCHED.format(
            examples=str(EXAMPLE.parent), notes=tmp_path, url=f"{server.url}/v1"
        )
        loop = subprocess.run(
            processes.python(source), env=environment, capture_output=True, text=True
        )
        assert loop.returncode == 0, loop.stderr
        assert server.complete("Hi", max_tokens=1).system_fingerprint == "weights-9"
    rewards = [float(reward) for reward in re.findall(r"weights-\d+: reward ([\d.]+)", loop.stdout)]
    assert len(rewards) == 8
    assert statistics.mean(rewards[-3:]) > rewards[0] + 1

    steps = [step for path in tmp_path.glob("*.json") for step in json.loads(path.read_text())]
    assert len(steps) == 2 * 8
    tokenizer, retokenised = AutoTokenizer.from_pretrained(SMOL), 0
    for step in steps:
        prompt = step["choices"][0]["prompt_token_ids"]
        for choice, row, trained in zip(
            step["choices"], step["inputs"], step["trained"], strict=True
        ):
            drawn = prompt + choice["token_ids"]
            assert row[: len(drawn)] == drawn
            # So the loss has every drawn token and no other, under the weights that drew them.
            assert trained == pytest.approx(sum(choice["logprobs"]["token_logprobs"]), abs=2e-3)
            retokenised += tokenizer(tokenizer.decode(prompt) + choice["text"]).input_ids != drawn
    assert retokenised  # or this run could not tell ids from text
