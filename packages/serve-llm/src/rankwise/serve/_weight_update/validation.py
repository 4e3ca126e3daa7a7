"""Checking that the training ranks' shards together make up the served model, or part of it."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from rankwise.comm import SetupError
from rankwise.comm.runtime.resharding import Part, ShardMetadata, UpdateRequest, is_tiled
from rankwise.serve._models.loaders.checkpoint import Header
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._weight_update.protocol import StartPush


def check_agreement(requests: Sequence[UpdateRequest]) -> None:
    first, *others = requests
    for other in others:
        for name in ("partial", "merged", "adapter"):
            if getattr(other, name) != getattr(first, name):
                raise SetupError(
                    f"training ranks 0 and {other.rank} differ in `{name}`; call push_weights "
                    "alike on every rank"
                )


def validate_update(requests: Sequence[UpdateRequest], weights: Weights) -> StartPush:
    """`requests` are by training rank."""
    model, is_partial = weights.model, requests[0].partial
    if model.is_gguf or model.quantization:
        raise SetupError(
            f"the server's checkpoint is {'GGUF' if model.is_gguf else model.quantization}, and "
            "takes no pushed weights; serve the unquantised safetensors, with --quantization q8_0 "
            "or q4_0 to have each push quantised"
        )
    problem = shard_problem(
        requests, weights.short_name, lambda headers: weights.mismatch(headers, is_partial)
    )
    if problem:
        remedy = "push the model that the server was started with, from every training rank"
        if is_partial:
            remedy = "push some of the weights of the model that the server was started with"
        elif problem.startswith("lacks"):
            remedy += ", or give partial=True to change only some weights"
        raise SetupError(f"the pushed model {problem}; {remedy}")
    held = [[Part(weights.short_name(s.name), s.box) for s in each.shards] for each in requests]
    return StartPush([request.place for request in requests], held, is_partial, requests[0].merged)


def shard_problem(
    requests: Sequence[UpdateRequest],
    short_name: Callable[[str], str],
    mismatch: Callable[[dict[str, Header]], str | None],
) -> str | None:
    """`mismatch` describes what is wrong with the whole tensors, if anything is."""
    by_name: dict[str, list[ShardMetadata]] = defaultdict(list)
    for request in requests:
        for shard in request.shards:
            by_name[short_name(shard.name)].append(shard)
    for own in by_name.values():
        if len({(shard.name, shard.shape, shard.dtype) for shard in own}) > 1:
            return f"has {own[0].name:.200} under several names, shapes or dtypes"
    headers = {first.name: (first.shape, first.dtype) for first, *_ in by_name.values()}
    if problem := mismatch(headers):
        return f"{problem:.1000}"
    for own in by_name.values():
        if not is_tiled(own[0].shape, [shard.box for shard in own]):
            return f"has {own[0].name:.200} in shards that overlap or leave a gap"
    return None
