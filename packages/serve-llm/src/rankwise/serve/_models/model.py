"""From a config.json to a model that can be served, or to the reason why it can't."""

from dataclasses import dataclass
from typing import Any

from rankwise.serve._errors import SetupError
from rankwise.serve._models.families import FAMILIES, Family
from rankwise.serve._models.source import ModelSource, read_json
from rankwise.serve._models.spec import ModelSpec


@dataclass(frozen=True)
class Model:
    source: ModelSource
    family: Family
    spec: ModelSpec
    dtype: str  # as the checkpoint declares it


def read_model(source: ModelSource, trust_remote_code: bool) -> tuple[Model, Any]:
    """The model, and transformers' config. One that can't be served costs no download."""
    path = source.config_path()
    written = read_json(path)
    family = _family_of(source.name, written)
    if written.get("quantization_config"):
        raise SetupError(
            f"{source.name} is quantised, which is not supported; use unquantised weights"
        )
    if family.has_remote_config and not trust_remote_code:
        raise SetupError(
            f"{source.name} has config code of its own; if you trust it, pass --trust-remote-code"
        )
    try:
        config = _config_class(source, family, written).from_dict(written)
        spec = family.spec_of(config)
        problem = spec.unsupported()
    except Exception as error:
        reason = " ".join(str(error).split())
        raise SetupError(f"{path} is not a valid config: {reason}") from error
    for setting, supported in family.requires.items():
        if getattr(config, setting) not in supported:
            problem = f"{setting} set to {getattr(config, setting)!r}"
    if problem:
        raise SetupError(f"{source.name} has {problem}, which is not supported")
    dtype = str(config.dtype or "float32").removeprefix("torch.")
    return Model(source, family, spec, dtype), config


def _family_of(name: str, written: dict[str, Any]) -> Family:
    named = written.get("architectures") or written.get("model_type", "an unnamed architecture")
    named = named[0] if isinstance(named, list) else named
    for family in FAMILIES:
        if named in (family.architecture, family.model_type):
            return family
    raise SetupError(
        f"{name} is a {named}, which is not supported; the supported architectures are: "
        + ", ".join(family.architecture for family in FAMILIES)
    )


def _config_class(source: ModelSource, family: Family, written: dict[str, Any]) -> Any:
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not family.has_remote_config:
        return transformers.CONFIG_MAPPING[family.model_type]
    if "AutoConfig" not in written.get("auto_map", {}):
        raise ValueError("its auto_map names no AutoConfig")
    reference = written["auto_map"]["AutoConfig"]
    return get_class_from_dynamic_module(reference, source.name, revision=source.revision)
