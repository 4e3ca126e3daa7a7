"""From a config.json to a family and a shape, as transformers reads it, or to a refusal."""

from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._errors import reason_of
from rankwise.serve._models.families import FAMILIES, Family
from rankwise.serve._models.loaders.overrides import is_by_layer_type, text_config, with_overrides
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._models.spec import ModelSpec

# Each makes transformers build other layers than the rest of the config describes.
_OVERRIDES = ("per_layer_config", "configuration_files")
_DIVISORS = ("logits_scaling", "query_pre_attn_scalar", "decoder_sparse_step")


def read_config(source: ModelSource, trust_remote_code: bool) -> tuple[Family, ModelSpec, Any]:
    """The family, spec and transformers' config. Downloads only config.json and its code."""
    path, written = source.read_config()
    family = _family_of(source.name, {**written, **source.overrides})
    overrides = source.overrides
    if family.text_model_type:
        written, overrides = text_config(source.name, written, overrides)
    written = with_overrides(written, overrides)
    _check_remote_code(source.name, family, written, trust_remote_code)
    if problem := _unsupported_layers(family, written):
        raise SetupError(f"{source.name} has {problem}, which is not supported")
    try:
        config = _config_class(source, family, written).from_dict(written)
        config.name_or_path = source.name  # transformers knows some tokenizers' faults by it
        spec = family.spec_of(config)
        problem = (
            _unsupported_setting(family, config)
            or _unsupported_ropes(family, spec)
            or spec.unsupported()
        )
    except Exception as error:
        what = f"{path}, with --hf-overrides," if source.overrides else path
        raise SetupError(f"{what} is not a valid config: {reason_of(error)}") from error
    if problem:
        raise SetupError(f"{source.name} has {problem}, which is not supported")
    return family, spec, config


def _family_of(name: str, written: dict[str, Any]) -> Family:
    """As in transformers, `model_type` decides: wrappers and subclasses rename architectures."""
    import transformers

    kind, named = str(written.get("model_type")), written.get("architectures") or None
    named = named[0] if isinstance(named, list) else named
    if kind == "mistral" and "layer_types" in written:
        kind = "ministral"
    by_type = {family.model_type: family for family in FAMILIES}
    by_name = {family.architecture: family for family in FAMILIES}
    if kind in by_type and not (named and _is_foreign(str(named))):
        return by_type[kind]
    if kind not in transformers.CONFIG_MAPPING and str(named) in by_name:
        return by_name[str(named)]
    if _is_encoder(kind, f"{named} {written.get('auto_map')}"):
        raise SetupError(
            f"{name} is an encoder model ({named or kind}), and encoders are not supported; for "
            "embeddings, take a decoder embedding model, such as Qwen/Qwen3-Embedding-0.6B"
        )
    what = named if named and str(named) not in by_name else f"model of type {kind}"
    raise SetupError(
        f"{name} is a {what}, which is not supported; the supported architectures are: "
        f"{', '.join(by_name)}. Its config.json has model_type {written.get('model_type')!r}"
    )


def _is_encoder(model_type: str, classes: str) -> bool:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )

    if model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return model_type not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    # Those with code of their own, and the first half of a T5.
    return "bert" in model_type or "ForMaskedLM" in classes or "EncoderModel" in classes


def _is_foreign(architecture: str) -> bool:
    """Whether it is transformers' class for another family, which contradicts `model_type`."""
    import transformers

    is_ours = architecture.lower().startswith(tuple(family.model_type for family in FAMILIES))
    return not is_ours and architecture in dir(transformers)


def _check_remote_code(name: str, family: Family, written: dict[str, Any], trust: bool) -> None:
    code = written.get("auto_map")
    if family.has_remote_config:
        if not trust:
            raise SetupError(
                f"{name} has config code of its own; if you trust it, pass --trust-remote-code"
            )
    elif "AutoModelForCausalLM" in str(code) and not _is_published_code(family, code):
        import transformers

        # Otherwise transformers too uses its own layers.
        if trust or str(written.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise SetupError(
                f"{name} has model code of its own, which is not supported; if it is a plain "
                f"{family.architecture}, remove auto_map from its config.json"
            )


def _is_published_code(family: Family, auto_map: object) -> bool:
    """A fine-tune names it in its base model's repository, as `owner/name--module.Class`."""
    named = auto_map.get("AutoModelForCausalLM") if isinstance(auto_map, dict) else None
    return str(named).rpartition("--")[2] == family.published_code


def _config_class(source: ModelSource, family: Family, written: dict[str, Any]) -> Any:
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not family.has_remote_config:
        return transformers.CONFIG_MAPPING[family.text_model_type or family.model_type]
    if "AutoConfig" not in written.get("auto_map", {}):
        raise ValueError("its auto_map names no AutoConfig")
    reference = written["auto_map"]["AutoConfig"]
    return get_class_from_dynamic_module(
        reference, source.name, revision=source.revision, **source.hub_options
    )


def _unsupported_layers(family: Family, written: dict[str, Any]) -> str | None:
    for setting in _OVERRIDES:
        if written.get(setting):
            return f"{setting} in its config"
    if not written.get("is_causal", True):
        return "attention that is not causal (is_causal)"
    for setting in _DIVISORS:
        if isinstance(value := written.get(setting), int | float) and not value > 0:
            return f"{setting} set to {value}"
    scaling, rope = written.get("rope_scaling"), written.get("rope_parameters")
    if not family.has_ropes_by_layer_type:
        is_nested = is_by_layer_type(scaling or rope)
        return "rope_parameters for each type of layer" if is_nested else None
    # transformers would take either, and then rotate as if it weren't there.
    if rope and not is_by_layer_type(rope):
        return "one set of rope_parameters in place of one for each type of layer"
    if isinstance(scaling, dict) and scaling and "rope_type" not in scaling:
        return "a rope_scaling without a rope_type"
    return None


def _unsupported_setting(family: Family, config: Any) -> str | None:
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in ("full_attention", "sliding_attention"):
            return f"{kind!r} among its layer_types"
    for setting, supported in family.requires.items():
        if getattr(config, setting) not in supported:
            return f"{setting} set to {getattr(config, setting)!r}"
    return None


def _unsupported_ropes(family: Family, spec: ModelSpec) -> str | None:
    for rope in filter(None, spec.layer_ropes or [spec.rope]):
        if rope.get("partial_rotary_factor", 1) != 1 and not family.has_partial_rotary:
            return f"a partial rotary embedding (partial_rotary_factor) in a {family.architecture}"
        if rope["rope_type"] == "longrope" and rope != spec.rope:
            return "a longrope of their own in its sliding layers"
    return None
