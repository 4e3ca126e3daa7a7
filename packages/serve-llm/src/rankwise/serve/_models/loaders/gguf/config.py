"""A GGUF file's model, as a config.json would describe it."""

import math

from rankwise.comm import SetupError
from rankwise.serve._models.loaders.gguf.architectures import (
    Architecture,
    Config,
    architecture_of,
    head_size,
)
from rankwise.serve._models.loaders.gguf.blocks import FLOAT_TYPES
from rankwise.serve._models.loaders.gguf.header import GgufHeader
from rankwise.serve._models.loaders.gguf.rope import rope_config
from rankwise.serve._models.loaders.gguf.settings import GgufSettings

_MOST_LAYERS = 1024


def config_of(header: GgufHeader) -> Config:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise SetupError(f"{header.path} is not a model, but of type {kind!r:.80}; name the model")
    architecture, settings = architecture_of(header), GgufSettings(header)
    if (embedding := header.tensors.get("token_embd.weight")) is None:
        raise header.invalid("lacks the weight token_embd.weight")
    if (layers := settings.count("block_count")) > min(len(header.tensors), _MOST_LAYERS):
        raise header.invalid(f"has too few weights for {layers} layers")
    is_gpt2 = architecture.model_type == "gpt2"
    config = {
        "model_type": architecture.model_type,
        "dtype": str(FLOAT_TYPES[_float_type(header)]).removeprefix("torch."),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
        **(_gpt2(settings) if is_gpt2 else _llama_like(settings, architecture)),
        **architecture.own_config(settings),
    }
    settings.require("attention.value_length", head_size(settings))
    if not architecture.rotates_part:
        settings.require("rope.dimension_count", head_size(settings))
    window = settings.count("attention.sliding_window", 0)
    if "sliding_window" not in config and 0 < window < settings.count("context_length"):
        raise settings.refusal("attention.sliding_window")
    settings.count("pooling_type", 0)  # `loaders/pooling.py` acts on it
    settings.refuse_others()
    return config


def _gpt2(settings: GgufSettings) -> Config:
    settings.require("attention.head_count_kv", settings.count("attention.head_count"))
    return {
        "n_layer": settings.count("block_count"),
        "n_embd": settings.count("embedding_length"),
        "n_inner": settings.count("feed_forward_length"),
        "n_head": settings.count("attention.head_count"),
        "n_positions": settings.count("context_length"),
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
    }


def _llama_like(settings: GgufSettings, architecture: Architecture) -> Config:
    heads, size = settings.count("attention.head_count"), head_size(settings)
    rotated = settings.count("rope.dimension_count", size)
    config = {
        "num_hidden_layers": settings.count("block_count"),
        "hidden_size": settings.count("embedding_length"),
        "intermediate_size": settings.count("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": size,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        **rope_config(settings, rotated),
    }
    if architecture.rotates_part and rotated != size:
        if not 0 < rotated < size:
            raise settings.invalid("rope.dimension_count")
        # Rounded up, as its product with the head size will be rounded down.
        config["partial_rotary_factor"] = math.nextafter(rotated / size, 1)
    return config


def _float_type(header: GgufHeader) -> str:
    """A quantised model computes as one in float16 does, as in llama.cpp."""
    return "F16" if header.quantization else header.commonest(FLOAT_TYPES) or "F16"
