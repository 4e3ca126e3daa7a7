"""A model's shape as plain data, so that workers need not import transformers."""

from dataclasses import dataclass
from typing import Any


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
    rope: dict[str, Any] | None  # None: positions are learned, and added to the embeddings
    windows: tuple[int | None, ...] | None = None  # by layer: how far back attention sees
    layer_norm: bool = False  # or else RMS norm
    head_norms: bool = False
    gated_mlp: bool = True  # with SiLU; or else plain, with GELU
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False

    @property
    def layer_weights(self) -> int:
        """How many numbers the matrices of one layer hold."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return ((2 + self.gated_mlp) * self.mlp_size + attention) * self.hidden_size

    def unsupported(self) -> str | None:
        """What the layers can't compute, if anything."""
        sizes = (self.layers, self.hidden_size, self.mlp_size, self.heads, self.kv_heads)
        windows = (window for window in self.windows or () if window is not None)
        if min(*sizes, self.head_size, self.vocab_size, self.max_positions, *windows) < 1:
            return "a size below 1"
        if self.heads % self.kv_heads:
            return "KV heads that don't divide its heads"
        if self.rope is None:
            return None
        # Dynamic scaling only starts past max_positions.
        if self.rope["rope_type"] not in ("default", "dynamic", "linear", "llama3"):
            return f"rope scaling of type {self.rope['rope_type']}"
        if self.rope.get("high_freq_factor", 1) < self.rope.get("low_freq_factor", 1):
            return "a rope high_freq_factor below its low_freq_factor"
        if self.rope.get("partial_rotary_factor", 1) != 1:
            return "a partial rotary embedding"
        return f"the odd head size {self.head_size}" if self.head_size % 2 else None
