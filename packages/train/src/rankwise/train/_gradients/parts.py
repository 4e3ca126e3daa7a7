"""What a model consists of, found in one walk, and the models that are refused."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.train._gradients.flat import GradientSpec

_SUMS_ITSELF = (
    "which adds gradients in an order that depends on the number of workers; pass the plain "
    "module, as prepare_model(model, parallel_strategy=None) returns it"
)


class ModelParts:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.trained: dict[str, nn.Parameter] = {}
        self.frozen: dict[str, nn.Parameter] = {}
        self.buffers: dict[str, tuple[nn.Module, str]] = {}
        self.transient_buffers: dict[str, tuple[nn.Module, str]] = {}  # not in the state dict
        self.in_eval_mode: list[str] = []
        is_dense: dict[int, bool] = {}  # by id, so that tied parameters count once
        refused = _refused_modules()
        refused_classes = tuple(refused)
        for path, module in model.named_modules():
            if isinstance(module, refused_classes):
                reason = next(text for cls, text in refused.items() if isinstance(module, cls))
                raise TypeError(f"{path or 'the model'} is a {type(module).__name__}, {reason}")
            prefix = path and path + "."
            if not module.training:
                self.in_eval_mode.append(path or "the model")
            is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
            for name, parameter in module._parameters.items():
                if parameter is None:
                    continue
                if id(parameter) not in is_dense:
                    _check_parameter(prefix + name, parameter)
                    kind = self.trained if parameter.requires_grad else self.frozen
                    kind[prefix + name] = parameter
                is_dense[id(parameter)] = is_dense.get(id(parameter)) or not is_sparse
            for name in module._buffers:
                is_transient = name in module._non_persistent_buffers_set
                slots = self.transient_buffers if is_transient else self.buffers
                slots[prefix + name] = module, name
        if not self.trained:
            raise ValueError("the model has no parameter that requires a gradient")
        self.parameters: Sequence[nn.Parameter] = list(self.trained.values())
        self.specs = [GradientSpec.of(p) if is_dense[id(p)] else None for p in self.parameters]

    def weights(self, with_frozen: bool) -> dict[str, Tensor]:
        """The parameters, and the buffers of the state dict."""
        buffers = {path: module._buffers[name] for path, (module, name) in self.buffers.items()}
        present = {path: buffer for path, buffer in buffers.items() if buffer is not None}
        return dict(_plain({**self.trained, **(self.frozen if with_frozen else {}), **present}))


def _plain(tensors: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """A wrapper, such as a quantised weight, has no memory but that of the tensors in it."""
    for name, tensor in tensors.items():
        if hasattr(tensor, "__tensor_flatten__"):
            inner, _ = tensor.__tensor_flatten__()
            yield from _plain({f"{name}.{each}": getattr(tensor, each) for each in inner})
        else:
            yield name, tensor


def _refused_modules() -> dict[type, str]:
    refused: dict[type, str] = {
        nn.parallel.DistributedDataParallel: _SUMS_ITSELF,
        nn.SyncBatchNorm: "whose statistics depend on the number of workers; use plain batch norm",
    }
    if fsdp := sys.modules.get("torch.distributed.fsdp"):  # slow to import
        refused |= dict.fromkeys((fsdp.FSDPModule, fsdp.FullyShardedDataParallel), _SUMS_ITSELF)
    return refused


def _check_parameter(name: str, parameter: Tensor) -> None:
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        raise ValueError(f"{name} has no values yet; initialise the model, or call it once, first")
    if type(parameter).__name__ == "DTensor":
        raise TypeError(f"{name} is a DTensor, but every rank must hold the whole model")
    if parameter.requires_grad and parameter.layout is not torch.strided:
        raise TypeError(f"{name} is a sparse tensor; only its gradient may be sparse")
