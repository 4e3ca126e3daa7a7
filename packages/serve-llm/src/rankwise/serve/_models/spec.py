"""A model's shape as plain data, so that workers need not import transformers."""

from dataclasses import dataclass
from typing import Any

from rankwise.serve._kernels.ops import Activation
from rankwise.serve._models.rope import unsupported_rope

Rope = dict[str, Any]  # as transformers' `rope_parameters`


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts, in place of the MLP. Each expert is a gated MLP with no bias."""

    count: int
    per_token: int
    size: int
    renormalises: bool  # whether the chosen experts' weights add up to 1
    dense_layers: frozenset[int] = frozenset()  # these keep the MLP
    shared_size: int = 0  # of an expert that every token takes, weighted by a sigmoid


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The defaults are Llama's."""

    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    tied_embeddings: bool
    rope: Rope | None  # None: positions are learned, and added to the embeddings
    layer_ropes: tuple[Rope | None, ...] | None = None  # in place of `rope`; None doesn't rotate
    windows: tuple[int | None, ...] | None = None  # by layer: how far back attention sees
    experts: ExpertsSpec | None = None
    has_head: bool = True  # a model that only embeds needs none

    layer_norm: bool = False  # or else RMS norm
    norm_offset: float = 0.0  # added to the stored weights of every norm
    pre_norms: bool = True  # of the inputs of attention and of the MLP
    post_norms: bool = False  # of their outputs, before those join the residual stream
    head_norms: bool = False  # of each query and each key
    norms_across_heads: bool = False  # of all of a token's queries, and of all its keys

    activation: Activation = "silu"
    gated_mlp: bool = True
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False

    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None  # None: one over the root of the head size
    residual_multiplier: float = 1.0  # of what attention and the MLP add
    logit_multiplier: float = 1.0
    # A soft cap turns x into cap * tanh(x / cap), after the multiplier.
    attention_cap: float | None = None
    logit_cap: float | None = None

    def rope_of(self, layer: int) -> Rope | None:
        return self.rope if self.layer_ropes is None else self.layer_ropes[layer]

    def window_of(self, layer: int, max_length: int) -> int:
        """A layer slides only if this is below `max_length`."""
        return min((self.windows and self.windows[layer]) or max_length, max_length)

    def experts_of(self, layer: int) -> ExpertsSpec | None:
        return None if self.experts is None or layer in self.experts.dense_layers else self.experts

    @property
    def long_rope_after(self) -> int | None:
        """With LongRoPE, all tokens of a sequence that is longer than this rotate differently."""
        if self.rope is None or self.rope["rope_type"] != "longrope":
            return None
        return int(self.rope["original_max_position_embeddings"])

    def weights_of(self, layer: int, routed_only: bool = False) -> int:
        """How many numbers a layer's matrices hold or, with `routed_only`, one token reads."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        inner = self.mlp_size
        if experts := self.experts_of(layer):
            count = experts.per_token if routed_only else experts.count
            inner = count * experts.size + experts.shared_size
        return ((2 + self.gated_mlp) * inner + attention) * self.hidden_size

    def unsupported(self) -> str | None:
        """What the layers can't compute, if anything."""
        sizes = [self.layers, self.hidden_size, self.mlp_size, self.heads, self.kv_heads]
        sizes += [window for window in self.windows or () if window is not None]
        if experts := self.experts:
            sizes += [experts.per_token, experts.size, experts.shared_size + 1]
        if min(*sizes, self.head_size, self.vocab_size, self.max_positions) < 1:
            return "a size below 1"
        if self.heads % self.kv_heads:
            return "KV heads that don't divide its heads"
        if experts and experts.per_token > experts.count:
            return f"{experts.per_token} experts for each token, of only {experts.count}"
        if any(cap is not None and not cap > 0 for cap in (self.attention_cap, self.logit_cap)):
            return "a soft cap that is not above 0"
        ropes = filter(None, self.layer_ropes or [self.rope])
        return next(filter(None, (unsupported_rope(rope, self.head_size) for rope in ropes)), None)
