"""What one layer adds to the residual stream: attention, then an MLP or a mixture of experts."""

from dataclasses import dataclass, replace

from torch import Tensor

from rankwise.serve._kernels.ops import Attention, Branch, Gating, Mixture, Ops
from rankwise.serve._models.layers.loader import LayerLoader, as_slice
from rankwise.serve._models.layers.lora import AdapterSites
from rankwise.serve._models.sharding import MLP_BLOCK, ModelShard
from rankwise.serve._models.spec import ExpertsSpec, ModelSpec


@dataclass(frozen=True)
class LayerContext:
    ops: Ops
    spec: ModelSpec
    shard: ModelShard
    load: LayerLoader
    adapters: AdapterSites


class _Sublayer:
    """The norms on either side of one."""

    def __init__(self, context: LayerContext, name: str) -> None:
        spec, load = context.spec, context.load
        self._ops, self._spec = context.ops, spec
        self._whole_row = slice(0, spec.hidden_size)
        self._pre_norm = load.norm(f"{name}_norm") if spec.pre_norms else None
        post_norm = load.norm(f"{name}_post_norm") if spec.post_norms else None
        self._branch = Branch(post_norm, spec.residual_multiplier)

    def _input(self, residual: Tensor) -> Tensor:
        if self._pre_norm is None:
            return self._ops.as_input(residual)
        return self._ops.norm(residual, self._pre_norm)


class SelfAttention(_Sublayer):
    def __init__(self, context: LayerContext, attention: Attention) -> None:
        super().__init__(context, "attention")
        spec, shard, load = context.spec, context.shard, context.load
        queries, kv = (as_slice(each, spec.head_size) for each in (shard.heads, shard.kv_heads))
        if spec.head_norms:
            norms = load.norm("query_norm"), load.norm("key_norm")
            attention = replace(attention, head_norms=norms)
        self._norms_across_heads = None
        if spec.norms_across_heads:
            self._norms_across_heads = load.norm("query_norm", queries), load.norm("key_norm", kv)
        self._qkv = load.qkv(queries, kv)
        self._cache = self._ops.cache(attention)
        self._out = load.matrix("attention_out", inputs=queries)
        add, row = context.adapters.add, self._whole_row
        self._qkv_adapters = add(load.layer, row, query=queries, key=kv, value=kv)
        self._out_adapters = add(load.layer, queries, attention_out=row)

    def forward(self, residual: Tensor) -> Tensor:
        ops, heads, x = self._ops, self._cache.attention.heads, self._input(residual)
        qkv = ops.linear(x, self._qkv)
        if self._qkv_adapters is not None:
            qkv = ops.add_adapters(qkv, x, self._qkv_adapters)
        if self._norms_across_heads:
            qkv = ops.norm_across_heads(qkv, heads, self._norms_across_heads)
        mixed = ops.attention(qkv, self._cache)
        return ops.add_linear(
            residual, mixed, self._out, heads.size, self._branch, self._out_adapters
        )


class Mlp(_Sublayer):
    def __init__(self, context: LayerContext) -> None:
        super().__init__(context, "mlp")
        load, inner, row = context.load, as_slice(context.shard.mlp), self._whole_row
        roles = ("gate", "up") if self._spec.gated_mlp else ("up",)
        self._in_adapters = context.adapters.add(load.layer, row, **dict.fromkeys(roles, inner))
        self._out_adapters = context.adapters.add(load.layer, inner, down=row)
        if self._spec.gated_mlp:
            self._in = load.gate_and_up(inner, is_fused=self._in_adapters is None)
        else:
            self._in = load.matrix("up", inner)
        self._out = load.matrix("down", inputs=inner)

    def forward(self, residual: Tensor) -> Tensor:
        ops, spec, x = self._ops, self._spec, self._input(residual)
        if self._in_adapters is None:
            fused = ops.gated_linear if spec.gated_mlp else ops.activated_linear
            inner = fused(x, self._in, spec.activation)
        else:
            adapted = ops.add_adapters(ops.linear(x, self._in), x, self._in_adapters)
            inner = ops.activate(adapted, spec.activation, spec.gated_mlp)
        return ops.add_linear(
            residual, inner, self._out, MLP_BLOCK, self._branch, self._out_adapters
        )


class MixtureOfExperts(_Sublayer):
    def __init__(self, context: LayerContext, experts: ExpertsSpec) -> None:
        super().__init__(context, "mlp")
        shard, load = context.shard, context.load
        gating: Gating = "softmax_of_chosen" if experts.renormalises else "softmax"
        matrices = load.experts("expert_", shard.experts, as_slice(shard.expert_mlp))
        self._mixtures = [
            Mixture(load.router("router"), matrices, shard.experts, experts.per_token, gating)
        ]
        if experts.shared_size:  # a mixture of one
            held = range(bool(shard.shared_mlp))
            matrices = load.experts("shared_", held, as_slice(shard.shared_mlp))
            self._mixtures += [Mixture(load.router("shared_router"), matrices, held, 1, "sigmoid")]

    def forward(self, residual: Tensor) -> Tensor:
        x, activation = self._input(residual), self._spec.activation
        return self._ops.add_experts(
            residual, x, self._mixtures, activation, MLP_BLOCK, self._branch
        )
