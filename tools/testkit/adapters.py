"""LoRA adapters as PEFT saves them, and PEFT as the reference for them."""

import copy
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

from testkit.models import one_thread, reference_model

_scratch = tempfile.TemporaryDirectory(prefix="rankwise-adapters-")


@one_thread()
def tiny_peft_model(base, seed=0, **config):
    """With random A and B, large enough to change most of the model's tokens."""
    settings = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(
            copy.deepcopy(reference_model(base)), peft.LoraConfig(**settings)
        )
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.data.normal_(0, 0.1)
    return model


def tiny_adapter(base, seed=0, **config):
    """The folder of a `tiny_peft_model`'s adapter."""
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    with warnings.catch_warnings(action="ignore"):
        tiny_peft_model(base, seed, **config).save_pretrained(folder, save_embedding_layers=False)
    return folder


def changed(adapter, weights=None, **config):
    """A copy, with other settings and with `weights` applied to its tensors."""
    folder = shutil.copytree(adapter, Path(tempfile.mkdtemp(dir=_scratch.name), "adapter"))
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if weights:
        path = folder / "adapter_model.safetensors"
        save_file(weights({key: x.clone() for key, x in load_file(path).items()}), path)
    return folder


@one_thread()
def peft_logprobs(base, adapter, tokens):
    """Of each token after the first."""
    model = copy.deepcopy(reference_model(base))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if adapter is not None:
            model = peft.PeftModel.from_pretrained(model, adapter).eval()
        logits = model(torch.tensor([tokens])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
