"""One rank's part of a decoder-only transformer: the layers that all families share."""

from torch import Tensor

from rankwise.serve._kernels.ops import Attention, Ops
from rankwise.serve._models.layers.loader import LayerLoader, Reload, as_slice
from rankwise.serve._models.layers.lora import AdapterSites
from rankwise.serve._models.layers.sublayers import (
    LayerContext,
    MixtureOfExperts,
    Mlp,
    SelfAttention,
)
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._models.rope import rotation_table
from rankwise.serve._models.sharding import ModelShard
from rankwise.serve._models.spec import ModelSpec, Rope


class Decoder:
    """Call `load_layer` once for each of the shard's layers."""

    def __init__(
        self, ops: Ops, spec: ModelSpec, shard: ModelShard, weights: Weights, max_length: int
    ) -> None:
        self._ops, self._spec, self._shard, self._weights = ops, spec, shard, weights
        self._max_length = max_length
        self._layers: list[tuple[SelfAttention, Mlp | MixtureOfExperts]] = []
        self._rotation_tables: dict[tuple[str, bool], Tensor] = {}
        self.reloads: list[Reload] = []
        self.adapters = AdapterSites(ops)
        load, vocab = LayerLoader(ops, weights, self.reloads), as_slice(shard.vocab)
        self._positions = None
        if spec.rope is None and shard.is_first:
            self._positions = load.positions(max_length)
        # The largest weights come first, while there is room to hold them twice.
        has_head = shard.is_last and spec.has_head
        if shard.is_first or (has_head and spec.tied_embeddings):
            self._embedding = self._head = load.matrix("embedding", vocab)
        if shard.is_last:
            self._final_norm = load.norm("final_norm")
        if has_head and not spec.tied_embeddings:
            self._head = load.matrix("head", vocab)

    def load_layer(self) -> None:
        spec, index = self._spec, self._shard.layers[len(self._layers)]
        load = LayerLoader(self._ops, self._weights, self.reloads, index)
        context = LayerContext(self._ops, spec, self._shard, load, self.adapters)
        attention, experts = SelfAttention(context, self._attention(index)), spec.experts_of(index)
        mlp = MixtureOfExperts(context, experts) if experts else Mlp(context)
        self._layers.append((attention, mlp))

    def _attention(self, layer: int) -> Attention:
        spec, length, rope = self._spec, self._max_length, self._spec.rope_of(layer)
        can_be_long = length > (spec.long_rope_after or length)
        return Attention(
            self._shard.local_heads(spec),
            length,
            spec.window_of(layer, length),
            self._rotations(rope, is_long=False) if rope else None,
            long_rotations=self._rotations(rope, is_long=True) if rope and can_be_long else None,
            multiplier=spec.attention_multiplier,
            cap=spec.attention_cap,
        )

    def _rotations(self, rope: Rope, is_long: bool) -> Tensor:
        """Layers that rotate alike share a table."""
        if (key := (repr(rope), is_long)) not in self._rotation_tables:
            table = rotation_table(rope, self._spec.head_size, self._max_length, is_long)
            self._rotation_tables[key] = table
        return self._rotation_tables[key]

    def forward(self, x: Tensor) -> Tensor:
        """From the previous stage's rows, or from the tokens, to this stage's rows."""
        if self._shard.is_first:
            x = self._ops.embed(self._embedding, self._shard.vocab.start)
            if self._spec.embedding_multiplier != 1:
                x = self._ops.scale(x, self._spec.embedding_multiplier)
        if self._positions is not None:
            x = self._ops.add_positions(x, self._positions)
        for attention, mlp in self._layers:
            x = mlp.forward(attention.forward(x))
        return x

    def hidden_states(self, x: Tensor) -> Tensor:
        """What the head reads, and what an embedding is pooled from."""
        return self._ops.norm(x, self._final_norm)

    def logits(self, x: Tensor) -> Tensor:
        """This rank's part of the vocabulary."""
        spec, logits = self._spec, self._ops.logits(self.hidden_states(x), self._head)
        if spec.logit_multiplier == 1 and spec.logit_cap is None:
            return logits
        return self._ops.scale(logits, spec.logit_multiplier, spec.logit_cap)
