"""What a PEFT adapter's adapter_config.json says, or why the adapter can't be served."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rankwise.comm import SetupError
from rankwise.serve._errors import reason_of
from rankwise.serve._models.loaders.source import ADAPTER_CONFIG, read_json

T = TypeVar("T")

MERGE = "merge it with PEFT's merge_and_unload, and serve the merged model"

# Labels, and settings of training. A's and B's shapes don't depend on fan_in_fan_out.
_NO_EFFECT = {
    *("peft_type", "task_type", "peft_version", "auto_mapping", "inference_mode", "lora_dropout"),
    *("fan_in_fan_out", "megatron_config", "megatron_core", "runtime_config", "qalora_group_size"),
    *("init_lora_weights", "eva_config", "loftq_config", "corda_config", "astra_config"),
    *("lora_ga_config", "ensure_weight_tying", "merge_weights", "unsloth_fixed"),
}
_LACKING = {
    "use_dora": "DoRA",
    "bias": "trained biases",
    "lora_bias": "a bias in lora_B",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trainable tokens",
    "target_parameters": "LoRA on experts or other bare parameters",
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "replicated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
_OFF: tuple[object, ...] = (None, False, "none", "", [], {})
# The others, such as PiSSA and OLoRA, take part of the base weights into the adapter.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig(msgspec.Struct, frozen=True):
    """The defaults are PEFT's. A module is named as in the model that was trained."""

    base_model_name_or_path: str = ""
    revision: str | None = None
    r: int = 8
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []

    def rank_of(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str, layer: int) -> bool:
        """Whether PEFT would adapt the module."""
        wanted, layers = self.target_modules, self.layers_to_transform
        if _selects(self.exclude_modules, module):
            return False
        if wanted not in (None, "all-linear") and not _selects(wanted or [], module):
            return False
        if isinstance(wanted, list) and module in wanted:  # a full name holds in any layer
            return True
        return layer == layers if isinstance(layers, int) else not layers or layer in layers

    def patterns(self) -> list[str]:
        chosen = (self.target_modules, self.exclude_modules)
        by_module = map(_ending, [*self.rank_pattern, *self.alpha_pattern])
        return [*by_module, *(each for each in chosen if isinstance(each, str))]


def _ending(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"


def _by_pattern(values: Mapping[str, T], module: str, default: T) -> T:
    return next((x for key, x in values.items() if re.fullmatch(_ending(key), module)), default)


def _selects(choice: str | list[str], module: str) -> bool:
    if isinstance(choice, str):
        return bool(re.fullmatch(choice, module))
    return any(f".{module}".endswith(f".{name}") for name in choice)


def read_adapter_config(folder: Path) -> AdapterConfig:
    path = folder / ADAPTER_CONFIG
    return parse_adapter_config(read_json(path), f"in {folder}", str(path))


def parse_adapter_config(written: Mapping[str, Any], which: str, path: str) -> AdapterConfig:
    """Errors name the adapter by `which`, and its config by `path`."""
    if problem := _unsupported(written):
        raise SetupError(f"the PEFT adapter {which} {problem}")
    try:
        given = {k: x for k, x in written.items() if x is not None or k in ("r", "lora_alpha")}
        config = msgspec.convert(given, AdapterConfig)
        for pattern in config.patterns():
            re.compile(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise SetupError(f"{path} is not a valid config: {reason_of(error)}") from error
    if min([config.r, *config.rank_pattern.values()]) < 1:
        raise SetupError(f"{path} has a rank below 1, in r or rank_pattern")
    if not all(map(math.isfinite, [config.lora_alpha, *config.alpha_pattern.values()])):
        raise SetupError(f"{path} has a lora_alpha or alpha_pattern that is not finite")
    return config


def _unsupported(written: Mapping[str, Any]) -> str | None:
    if (kind := written.get("peft_type")) != "LORA":
        return f"has peft_type {kind!r:.80}, and only LORA is supported; {MERGE}"
    if (task := written.get("task_type")) not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
        return f"has task_type {task!r:.80}, and Rankwise only generates and embeds"
    init = written.get("init_lora_weights")
    if init is not None and str(init).lower() not in _INITS_THAT_KEEP_THE_BASE:
        return (
            f"has init_lora_weights {init!r:.80}, and so needs other base weights than the "
            f"model's; save it with path_initial_model_for_weight_conversion, or {MERGE}"
        )
    for name, value in written.items():
        if name in _NO_EFFECT or name in AdapterConfig.__struct_fields__ or value in _OFF:
            continue
        if name in _LACKING:
            return f"uses {_LACKING[name]} ({name}), which is not supported; {MERGE}"
        return (
            f"sets {name!r:.80}, which Rankwise doesn't know; remove it from {ADAPTER_CONFIG} if "
            f"it only affects training, or {MERGE}"
        )
    return None
