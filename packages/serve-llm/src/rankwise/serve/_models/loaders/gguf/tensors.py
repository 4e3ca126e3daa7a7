"""How a GGUF file names and arranges a model's weights."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from rankwise.serve._models.families import Family
from rankwise.serve._models.loaders.gguf.architectures import architecture_of, head_size
from rankwise.serve._models.loaders.gguf.header import GgufHeader, GgufTensor
from rankwise.serve._models.loaders.gguf.rope import DIVISORS, LONG_FACTORS, SHORT_FACTORS, factors
from rankwise.serve._models.loaders.gguf.settings import GgufSettings
from rankwise.serve._models.spec import ModelSpec, Rope

_MODULES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "attention_norm": "blk.{}.attn_norm",
    "query": "blk.{}.attn_q",
    "key": "blk.{}.attn_k",
    "value": "blk.{}.attn_v",
    "qkv": "blk.{}.attn_qkv",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "attention_out": "blk.{}.attn_output",
    "attention_post_norm": "blk.{}.post_attention_norm",
    "mlp_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "gate_up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "mlp_post_norm": "blk.{}.post_ffw_norm",
    "final_norm": "output_norm",
    "head": "output",
}
_EXPERT_MODULES = {
    "router": "blk.{}.ffn_gate_inp",
    "shared_router": "blk.{}.ffn_gate_inp_shexp",
    **{f"shared_{x}": f"blk.{{}}.ffn_{x}_shexp" for x in ("gate", "up", "down")},
    # As the first files of Mixtral have them. `unstacked` brings later ones to this form.
    **{f"expert_{x}": f"blk.{{}}.ffn_{x}.{{}}" for x in ("gate", "up", "down")},
}
_EXPERTS = re.compile(r"(blk\.\d+)\.ffn_(gate|up|down)_exps\.weight")
_QKV = re.compile(r"(blk\.\d+)\.attn_qkv\.(weight|bias)")


def as_stored(header: GgufHeader, family: Family, spec: ModelSpec) -> tuple[Family, ModelSpec]:
    """The family under GGUF's names, and the spec with what only the file's tensors tell."""
    has = header.tensors.__contains__
    spec = replace(
        spec,
        qkv_bias=has("blk.0.attn_q.bias") or has("blk.0.attn_qkv.bias"),
        attention_out_bias=has("blk.0.attn_output.bias"),
        mlp_bias=has("blk.0.ffn_down.bias"),
        tied_embeddings=not has("output.weight"),
        norm_offset=0.0,  # the converter has added it
    )
    if has(DIVISORS):
        spec = _with_divisors(spec, factors(header, DIVISORS, spec.head_size))
    modules = {role: _MODULES[role] for role in family.modules if role in _MODULES}
    family = replace(
        family,
        modules=modules | (_EXPERT_MODULES if spec.experts else {}),
        other_modules=(),
        buffers=[DIVISORS, LONG_FACTORS, SHORT_FACTORS],
        is_transposed=False,
        wrapper_prefixes=(),
        ignored_prefixes=(),
    )
    return family, spec


def _with_divisors(spec: ModelSpec, divisors: list[float]) -> ModelSpec:
    def divided(rope: Rope | None) -> Rope | None:
        return rope and rope | {"divisors": divisors}

    by_layer = spec.layer_ropes and tuple(map(divided, spec.layer_ropes))
    return replace(spec, rope=divided(spec.rope), layer_ropes=by_layer)


def interleaved_heads(header: GgufHeader) -> dict[str, int]:
    """The modules whose heads have their two halves interleaved, with the count of heads."""
    if not architecture_of(header).interleaves_heads:
        return {}
    queries, keys = _heads(GgufSettings(header))
    return {"attn_q": queries, "attn_k": keys}


def _heads(settings: GgufSettings) -> tuple[int, int]:
    heads = settings.count("attention.head_count")
    return heads, settings.count("attention.head_count_kv", heads)


def unstacked(header: GgufHeader) -> dict[str, GgufTensor]:
    """The tensors, with each that stacks several weights replaced by those."""
    settings, tensors = GgufSettings(header), {}
    for name, tensor in header.tensors.items():
        for own_name, weight in _weights_in(settings, name, tensor):
            if own_name in tensors:
                raise header.invalid(f"has the weight {own_name} twice")
            tensors[own_name] = weight
    return tensors


def _weights_in(
    settings: GgufSettings, name: str, tensor: GgufTensor
) -> Iterator[tuple[str, GgufTensor]]:
    header, shape = settings.header, tensor.shape
    if (named := _EXPERTS.fullmatch(name)) and (count := settings.count("expert_count", 0)):
        if len(shape) != 3 or shape[0] != count:
            raise header.invalid(f"has {name} as {shape}, not as the matrices of {count} experts")
        names = [f"{named[1]}.ffn_{named[2]}.{expert}.weight" for expert in range(count)]
        yield from zip(names, _cut(tensor, [shape[1:]] * count), strict=True)
    elif (named := _QKV.fullmatch(name)) and not architecture_of(header).has_fused_qkv:
        queries, keys = (heads * head_size(settings) for heads in _heads(settings))
        if shape[:1] != (queries + 2 * keys,) or (len(shape) == 1 and tensor.size % shape[0]):
            raise header.invalid(f"has {name} as {shape}, not as {queries + 2 * keys} rows")
        names = [f"{named[1]}.attn_{kind}.{named[2]}" for kind in "qkv"]
        shapes = [(rows, *shape[1:]) for rows in (queries, keys, keys)]
        yield from zip(names, _cut(tensor, shapes), strict=True)
    elif name.endswith(".ffn_gate_inp_shexp.weight") and len(shape) == 1:  # in older files
        yield name, replace(tensor, shape=(1, *shape))
    else:
        yield name, tensor


def _cut(tensor: GgufTensor, shapes: list[tuple[int, ...]]) -> Iterator[GgufTensor]:
    offset, whole = tensor.offset, math.prod(tensor.shape)
    for shape in shapes:
        size = tensor.size * math.prod(shape) // whole
        yield GgufTensor(tensor.file, offset, size, shape, tensor.type)
        offset += size
