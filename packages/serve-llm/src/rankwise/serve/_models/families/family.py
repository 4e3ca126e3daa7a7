"""What sets one family of models apart: how its config reads, and how its weights are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankwise.serve._models.spec import ModelSpec

# The rows of a fused matrix that hold the queries, the keys and the values.
QkvRows = tuple[Sequence[int], Sequence[int], Sequence[int]]

# transformers' names for the GELU that the layers compute. Its plain "gelu" is another.
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


class ParameterName(str):
    """In place of a module's name, that of a weight which doesn't end in `.weight`."""


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    model_type: str
    # Takes transformers' config object, which knows the defaults and the older spellings.
    spec_of: Callable[[Any], ModelSpec]
    # The checkpoint's module for each role in `loaders/naming.py`. {} stands for a layer's number,
    # and a second one for an expert's.
    modules: Mapping[str, str]
    # Other such mappings, which a checkpoint or a pushed model may follow instead.
    other_modules: Sequence[Mapping[str, str]] = ()
    # Settings of the config, with the values that the shared layers implement.
    requires: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    buffers: Sequence[str] = ()  # what older checkpoints hold beside the weights
    qkv_rows: Callable[[ModelSpec], QkvRows] | None = None
    is_transposed: bool = False  # whether a layer's matrices are [inputs, outputs]
    optional_prefix: str = "model."  # transformers adds or drops it to find a weight's place
    # Further prefixes to drop, and those of weights that are no part of the text model.
    wrapper_prefixes: Sequence[str] = ()
    ignored_prefixes: tuple[str, ...] = ()
    text_model_type: str | None = None  # of the `text_config` in a multimodal model's config
    has_partial_rotary: bool = False
    has_ropes_by_layer_type: bool = False
    has_remote_config: bool = False
    # The makers' own model code, which their `auto_map` names and the shared layers replace.
    published_code: str | None = None

    def short_name(self, name: str) -> str:
        """A weight's name, the same however a checkpoint spells it."""
        for prefix in (self.optional_prefix, *self.wrapper_prefixes, self.optional_prefix):
            name = name.removeprefix(prefix)
        return name


def without(modules: Mapping[str, str], *roles: str) -> dict[str, str]:
    return {role: module for role, module in modules.items() if role not in roles}


def stacked_qkv_rows(spec: ModelSpec) -> QkvRows:
    """All the queries, then all the keys, then all the values."""
    queries, kv = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return range(queries), range(queries, queries + kv), range(queries + kv, queries + 2 * kv)
