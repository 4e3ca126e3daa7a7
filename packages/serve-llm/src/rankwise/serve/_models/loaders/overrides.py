"""A config.json's settings with `--hf-overrides` applied, before transformers reads them."""

from collections.abc import Mapping
from typing import Any

from rankwise.comm import SetupError

# transformers only logs a bad one.
_ROPE_NUMBERS = (
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)
# The older names of the bases, where each type of layer has its own rope.
_BASES = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
_DTYPES = ("dtype", "torch_dtype")
# What a multimodal config says of its text model, outside `text_config`.
_OF_THE_WHOLE = (*_DTYPES, "eos_token_id", "tie_word_embeddings", "quantization_config", "auto_map")


def text_config(
    name: str, written: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The text model's settings in a multimodal config, and their overrides, nested or not."""
    inner, inner_overrides = (each.get("text_config") or {} for each in (written, overrides))
    if not (isinstance(inner, dict) and isinstance(inner_overrides, dict)):
        raise SetupError(f"the text_config of {name} must be a JSON object")
    outer = {key: written[key] for key in _OF_THE_WHOLE if written.get(key) is not None}
    # Only the outer one ties the head, and a dtype may have either spelling on either level.
    hidden = {"tie_word_embeddings", *(_DTYPES if outer.keys() & _DTYPES else ())}
    text = {key: inner[key] for key in inner if key not in hidden} | outer
    return text, {
        key: overrides[key] for key in overrides if key != "text_config"
    } | inner_overrides


def with_overrides(written: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override wins, whichever of transformers' old and new names it and the file use."""
    config = {**written, **overrides}
    if "torch_dtype" in overrides:
        config["dtype"] = overrides.get("dtype", config.pop("torch_dtype"))
    names = ("rope_scaling", "rope_parameters")
    if not overrides.keys() & {*names, *_BASES.values()}:
        return config
    if any(is_by_layer_type(each.get("rope_parameters")) for each in (written, overrides)):
        config.pop("rope_scaling", None)
        return config | {"rope_parameters": _ropes_by_layer_type(written, overrides)}
    old = written.get("rope_scaling") or written.get("rope_parameters") or {}
    new = next((overrides[name] or {} for name in names if name in overrides), old)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return config  # for transformers to refuse
    # A new scaling keeps the model's base, which newer files have among the rope parameters.
    bases = [each["rope_theta"] for each in (overrides, new, old, written) if "rope_theta" in each]
    base = {"rope_theta": bases[0]} if bases else {}
    for key, value in (new | base).items():
        if key in _ROPE_NUMBERS and not (isinstance(value, int | float) and value > 0):
            raise SetupError(f"{key} in --hf-overrides must be a number above 0, not {value!r:.80}")
    config.pop("rope_parameters", None)
    config["rope_scaling"] = {key: new[key] for key in new if key != "rope_theta"} or None
    return config | base


def is_by_layer_type(rope: object) -> bool:
    return isinstance(rope, dict) and any(isinstance(value, dict) for value in rope.values())


def _ropes_by_layer_type(
    written: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    def own(config: Mapping[str, Any], kind: str) -> dict[str, Any]:
        """What bears on one type of layer, spelled as if there were no other."""
        found = {"rope_theta": config[_BASES[kind]]} if _BASES[kind] in config else {}
        for name in ("rope_parameters", "rope_scaling"):
            if is_by_layer_type(config.get(name)):
                found |= {name: config[name][kind]} if kind in config[name] else {}
            elif name in config and kind == "full_attention":
                found[name] = config[name]
        return found

    ropes = {}
    for kind in _BASES:
        flat = with_overrides(own(written, kind), own(overrides, kind))
        rope = flat.get("rope_scaling") or flat.get("rope_parameters") or {}
        base = {"rope_theta": flat["rope_theta"]} if "rope_theta" in flat else {}
        ropes[kind] = base | rope if isinstance(rope, dict) else rope
    return ropes
