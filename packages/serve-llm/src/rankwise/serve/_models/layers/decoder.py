"""One rank's part of a decoder-only transformer: the layers that all families share."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from torch import Tensor

from rankwise.serve._kernels.ops import Attention, Matrix, Norm, Ops
from rankwise.serve._kernels.quantized import Weight
from rankwise.serve._models.layers.rotary import rotation_table
from rankwise.serve._models.loaders.weights import ALL, Weights
from rankwise.serve._models.sharding import MLP_BLOCK, ModelShard
from rankwise.serve._models.spec import ModelSpec

T = TypeVar("T")
Reload = Callable[[], None]


def _part(units: range, size: int = 1) -> slice:
    return slice(units.start * size, units.stop * size)


class _Loader:
    """Hands one layer's weights, or this rank's part of them, to the backend.

    For each weight it adds a call to `reloads`, which reads that weight again into the same memory.
    """

    def __init__(
        self, ops: Ops, spec: ModelSpec, weights: Weights, reloads: list[Reload], layer: int = 0
    ) -> None:
        self._ops, self._spec, self._weights = ops, spec, weights
        self._reloads, self._layer = reloads, layer

    def _keep(self, load: Callable[[], T]) -> T:
        held = load()
        self._reloads.append(partial(self._ops.rewrite, held, load))
        return held

    def _read(
        self, role: str, outputs: slice = ALL, inputs: slice = ALL
    ) -> tuple[Weight, Tensor | None]:
        weight = self._weights.matrix(role, self._layer, outputs, inputs)
        return weight, self._weights.bias(role, self._layer, outputs)

    def norm(self, role: str) -> Norm:
        def load() -> Norm:
            weight = self._ops.vector(self._weights.weight(role, self._layer))
            bias = self._weights.bias(role, self._layer)
            bias = None if bias is None else self._ops.vector(bias)
            return Norm(weight, bias, self._spec.norm_epsilon)

        return self._keep(load)

    def positions(self, count: int) -> Tensor:
        return self._keep(
            lambda: self._ops.vector(self._weights.weight("positions", 0, slice(count)))
        )

    def matrix(self, role: str, outputs: slice = ALL, inputs: slice = ALL) -> Matrix:
        return self._keep(lambda: self._ops.matrix(*self._read(role, outputs, inputs)))

    def qkv(self, queries: slice, kv: slice) -> Matrix:
        read = partial(self._weights.qkv, self._layer, queries, kv)
        return self._keep(lambda: self._ops.stacked_matrix(*read()))

    def gated(self, outputs: slice) -> Matrix:
        def load() -> Matrix:
            gate, gate_bias = self._read("gate", outputs)
            up, up_bias = self._read("up", outputs)
            biases = None if gate_bias is None or up_bias is None else (gate_bias, up_bias)
            return self._ops.gated_matrix(gate, up, biases)

        return self._keep(load)


class _Layer:
    def __init__(
        self, ops: Ops, spec: ModelSpec, shard: ModelShard, load: _Loader, attention: Attention
    ) -> None:
        self._ops, self._spec = ops, spec
        queries, mlp = _part(shard.heads, spec.head_size), _part(shard.mlp)
        self._attention_norm = load.norm("attention_norm")
        self._qkv = load.qkv(queries, _part(shard.kv_heads, spec.head_size))
        self._cache = ops.cache(attention)
        self._attention_out = load.matrix("attention_out", inputs=queries)
        self._mlp_norm = load.norm("mlp_norm")
        self._mlp_in = load.gated(mlp) if spec.gated_mlp else load.matrix("up", mlp)
        self._mlp_out = load.matrix("down", inputs=mlp)

    def forward(self, x: Tensor) -> Tensor:
        ops = self._ops
        qkv = ops.linear(ops.norm(x, self._attention_norm), self._qkv)
        mixed = ops.attention(qkv, self._cache)
        x = ops.add_linear(x, mixed, self._attention_out, self._spec.head_size)
        activate = ops.gated_linear if self._spec.gated_mlp else ops.gelu_linear
        inner = activate(ops.norm(x, self._mlp_norm), self._mlp_in)
        return ops.add_linear(x, inner, self._mlp_out, MLP_BLOCK)


class Decoder:
    """Call `load_layer` once for each of the shard's layers."""

    def __init__(
        self, ops: Ops, spec: ModelSpec, shard: ModelShard, weights: Weights, max_length: int
    ) -> None:
        self._ops, self._spec, self._shard, self._weights = ops, spec, shard, weights
        self._max_length = max_length
        self._layers: list[_Layer] = []
        self.reloads: list[Reload] = []
        load, vocab = _Loader(ops, spec, weights, self.reloads), _part(shard.vocab)
        self._rotations = self._positions = None
        if spec.rope is not None:
            self._rotations = rotation_table(spec.rope, spec.head_size, max_length)
        elif shard.is_first:
            self._positions = load.positions(max_length)
        # The largest weights come first, while there is room to hold them twice.
        if shard.is_first or (shard.is_last and spec.tied_embeddings):
            self._embedding = self._head = load.matrix("embedding", vocab)
        if shard.is_last:
            self._final_norm = load.norm("final_norm")
            if not spec.tied_embeddings:
                self._head = load.matrix("head", vocab)

    def load_layer(self) -> None:
        spec, index = self._spec, self._shard.layers[len(self._layers)]
        load = _Loader(self._ops, spec, self._weights, self.reloads, index)
        attention = Attention(
            self._shard.local_heads(spec),
            self._max_length,
            (spec.windows and spec.windows[index]) or self._max_length,
            self._rotations,
            (load.norm("query_norm"), load.norm("key_norm")) if spec.head_norms else None,
        )
        self._layers.append(_Layer(self._ops, spec, self._shard, load, attention))

    def forward(self, x: Tensor) -> Tensor:
        """From the previous stage's rows, or from the tokens, to this stage's rows."""
        if self._shard.is_first:
            x = self._ops.embed(self._embedding, self._shard.vocab.start)
        if self._positions is not None:
            x = self._ops.add_positions(x, self._positions)
        for layer in self._layers:
            x = layer.forward(x)
        return x

    def logits(self, x: Tensor) -> Tensor:
        """This rank's part of the vocabulary."""
        return self._ops.logits(self._ops.norm(x, self._final_norm), self._head)
