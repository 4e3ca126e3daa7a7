"""InternLM2: Llama under other names, with a config class that comes with the checkpoint."""

from typing import Any

from rankwise.serve._models.families.family import Family, QkvRows
from rankwise.serve._models.families.llama import llama_like
from rankwise.serve._models.spec import ModelSpec


def _spec(config: Any) -> ModelSpec:
    # Remote configs were written for an older transformers, and keep its spelling.
    scaling = getattr(config, "rope_parameters", None) or {}
    kind = scaling.get("type") or scaling.get("rope_type", "default")
    rope = {**scaling, "rope_type": kind, "rope_theta": config.rope_theta}
    return llama_like(config, rope=rope, qkv_bias=config.bias, attention_out_bias=config.bias)


def _qkv_rows(spec: ModelSpec) -> QkvRows:
    """Each KV head has a run of rows: its query heads, then its key, then its value."""
    queries, size = spec.heads // spec.kv_heads * spec.head_size, spec.head_size
    run = queries + 2 * size

    def rows(offset: int, count: int) -> list[int]:
        return [head * run + offset + i for head in range(spec.kv_heads) for i in range(count)]

    return rows(0, queries), rows(queries, size), rows(queries + size, size)


INTERNLM2 = Family(
    architecture="InternLM2ForCausalLM",
    model_type="internlm2",
    spec_of=_spec,
    modules={
        "embedding": "model.tok_embeddings",
        "attention_norm": "model.layers.{}.attention_norm",
        "qkv": "model.layers.{}.attention.wqkv",
        "attention_out": "model.layers.{}.attention.wo",
        "mlp_norm": "model.layers.{}.ffn_norm",
        "gate": "model.layers.{}.feed_forward.w1",
        "up": "model.layers.{}.feed_forward.w3",
        "down": "model.layers.{}.feed_forward.w2",
        "final_norm": "model.norm",
        "head": "output",
    },
    requires={"hidden_act": ("silu", "swish")},
    buffers=["model.layers.{}.attention.rotary_emb.inv_freq"],
    qkv_rows=_qkv_rows,
    has_remote_config=True,
)
