"""The shards of a model that this rank holds, found without any communication."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from rankwise.comm.runtime.resharding.protocol import ShardMetadata


def held_shards(state: Mapping[str, Tensor]) -> list[tuple[ShardMetadata, Tensor]]:
    return [held for name, tensor in state.items() for held in _local_parts(name, tensor.detach())]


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
