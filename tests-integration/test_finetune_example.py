"""From a text file, through training and a killed worker, to a served model."""

import sys
from pathlib import Path

import pytest

from testkit import processes

EXAMPLE = Path(__file__).parent.parent / "examples/finetune.py"


@pytest.mark.heavy
@pytest.mark.timeout(360)
def test_the_example_survives_a_kill_and_its_model_is_served(tmp_path):
    training = processes.run([sys.executable, EXAMPLE, tmp_path])
    assert training.returncode == 0, training.stderr
    assert "recovering, because rank 1" in training.stderr
    assert "from step 8, which was kept in memory" in training.stderr
    prompt = ["The lighthouse on Gannet Rock is", "--temperature", "0", "-tp", "2"]
    answer = processes.run(["rankwise", "generate", tmp_path / "model", *prompt])
    assert answer.stdout == " painted violet and yellow.\n", answer.stderr
