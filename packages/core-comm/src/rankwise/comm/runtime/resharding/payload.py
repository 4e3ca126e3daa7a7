"""The tensors that a push carries, from a user's module or state dict."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from torch import Tensor, nn

from rankwise.comm._errors import SetupError
from rankwise.comm.runtime.resharding.protocol import MAX_ADAPTER_NAME, AdapterMetadata

ModelOrState = nn.Module | Mapping[str, Tensor]

# What DistributedDataParallel and torch.compile add to a name.
_DDP, _COMPILED = "module.", "_orig_mod."


@dataclass(frozen=True)
class Payload:
    """The fields after `state` are those of `UpdateRequest`."""

    state: dict[str, Tensor]
    partial: bool = False
    merged: bool = False
    adapter: AdapterMetadata | None = None


def payload_of(model: ModelOrState, partial: bool = False, adapter: str | None = None) -> Payload:
    if adapter is not None:
        if partial:
            raise ValueError("an adapter is pushed whole; leave out partial")
        return _adapter(model, adapter)
    if is_peft(model):
        if partial:
            raise ValueError(
                "a PEFT model is merged and pushed whole; leave out partial, and give "
                "adapter=NAME to push only its adapter"
            )
        return Payload(_state_of(_merged(_enabled(model))), merged=True)
    state = _state_of(model, keep_vars=True) if partial else _state_of(model)
    if any(".lora_A." in name for name in state):
        raise ValueError(
            "the state dict has LoRA matrices, but not their config; give the PEFT model itself"
        )
    if partial and isinstance(model, nn.Module):
        state = {name: tensor for name, tensor in state.items() if tensor.requires_grad}
    return Payload(state, bool(partial))


def is_peft(model: ModelOrState) -> bool:
    """A model whose adapter was merged and unloaded may still have its `peft_config`."""
    inner = _unwrapped(model)
    return hasattr(inner, "peft_config") and (
        hasattr(inner, "merge_and_unload")
        or any(".lora_" in x for x, _ in inner.named_parameters())
    )


def _unwrapped(model: Any) -> Any:
    """Not by `hasattr`, since wrappers pass on the attributes of what they wrap."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    children = dict(model.named_children()) if isinstance(model, nn.Module) else {}
    return _unwrapped(children["_orig_mod"]) if "_orig_mod" in children else model


def _enabled(model: ModelOrState) -> Any:
    """The PEFT model itself. `disable_adapters` is a flag in its layers, and elsewhere a method."""
    peft = _unwrapped(model)
    if any(getattr(each, "disable_adapters", False) is True for each in peft.modules()):
        raise ValueError(
            "the PEFT model's adapter is disabled, but the push would carry it; push outside "
            "disable_adapter(), or push the base model's own weights"
        )
    return peft


def _state_of(model: ModelOrState, **options: Any) -> dict[str, Tensor]:
    state = model.state_dict(**options) if isinstance(model, nn.Module) else model
    if not isinstance(state, Mapping):
        raise TypeError(f"expected a module or a state dict, not a {type(model).__name__}")
    for name, value in state.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise TypeError(
                f"the state dict has a {type(value).__name__} under {name!r}; "
                "it must map names to tensors"
            )
        if value.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values to push")
    names = [name.replace(_COMPILED, "") for name in state]
    if all(name.startswith(_DDP) for name in names):
        names = [name.removeprefix(_DDP) for name in names]
    return dict(zip(names, state.values(), strict=True))


def _merged(model: Any) -> nn.Module:
    """PEFT merges a copy, since undoing a merge would change the weights by a rounding."""
    if any(hasattr(each, "to_local") for each in model.parameters()):
        problem = "is sharded"
    elif not hasattr(model, "merge_and_unload"):
        problem = "has no merge_and_unload"
    else:
        merged: nn.Module = copy.deepcopy(model).merge_and_unload()
        return merged
    raise ValueError(
        f"the PEFT model {problem}, so its adapter can't be merged into the weights; "
        "give adapter=NAME, to push the adapter alone"
    )


def _adapter(model: ModelOrState, name: str) -> Payload:
    """The active adapter, as PEFT's save_pretrained would write it."""
    if not (isinstance(name, str) and 0 < len(name) <= MAX_ADAPTER_NAME):
        raise ValueError(f"adapter must be the name that requests will use, not {name!r:.80}")
    if not is_peft(model):
        raise TypeError(f"adapter needs a PEFT model, not a {type(model).__name__}")
    peft = _enabled(model)
    for key, parameter in peft.named_parameters():
        if parameter.requires_grad and ".lora_" not in key:
            raise SetupError(
                f"{key} needs a gradient and is no LoRA matrix, so the adapter {name!r} would "
                "lack what it learns; freeze it, or serve the base model and push without adapter"
            )
    # A method in a model from transformers' add_adapter.
    active = peft.active_adapters() if callable(peft.active_adapters) else peft.active_adapters
    if len(active) != 1:
        raise ValueError(f"{len(active)} adapters are active; choose one with set_adapter")
    own = re.compile(rf"(.*\.lora_\w+)\.{re.escape(active[0])}(\.\w+|)")
    state = {x[1] + x[2]: w for key, w in _state_of(peft).items() if (x := own.fullmatch(key))}
    # Sorted, since PEFT has sets, and the ranks' configs are compared.
    config = msgspec.json.encode(peft.peft_config[active[0]].to_dict(), order="sorted")
    return Payload(state, adapter=AdapterMetadata(name, msgspec.json.decode(config)))
