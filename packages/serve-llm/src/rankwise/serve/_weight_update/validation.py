"""Checking that the training ranks' shards together make up the served model."""

from collections import defaultdict
from collections.abc import Sequence

from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.resharding import Part, ShardMetadata, UpdateRequest, is_tiled
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._weight_update.protocol import StartPush


def validate_update(requests: Sequence[UpdateRequest], weights: Weights) -> StartPush | Failure:
    """`requests` are by training rank."""
    model = weights.model
    if model.is_gguf or model.quantization:
        return Failure(
            "refused",
            f"the server's checkpoint is {'GGUF' if model.is_gguf else model.quantization}, and "
            "takes no pushed weights; serve the unquantised safetensors, with --quantization q8_0 "
            "or q4_0 to have each push quantised",
        )
    if problem := _problem(requests, weights):
        return Failure(
            "refused",
            f"the pushed model {problem}; push the model that the server was started with, "
            "from every training rank",
        )
    held = [[Part(weights.short_name(s.name), s.box) for s in each.shards] for each in requests]
    return StartPush([request.place for request in requests], held)


def _problem(requests: Sequence[UpdateRequest], weights: Weights) -> str | None:
    by_name: dict[str, list[ShardMetadata]] = defaultdict(list)
    for request in requests:
        for shard in request.shards:
            by_name[weights.short_name(shard.name)].append(shard)
    for own in by_name.values():
        if len({(shard.name, shard.shape, shard.dtype) for shard in own}) > 1:
            return f"has {own[0].name:.200} under several names, shapes or dtypes"
    headers = {first.name: (first.shape, first.dtype) for first, *_ in by_name.values()}
    if problem := weights.mismatch(headers):
        return f"{problem:.1000}"
    for own in by_name.values():
        if not is_tiled(own[0].shape, [shard.box for shard in own]):
            return f"has {own[0].name} in shards that overlap or leave a gap"
    return None
