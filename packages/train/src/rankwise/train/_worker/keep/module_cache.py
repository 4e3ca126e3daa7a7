"""Spares a commit the `state_dict()` of a plain module, which takes half as long as its copy."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from rankwise.comm.runtime.channels import is_dense
from rankwise.train._worker.keep.capture import CapturedState, Stateful, capture

_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_TENSORS, _HOOKS = ("_parameters", "_buffers"), ("_state_dict_hooks", "_state_dict_pre_hooks")


class _CapturedModule:
    """A capture holds the live tensors, so it stays true until the module has other ones."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.state = capture({name: module})
        modules = list(module.modules())
        names = (*_TENSORS, *_HOOKS, "_modules")
        self._registries = [vars(each)[name] for each in modules for name in names]
        self._members = self._list_members()  # held, so that no other object can get their ids
        self._tensors = [each for each in self._members if isinstance(each, Tensor)]
        is_plain = all(map(_is_plain, modules)) and all(map(_is_as_stored, self._tensors))
        self._signs = self._read_signs() if is_plain else None

    def _list_members(self) -> list[Any]:
        return [each for registry in self._registries if registry for each in registry.values()]

    def _read_signs(self) -> list[object]:
        layouts = [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in self._tensors]
        return [*map(id, self._list_members()), *layouts]

    @property
    def is_reusable(self) -> bool:
        return self._signs is not None

    def is_current(self) -> bool:
        return self._signs == self._read_signs()


def _is_plain(module: nn.Module) -> bool:
    own = vars(module)
    has_own_way = any(
        name in own or getattr(type(module), name) is not getattr(nn.Module, name)
        for name in _METHODS
    )
    return not (has_own_way or any(own[name] for name in _HOOKS))


def _is_as_stored(tensor: Tensor) -> bool:
    """Whether its capture is a view of it, and not a copy."""
    plain = tensor.detach()
    return is_dense(plain) and plain.is_contiguous() and not (plain.is_conj() or plain.is_neg())


class ModuleCache:
    def __init__(self, objects: Mapping[str, Stateful]) -> None:
        self._objects = objects
        self._modules: dict[str, _CapturedModule | None] = {}  # None for one that isn't plain

    def capture(self) -> CapturedState:
        whole = CapturedState({}, {})
        for name, each in self._objects.items():
            state = self._capture(name, each)
            whole.tensors.update(state.tensors)
            whole.sharded.update(state.sharded)
        return whole

    def _capture(self, name: str, kept: Stateful) -> CapturedState:
        cached = self._modules.get(name)
        if cached and cached.is_current():
            return cached.state
        if not isinstance(kept, nn.Module) or (name in self._modules and cached is None):
            return capture({name: kept})
        fresh = _CapturedModule(name, kept)
        self._modules[name] = fresh if fresh.is_reusable else None
        return fresh.state
