"""A LoRA adapter's weights, as they travel from the frontend to the workers."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to one linear layer's outputs: scale * b @ a @ x."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


# By layer, then by role: query, key, value, attention_out, gate, up or down. Each is whole.
AdapterWeights = dict[int, dict[str, LowRank]]
