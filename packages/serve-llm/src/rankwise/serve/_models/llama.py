"""One rank's part of a Llama model."""

import torch
from torch import Tensor

from rankwise.serve._kernels.ops import Matrix, Ops
from rankwise.serve._models.checkpoint import Checkpoint
from rankwise.serve._models.rotary import rotation_table
from rankwise.serve._models.sharding import MLP_BLOCK, Shard
from rankwise.serve._models.spec import ModelSpec

_EMBEDDING, _FINAL_NORM, _HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def check_weights(spec: ModelSpec, checkpoint: Checkpoint) -> None:
    hidden, queries, kv = (
        spec.hidden_size,
        spec.heads * spec.head_size,
        spec.kv_heads * spec.head_size,
    )
    linears = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (spec.mlp_size, hidden),
        "mlp.up_proj": (spec.mlp_size, hidden),
        "mlp.down_proj": (hidden, spec.mlp_size),
    }
    shapes: dict[str, tuple[int, ...]] = {
        _EMBEDDING: (spec.vocab_size, hidden),
        _FINAL_NORM: (hidden,),
    }
    if not spec.tied_embeddings:
        shapes[_HEAD] = shapes[_EMBEDDING]
    # A tied head may be saved anyway, and older checkpoints hold the rotary frequencies.
    optional = {_HEAD}
    for prefix in (f"model.layers.{index}" for index in range(spec.layers)):
        optional.add(f"{prefix}.self_attn.rotary_emb.inv_freq")
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{prefix}.{norm}.weight"] = (hidden,)
        for name, shape in linears.items():
            shapes[f"{prefix}.{name}.weight"] = shape
            if spec.mlp_bias if name.startswith("mlp") else spec.attention_bias:
                shapes[f"{prefix}.{name}.bias"] = shape[:1]
    checkpoint.check(shapes, optional)


class _Layer:
    def __init__(
        self,
        ops: Ops,
        spec: ModelSpec,
        shard: Shard,
        checkpoint: Checkpoint,
        index: int,
        rotations: Tensor,
    ) -> None:
        self._ops, self._spec = ops, spec

        def read(name: str, *ranges: range) -> Tensor:
            return checkpoint.read(f"model.layers.{index}.{name}", *ranges)

        def by_inputs(name: str, inputs: range, has_bias: bool) -> Matrix:
            weight = read(f"{name}.weight", range(spec.hidden_size), inputs)
            return ops.matrix(weight, read(f"{name}.bias") if has_bias else None)

        queries, kv = (
            range(heads.start * spec.head_size, heads.stop * spec.head_size)
            for heads in (shard.heads, shard.kv_heads)
        )

        def qkv(kind: str) -> Tensor:
            parts = {"q": queries, "k": kv, "v": kv}
            return torch.cat(
                [read(f"self_attn.{p}_proj.{kind}", rows) for p, rows in parts.items()]
            )

        def gate_and_up(kind: str) -> tuple[Tensor, Tensor]:
            return read(f"mlp.gate_proj.{kind}", shard.mlp), read(f"mlp.up_proj.{kind}", shard.mlp)

        self._attention_norm = ops.vector(read("input_layernorm.weight"))
        self._qkv = ops.matrix(qkv("weight"), qkv("bias") if spec.attention_bias else None)
        self._cache = ops.cache(shard.local_heads(spec), rotations)
        self._attention_out = by_inputs("self_attn.o_proj", queries, spec.attention_bias)
        self._mlp_norm = ops.vector(read("post_attention_layernorm.weight"))
        self._mlp_in = ops.gated_matrix(
            *gate_and_up("weight"), gate_and_up("bias") if spec.mlp_bias else None
        )
        self._mlp_out = by_inputs("mlp.down_proj", shard.mlp, spec.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        ops, epsilon = self._ops, self._spec.norm_epsilon
        qkv = ops.linear(ops.rms_norm(x, self._attention_norm, epsilon), self._qkv)
        x = ops.add_linear(
            x, ops.attention(qkv, self._cache), self._attention_out, self._spec.head_size
        )
        inner = ops.gated_linear(ops.rms_norm(x, self._mlp_norm, epsilon), self._mlp_in)
        return ops.add_linear(x, inner, self._mlp_out, MLP_BLOCK)


class Llama:
    def __init__(
        self, ops: Ops, spec: ModelSpec, shard: Shard, checkpoint: Checkpoint, max_length: int
    ) -> None:
        self._ops, self._spec, self._shard = ops, spec, shard
        rotations = rotation_table(spec.rope, spec.head_size, max_length)
        self._layers = [_Layer(ops, spec, shard, checkpoint, i, rotations) for i in shard.layers]
        if shard.is_first:
            self._embedding = ops.matrix(checkpoint.read(_EMBEDDING, shard.vocab))
        if shard.is_last:
            self._final_norm = ops.vector(checkpoint.read(_FINAL_NORM))
            if spec.tied_embeddings and shard.is_first:
                self._head = self._embedding
            else:
                name = _EMBEDDING if spec.tied_embeddings else _HEAD
                self._head = ops.matrix(checkpoint.read(name, shard.vocab))

    def forward(self, x: Tensor) -> Tensor:
        """From the previous stage's rows, or from the tokens, to this stage's rows."""
        if self._shard.is_first:
            x = self._ops.embed(self._embedding, self._shard.vocab.start)
        for layer in self._layers:
            x = layer.forward(x)
        return x

    def logits(self, x: Tensor) -> Tensor:
        """This rank's part of the vocabulary."""
        return self._ops.linear(
            self._ops.rms_norm(x, self._final_norm, self._spec.norm_epsilon), self._head
        )
