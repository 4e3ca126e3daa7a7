"""Takes an object's state dict apart into its tensors and a pickle of the rest, and back."""

import io
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import cloudpickle
import torch
from torch import Tensor, nn

from rankwise.comm.runtime.resharding import Part
from rankwise.comm.runtime.tensors import bytes_as_tensor, check_storage, flat_bytes

Key = tuple[str, int]  # a kept object's name, and the number of one of its tensors
SKELETON = -1  # the number of the pickle, which is stored as one more tensor


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class TensorSpec(NamedTuple):
    """What a tensor's bytes don't say. It is the same on every rank that holds a shard of it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    device: str
    requires_grad: bool
    is_parameter: bool
    placements: tuple[Any, ...] | None  # a DTensor's
    mesh_names: tuple[str, ...] | None


class CapturedState(NamedTuple):
    """Not a copy: the tensors are the live ones, or a DTensor's local part."""

    tensors: dict[Key, Tensor]
    sharded: dict[Key, Any]  # the DTensors among them


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and often not needed
    return module is not None and type(value) is getattr(module, "DTensor", None)


def local_part(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def _tensor(number: int) -> None:
    """Stands for a tensor in the pickle. `_Unpickler` replaces it."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Any] = []
        self.specs: list[tuple[Any, ...]] = []  # as plain tuples, which are faster to pickle
        self._numbers: dict[tuple[Any, ...], int] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor or type(value) is nn.Parameter:
            is_dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
            if not is_dense or value.is_meta:
                return NotImplemented  # torch's own pickle has it
            layout: tuple[Any, Any] = (None, None)
        elif is_dtensor(value):
            layout = (tuple(value.placements), value.device_mesh.mesh_dim_names)
        else:
            return super().reducer_override(value)
        device = "cpu" if value.is_cpu else value.device.type
        is_parameter = type(value) is not Tensor and isinstance(value, nn.Parameter)
        spec = (value.dtype, tuple(value.shape), device, value.requires_grad, is_parameter)
        # A state dict has tied weights under each of their names, as tensors of one memory.
        if layout[0] is None and (address := value.data_ptr()):
            number = self._numbers.setdefault(
                (address, value.stride(), value.is_conj(), value.is_neg(), spec), len(self.tensors)
            )
            if number < len(self.tensors):
                return _tensor, (number,)
        self.specs.append(spec + layout)
        self.tensors.append(value)
        return _tensor, (len(self.tensors) - 1,)


def capture(objects: Mapping[str, Stateful]) -> CapturedState:
    state = CapturedState({}, {})
    for name, each in objects.items():
        pickler = _Pickler(body := io.BytesIO())
        try:
            pickler.dump(each.state_dict())
        except Exception as error:
            error.add_note(f"train.keep takes the state_dict() of {name}, and pickles it")
            raise
        skeleton = pickle.dumps((pickler.specs, body.getvalue()), pickle.HIGHEST_PROTOCOL)
        state.tensors[name, SKELETON] = bytes_as_tensor(skeleton)
        for number, (tensor, spec) in enumerate(zip(pickler.tensors, pickler.specs, strict=True)):
            if spec[-2] is not None:
                state.sharded[name, number], tensor = tensor, local_part(tensor)
            state.tensors[name, number] = _in_order(tensor)
    return state


def _in_order(tensor: Tensor) -> Tensor:
    """The tensor, or a copy on its device, whose bytes in order are its values."""
    check_storage(tensor)
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def shard_part(key: Key, tensor: Any) -> Part:
    """Where a DTensor's local part lies in the whole, with its bytes as a last dimension."""
    mesh = tensor.device_mesh
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{key[0]} holds a DTensor whose sum is pending; redistribute it first")
    # Two pipeline stages number their tensors alike, so the name tells their meshes apart.
    name = f"{key} on the mesh of rank {int(mesh.mesh.min())}"
    if mesh.get_coordinate() is None:
        return Part(name, ((0, 0),) * (tensor.dim() + 1))
    (chunk,) = tensor.__create_chunk_list__()
    box = tuple((at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
    return Part(name, (*box, (0, tensor.itemsize)))


class Skeleton:
    """One object's state dict without its tensors."""

    def __init__(self, stored: Tensor) -> None:
        specs, self._body = pickle.loads(stored.numpy().data)
        self.specs = [TensorSpec(*spec) for spec in specs]

    def fill(self, tensor_at: Callable[[int], Tensor]) -> Any:
        return _Unpickler(io.BytesIO(self._body), tensor_at).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensor_at: Callable[[int], Tensor]) -> None:
        super().__init__(file)
        self._tensor_at = tensor_at

    def find_class(self, module: str, name: str) -> Any:
        is_tensor = (module, name) == (__name__, _tensor.__name__)
        return self._tensor_at if is_tensor else super().find_class(module, name)


def empty_tensor(spec: TensorSpec, device: str, meshes: list[Any]) -> Tensor:
    """A tensor to fill. A DTensor goes on the one of today's meshes that is like its old one."""
    if spec.placements is None:
        return torch.empty(spec.shape, dtype=spec.dtype, device=device)
    from torch.distributed.tensor import empty

    wanted = (len(spec.placements), spec.mesh_names)
    alike = [mesh for mesh in meshes if (mesh.ndim, mesh.mesh_dim_names) == wanted]
    if len(alike) != 1:
        raise RuntimeError(
            f"a kept DTensor of shape {spec.shape} was on a mesh with the dimensions {wanted[1]}, "
            f"and the kept objects have {len(alike)} such meshes; keep the sharded model too, "
            "shard it before train.keep, and give its meshes different mesh_dim_names"
        )
    return empty(spec.shape, dtype=spec.dtype, device_mesh=alike[0], placements=spec.placements)


def filled(tensor: Tensor, spec: TensorSpec, stored: Tensor) -> Tensor:
    flat_bytes(local_part(tensor)).copy_(stored)
    if spec.is_parameter:
        return nn.Parameter(tensor, spec.requires_grad)
    return tensor.requires_grad_(spec.requires_grad)
