"""From a config.json to a family and a shape, as transformers reads it, or to a refusal."""

from collections.abc import Mapping
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._errors import reason_of
from rankwise.serve._models.families import FAMILIES, Family
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._models.spec import ModelSpec

# Each makes transformers build other layers than the rest of the config describes.
_OVERRIDES = ("per_layer_config", "configuration_files")
# transformers only logs a bad one.
_ROPE_NUMBERS = (
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)


def read_config(source: ModelSource, trust_remote_code: bool) -> tuple[Family, ModelSpec, Any]:
    """The family, spec and transformers' config. Downloads only config.json and its code."""
    path, written = source.read_config()
    written = with_overrides(written, source.overrides)
    family = _family_of(source.name, written)
    _check_remote_code(source.name, family, written, trust_remote_code)
    if problem := _unsupported_layers(written):
        raise SetupError(f"{source.name} has {problem}, which is not supported")
    try:
        config = _config_class(source, family, written).from_dict(written)
        config.name_or_path = source.name  # transformers knows some tokenizers' faults by it
        spec = family.spec_of(config)
        problem = _unsupported_setting(family, config) or spec.unsupported()
    except Exception as error:
        what = f"{path}, with --hf-overrides," if source.overrides else path
        raise SetupError(f"{what} is not a valid config: {reason_of(error)}") from error
    if problem:
        raise SetupError(f"{source.name} has {problem}, which is not supported")
    return family, spec, config


def with_overrides(written: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override wins, whichever of transformers' old and new names it and the file use."""
    config = {**written, **overrides}
    if "torch_dtype" in overrides:
        config["dtype"] = overrides.get("dtype", config.pop("torch_dtype"))
    names = ("rope_scaling", "rope_parameters")
    if not overrides.keys() & {*names, "rope_theta"}:
        return config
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
    what = named if named and str(named) not in by_name else f"model of type {kind}"
    raise SetupError(
        f"{name} is a {what}, which is not supported; the supported architectures are: "
        f"{', '.join(by_name)}. Its config.json has model_type {written.get('model_type')!r}"
    )


def _is_foreign(architecture: str) -> bool:
    """Whether it is transformers' class for another family, which contradicts `model_type`."""
    import transformers

    is_ours = architecture.lower().startswith(tuple(family.model_type for family in FAMILIES))
    return not is_ours and architecture in dir(transformers)


def _check_remote_code(name: str, family: Family, written: dict[str, Any], trust: bool) -> None:
    if family.has_remote_config:
        if not trust:
            raise SetupError(
                f"{name} has config code of its own; if you trust it, pass --trust-remote-code"
            )
    elif "AutoModelForCausalLM" in str(written.get("auto_map")):
        import transformers

        # Otherwise transformers too uses its own layers.
        if trust or str(written.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise SetupError(
                f"{name} has model code of its own, which is not supported; if it is a plain "
                f"{family.architecture}, remove auto_map from its config.json"
            )


def _config_class(source: ModelSource, family: Family, written: dict[str, Any]) -> Any:
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not family.has_remote_config:
        return transformers.CONFIG_MAPPING[family.model_type]
    if "AutoConfig" not in written.get("auto_map", {}):
        raise ValueError("its auto_map names no AutoConfig")
    reference = written["auto_map"]["AutoConfig"]
    return get_class_from_dynamic_module(
        reference, source.name, revision=source.revision, **source.hub_options
    )


def _unsupported_layers(written: dict[str, Any]) -> str | None:
    for setting in _OVERRIDES:
        if written.get(setting):
            return f"{setting} in its config"
    if not written.get("is_causal", True):
        return "attention that is not causal (is_causal)"
    rope = written.get("rope_scaling") or written.get("rope_parameters")
    if isinstance(rope, dict) and any(isinstance(value, dict) for value in rope.values()):
        return "rope_parameters for each type of layer"
    return None


def _unsupported_setting(family: Family, config: Any) -> str | None:
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in ("full_attention", "sliding_attention"):
            return f"{kind!r} among its layer_types"
    for setting, supported in family.requires.items():
        if getattr(config, setting) not in supported:
            return f"{setting} set to {getattr(config, setting)!r}"
    return None
