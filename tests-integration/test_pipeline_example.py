"""The pipeline example, against the same model in one process."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from testkit import processes

EXAMPLE = Path(__file__).parent.parent / "examples/pipeline.py"
STEPS = 5


def in_one_process(microbatches):
    example, threads = runpy.run_path(EXAMPLE), torch.get_num_threads()
    model, losses = example["new_model"](), []
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    torch.set_num_threads(1)
    try:
        for batch in example["batches"](STEPS, microbatches):
            optimiser.zero_grad()
            losses.append(0.0)
            for rows in batch:
                logits = model(rows[:, :-1]).flatten(0, 1)
                loss = torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten())
                (loss := loss / microbatches).backward()
                losses[-1] += loss.item()
            optimiser.step()
    finally:
        torch.set_num_threads(threads)
    return model.state_dict(), losses


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("microbatches", "held"), [(3, [1]), (8, [2, 1]), (2, [2, 2, 1]), (6, [4, 3, 2, 1])]
)
def test_the_stages_end_with_the_weights_of_one_process(tmp_path, microbatches, held):
    options = [f"--stages={len(held)}", f"--microbatches={microbatches}", f"--steps={STEPS}"]
    files = [f"--save={tmp_path}/model.pt", f"--trace={tmp_path}/trace.json"]
    run = processes.run([sys.executable, EXAMPLE, *options, *files])
    assert run.returncode == 0, run.stderr

    expected, losses = in_one_process(microbatches)
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), dict(expected), rtol=0, atol=0)
    assert run.stdout.splitlines() == [
        *(f"step {step}: loss {loss:.4f}" for step, loss in enumerate(losses)),
        f"microbatches held at once, by stage: {held}",
    ]
    assert losses[-1] < losses[0] - 1
    assert "backward" in (tmp_path / "trace.json").read_text()
