"""What sets one family of models apart: how its config reads, and how its weights are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankwise.serve._models.spec import ModelSpec

# The rows of a fused matrix that hold the queries, the keys and the values.
QkvRows = tuple[Sequence[int], Sequence[int], Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    model_type: str
    # Takes transformers' config object, which knows the defaults and the older spellings.
    spec_of: Callable[[Any], ModelSpec]
    # The checkpoint's module for each role in `weights.py`. {} stands for a layer's number.
    modules: Mapping[str, str]
    # Settings of the config, with the values that the shared layers implement.
    requires: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    buffers: Sequence[str] = ()  # what older checkpoints hold beside the weights
    qkv_rows: Callable[[ModelSpec], QkvRows] | None = None
    is_transposed: bool = False  # whether a layer's matrices are [inputs, outputs]
    optional_prefix: str = "model."  # transformers adds or drops it to find a weight's place
    has_remote_config: bool = False

    def short_name(self, name: str) -> str:
        """A weight's name, the same however a checkpoint spells it."""
        return name.removeprefix(self.optional_prefix).removeprefix(self.optional_prefix)
