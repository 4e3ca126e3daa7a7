"""The shards of a model that this rank holds, found without any communication."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from rankwise.comm.runtime.resharding.protocol import ShardMetadata

# What DistributedDataParallel and torch.compile add to a name.
_DDP, _COMPILED = "module.", "_orig_mod."


def local_shards(model: nn.Module | Mapping[str, Tensor]) -> list[tuple[ShardMetadata, Tensor]]:
    state = model.state_dict() if isinstance(model, nn.Module) else model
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
    return [
        held
        for name, tensor in zip(names, state.values(), strict=True)
        for held in _local_parts(name, tensor.detach())
    ]


def _local_parts(name: str, tensor: Any) -> Iterator[tuple[ShardMetadata, Tensor]]:
    shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    if not hasattr(tensor, "to_local"):
        yield ShardMetadata(name, shape, dtype, tuple((0, size) for size in shape)), tensor
        return
    # A DTensor. Its shard is located with the hook that torch.distributed.checkpoint uses.
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{name} is a sum that is still pending; redistribute it first")
    if tensor.device_mesh.get_coordinate() is not None:
        (chunk,) = tensor.__create_chunk_list__()
        box = tuple((at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
        yield ShardMetadata(name, shape, dtype, box), tensor.to_local()
