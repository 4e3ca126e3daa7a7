"""The tensors and keys that llama.cpp's converter makes of one of transformers' models."""

import math

import gguf
import torch

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3"}
_INTERLEAVING = ("llama", "granite", "granitemoe", "smollm3")
_ROUTERS = ("mlp.gate.weight", "router.weight", "router.layer.weight")
# From each of GGUF's keys to the config's, where a config has it.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    **{f"yarn_{key}": key for key in ("beta_fast", "beta_slow", "truncate")},
}


def architecture_of(config):
    return _ARCHITECTURES.get(config.model_type, config.model_type.replace("_", ""))


def gguf_name(config, name):
    """The gate and up matrices of experts have one name here, as in transformers."""
    if name.endswith(_ROUTERS):
        return f"blk.{name.split('.')[2]}.ffn_gate_inp.weight"
    if ".experts." in name:
        return f"blk.{name.split('.')[2]}.ffn_{name.split('.')[-1][: -len('_proj')]}_exps.weight"
    (number,) = (
        key for key, its in gguf.MODEL_ARCH_NAMES.items() if its == architecture_of(config)
    )
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    return names.get_name(name, (".weight", ".bias"))


def heads_to_interleave(config, name):
    if architecture_of(config) in _INTERLEAVING and ("q_proj" in name or "k_proj" in name):
        return config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
    return None


def converted_tensors(model, kind):
    """Each tensor's data and type, and the weights that the model has once they are rounded."""
    config, stored, weights = model.config, {}, {}
    for key, weight in model.named_parameters():
        name = gguf_name(config, key)
        is_conv = config.model_type == "gpt2" and ".h." in key and weight.dim() == 2
        offset = config.model_type.startswith("gemma") and key.endswith("norm.weight")
        is_rounded = weight.dim() > 1 and "ffn_gate_inp" not in name
        own = gguf.GGMLQuantizationType[kind if is_rounded else "F32"]
        data = gguf.quantize(((weight.T if is_conv else weight) + offset).contiguous().numpy(), own)
        rounded = torch.tensor(gguf.dequantize(data, own)) - int(offset)
        weights[key] = rounded.T if is_conv else rounded
        if heads := heads_to_interleave(config, key):
            halves = data.reshape(heads, 2, -1, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        if "gate_up_exps" in name:
            halves = data.reshape(len(data), 2, -1, data.shape[-1])
            for index, half in enumerate(["gate", "up"]):
                stored[name.replace("gate_up", half)] = (halves[:, index].copy(), own)
        else:
            stored[name] = (data, own)
    for length in ("long", "short"):
        if factors := getattr(config, "rope_parameters", {}).get(f"{length}_factor"):
            data = torch.tensor(factors, dtype=torch.float32).numpy()
            stored[f"rope_factors_{length}.weight"] = (data, gguf.GGMLQuantizationType.F32)
    return stored, weights


def converted_settings(config):
    """None stands for a key that is left out."""
    settings = {key: getattr(config, name, None) for key, name in _KEYS.items()}
    if config.model_type == "gpt2":
        settings["feed_forward_length"] = config.n_inner or 4 * config.n_embd
    else:
        settings |= _phi3(config) if config.model_type == "phi3" else _rope(config)
    if settings["expert_used_count"]:
        settings["expert_count"] = getattr(config, "num_experts", 0) or config.num_local_experts
    if config.model_type.startswith("gemma"):
        settings["attention.sliding_window"] = config.sliding_window
    if config.model_type == "smollm3":
        settings["attention.rope_pattern"] = [bool(x) for x in config.no_rope_layers]
    return {f"{architecture_of(config)}.{key}": value for key, value in settings.items()}


def _rope(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    scaling = rope if rope["rope_type"] in ("linear", "yarn") else {}
    return {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
        **{f"rope.scaling.{key}": scaling.get(name) for key, name in _ROPE_KEYS.items()},
    }


def _phi3(config):
    rope, trained = config.rope_parameters, config.original_max_position_embeddings
    rotated = int(rope["partial_rotary_factor"] * config.hidden_size) // config.num_attention_heads
    factor = math.sqrt(1 + math.log(config.max_position_embeddings / trained, trained))
    return {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": rotated,
        "rope.scaling.original_context_length": trained,
        "rope.scaling.attn_factor": factor if "long_factor" in rope else None,
        "attention.sliding_window": config.sliding_window or 0,
    }
