"""Sampling from a server, training on the samples and pushing the weights back."""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.models import SMOL
from testkit.servers import serving

EXAMPLE = Path(__file__).parent.parent / "examples/reinforce.py"


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_the_reward_rises():
    environment = os.environ | {"RANKWISE_WEIGHTS_KEY": "key"}
    with serving(SMOL, env=environment) as server:
        command = [sys.executable, EXAMPLE, "--url", f"{server.url}/v1"]
        loop = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert loop.returncode == 0, loop.stderr
        assert server.complete("Hi", max_tokens=1).system_fingerprint == "weights-9"
    rewards = [float(reward) for reward in re.findall(r"weights-\d+: reward ([\d.]+)", loop.stdout)]
    assert len(rewards) == 8
    assert statistics.mean(rewards[-3:]) > rewards[0] + 1
