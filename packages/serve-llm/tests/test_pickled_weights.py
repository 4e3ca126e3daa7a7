"""A `pytorch_model.bin` gives the bits that the same weights give as safetensors."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rankwise.comm import SetupError
from testkit.hub import local_hub
from testkit.layouts import checked_model, lone_logits
from testkit.models import random_tokens, tiny_checkpoint

TOKENS = random_tokens(20)
BIN = "pytorch_model.bin"


def without_weights(family, tmp_path):
    folder = shutil.copytree(tiny_checkpoint(family), tmp_path / "model")
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return folder, weights


def whole(folder, weights):
    """As a state dict is saved: with the tied head, in the embedding's memory."""
    torch.save(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, folder / BIN)


def legacy(folder, weights):
    parameters = {name: torch.nn.Parameter(x) for name, x in weights.items()}
    torch.save(parameters, folder / BIN, _use_new_zipfile_serialization=False)


def sharded(folder, weights):
    files = {name: f"part-{index % 3}.bin" for index, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: x for name, x in weights.items() if files[name] == file}, folder / file)
    (folder / f"{BIN}.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("save", [whole, legacy, sharded])
def test_it_loads_from_the_hub_as_its_safetensors_do(save, tmp_path):
    folder, weights = without_weights("qwen2", tmp_path)
    save(folder, weights)
    with local_hub(folder, tmp_path / "cache"):
        found = lone_logits("some/model", TOKENS)
    assert torch.equal(found, lone_logits(tiny_checkpoint("qwen2"), TOKENS))


def test_safetensors_come_first_and_the_other_file_is_not_fetched(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("qwen2"), tmp_path / "model")
    (folder / BIN).write_bytes(b"stale")
    with local_hub(folder, tmp_path / "cache") as hub:
        assert list(checked_model("some/model").files) == ["model.safetensors"]
        assert BIN not in hub.sent


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("damage", ["code", "nested", "truncated", "empty", "text"])
def test_a_file_of_anything_but_tensors_is_refused_and_not_run(damage, tmp_path):
    folder, weights = without_weights("qwen2", tmp_path)
    contents = {"code": weights | {"x": Toucher(tmp_path / "ran")}, "nested": {"model": weights}}
    torch.save(contents.get(damage, weights), folder / BIN)
    saved = (folder / BIN).read_bytes()
    rewritten = {"truncated": saved[:-999], "empty": b"", "text": b"version https://git-lfs\n"}
    (folder / BIN).write_bytes(rewritten.get(damage, saved))
    with pytest.raises(SetupError, match=f"{BIN}.*fetch it again"):
        checked_model(folder)
    assert not (tmp_path / "ran").exists()
