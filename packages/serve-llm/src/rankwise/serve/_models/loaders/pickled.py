"""Reading the tensors of a file from `torch.save`, without running any code that it holds."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from rankwise.comm import SetupError
from rankwise.serve._models.loaders.checkpoint import as_setup_error


def load_pickled(path: Path, maps: bool = True) -> dict[str, Tensor]:
    """With `maps` the tensors are not read, unless the file is from before torch 1.6."""
    with as_setup_error(path, Exception):  # a damaged pickle may raise anything
        try:
            is_mappable = maps and zipfile.is_zipfile(path)
            content = torch.load(path, "cpu", weights_only=True, mmap=is_mappable)
        except pickle.UnpicklingError:  # its message advises to run the file's code
            content = None
    if not (isinstance(content, dict) and all(map(_is_weight, content.items()))):
        raise SetupError(
            f"{path} is damaged, or holds more than tensors by name, and loading that could run "
            "code; fetch it again, or save the model with save_pretrained"
        )
    return {name: tensor.detach() for name, tensor in content.items()}


def _is_weight(item: tuple[object, object]) -> bool:
    name, value = item
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
    return isinstance(name, str) and is_dense
