"""From what the training ranks hold to an order for the engine, if it fits the model."""

from collections import defaultdict
from collections.abc import Sequence

from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.resharding import Part, ShardMetadata, UpdateRequest, is_tiled
from rankwise.serve._engine.protocol import Push
from rankwise.serve._models.loaders.weights import Weights


def push_of(offers: Sequence[UpdateRequest], weights: Weights) -> Push | Failure:
    """`offers` are by rank."""
    if problem := _problem(offers, weights):
        return Failure(
            "refused",
            f"the pushed model {problem}; push the model that the server was started with, "
            "from every training rank",
        )
    held = [[Part(weights.short_name(h.name), h.box) for h in offer.shards] for offer in offers]
    return Push([offer.place for offer in offers], held)


def _problem(offers: Sequence[UpdateRequest], weights: Weights) -> str | None:
    by_name: dict[str, list[ShardMetadata]] = defaultdict(list)
    for offer in offers:
        for holding in offer.shards:
            by_name[weights.short_name(holding.name)].append(holding)
    for own in by_name.values():
        if len({(holding.name, holding.shape, holding.dtype) for holding in own}) > 1:
            return f"has {own[0].name:.200} under several names, shapes or dtypes"
    headers = {first.name: (first.shape, first.dtype) for first, *_ in by_name.values()}
    if problem := weights.misfit(headers):
        return f"{problem:.1000}"
    for own in by_name.values():
        if not is_tiled(own[0].shape, [holding.box for holding in own]):
            return f"has {own[0].name} in shards that overlap or leave a gap"
    return None
