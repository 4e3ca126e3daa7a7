"""Reading a PEFT adapter's weights, and fitting them to a model's layers."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rankwise.comm import SetupError
from rankwise.serve._adapter import AdapterWeights, LowRank
from rankwise.serve._log import logger
from rankwise.serve._models.families import FAMILIES, Family
from rankwise.serve._models.loaders.adapter_config import MERGE, AdapterConfig, read_adapter_config
from rankwise.serve._models.loaders.checkpoint import as_setup_error
from rankwise.serve._models.loaders.gguf import GgufSource
from rankwise.serve._models.loaders.model_info import ModelInfo
from rankwise.serve._models.loaders.naming import WeightId, roles
from rankwise.serve._models.loaders.pickled import load_pickled
from rankwise.serve._models.loaders.source import ADAPTER_WEIGHTS
from rankwise.serve._models.spec import ModelSpec

_ADAPTED = ("query", "key", "value", "qkv", "attention_out", "gate", "up", "gate_up", "down")
_PEFT_PREFIX = "base_model.model."
# A state dict that was saved by hand still has the adapter's name.
_MATRIX = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_OTHER_BASE = "check that it was trained on this model"


class _Misfit(Exception):
    pass


def read_adapter(folder: Path, model: ModelInfo) -> AdapterWeights:
    config = read_adapter_config(folder)
    return fit_adapter(_tensors(folder), config, model, f"in {folder}")


def fit_adapter(
    tensors: Mapping[str, Tensor], config: AdapterConfig, model: ModelInfo, which: str
) -> AdapterWeights:
    """Messages name the adapter by `which`."""
    try:
        weights, warnings = _fitted(tensors, config, _trained_family(model), model.spec)
    except _Misfit as misfit:
        raise SetupError(f"the PEFT adapter {which} {misfit}") from None
    for warning in warnings:
        logger.warning("The PEFT adapter %s %s", repr(which)[1:-1], warning)
    return weights


def _trained_family(model: ModelInfo) -> Family:
    """The one whose names adapters have. A GGUF model's own family has that format's."""
    model_type = model.family.model_type
    if isinstance(model.source, GgufSource):
        architecture = model.source.header.get("general.architecture", str)
        # These are served as another family. The multimodal Gemma 3 takes text-only names too.
        model_type = architecture if architecture in ("gemma3", "internlm2") else model_type
    return next(each for each in FAMILIES if each.model_type == model_type)


def highest_rank(weights: AdapterWeights) -> int:
    return max(len(each.a) for layer in weights.values() for each in layer.values())


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Copies, since a trainer may write the file again."""
    safe, pickled = (folder / name for name in ADAPTER_WEIGHTS)
    if safe.is_file():
        with as_setup_error(safe, safetensors.SafetensorError, KeyError):  # an unknown dtype
            return safetensors.torch.load(safe.read_bytes())
    if pickled.is_file():
        return load_pickled(pickled, maps=False)
    raise SetupError(
        f"the PEFT adapter in {folder} has no {safe.name} or {pickled.name}; save it with "
        "save_pretrained"
    )


def _fitted(
    tensors: Mapping[str, Tensor], config: AdapterConfig, family: Family, spec: ModelSpec
) -> tuple[AdapterWeights, list[str]]:
    """Also says where the config and the weights disagree. PEFT then uses what both have."""
    places = dict(_places(family, spec))
    pairs = _pairs(tensors, family, places)
    weights: AdapterWeights = {}
    unused = []
    for module, pair in pairs.items():
        role, layer, _ = places[family.short_name(module)]
        if not config.targets(module, layer):
            unused.append(module)
            continue
        whole = _low_rank(module, pair, config, roles(spec, layer)[role].shape)
        for part, low_rank in _unfused(role, whole, family, spec).items():
            if weights.setdefault(layer, {}).setdefault(part, low_rank) is not low_rank:
                raise _Misfit(f"has weights for {module:.200} twice, under two names")
    if not weights:
        raise _Misfit("has no weights for the modules that its config targets; save it again")
    warnings = [
        f"has weights for {x!r:.200}, which its config doesn't target, so they are not used"
        for x in unused[:1]
    ]
    for module in dict.fromkeys(_LAYER_NUMBER.sub("0", each, 1) for each in pairs):
        for layer in range(spec.layers):
            name = _LAYER_NUMBER.sub(str(layer), module, 1)
            place = places.get(family.short_name(name))
            if place and name not in pairs and config.targets(name, layer):
                return weights, [*warnings, f"lacks weights for {name!r:.200}; {_OTHER_BASE}"]
    return weights, warnings


def _places(family: Family, spec: ModelSpec) -> Iterator[tuple[str, WeightId]]:
    """By short name, the model's modules other than its experts."""
    for layer in range(spec.layers):
        present = roles(spec, layer)
        for modules in (family.modules, *family.other_modules):
            for role, module in modules.items():
                if role in present and module.count("{}") < 2:
                    yield family.short_name(module.format(layer)), WeightId(role, layer)


def _pairs(
    tensors: Mapping[str, Tensor], family: Family, places: Mapping[str, WeightId]
) -> dict[str, dict[str, Tensor]]:
    """Each module's A and B."""
    pairs: dict[str, dict[str, Tensor]] = {}
    for key in sorted(tensors):
        name = key.removeprefix(_PEFT_PREFIX)
        if family.short_name(name).startswith(family.ignored_prefixes):
            continue
        matrix = _MATRIX.fullmatch(name)
        place = places.get(family.short_name(matrix[1])) if matrix else None
        if not (matrix and place and place.role in _ADAPTED):
            raise _Misfit(f"has {key:.200}, {_why_not(family.short_name(name), places)}")
        pairs.setdefault(matrix[1], {})[matrix[2]] = tensors[key]
    return pairs


def _why_not(name: str, places: Mapping[str, WeightId]) -> str:
    role = next((x.role for module, x in places.items() if name.startswith(f"{module}.")), "")
    if role in ("embedding", "head", "positions"):
        return f"and adapting the embeddings or lm_head is not supported; {MERGE}"
    if "router" in role:
        return f"and adapting a router is not supported; {MERGE}"
    if "expert" in name or role.startswith(("expert", "shared_")):
        return f"and adapting experts is not supported; {MERGE}"
    if role:
        return f"and only lora_A and lora_B of attention and the MLP are supported; {MERGE}"
    return f"which the model has no place for; {_OTHER_BASE}"


def _low_rank(
    module: str, pair: Mapping[str, Tensor], config: AdapterConfig, shape: tuple[int, ...]
) -> LowRank:
    (outputs, inputs), rank = shape, config.rank_of(module)
    matrices = []
    for letter, wanted in (("A", (rank, inputs)), ("B", (outputs, rank))):
        name = f"{module:.200}.lora_{letter}"
        if (matrix := pair.get(letter)) is None:
            raise _Misfit(f"lacks {name}; save it again")
        if matrix.shape != wanted or not matrix.is_floating_point():
            raise _Misfit(
                f"has {name} as {tuple(matrix.shape)} of {matrix.dtype}, where this model and a "
                f"rank of {rank} need the shape {wanted} of floats; {_OTHER_BASE}"
            )
        matrices.append(matrix.float().contiguous())
        if not torch.isfinite(matrices[-1]).all():
            raise _Misfit(f"has values in {name} that are not finite; use an earlier checkpoint")
    return LowRank(matrices[0], matrices[1], config.scale_of(module))


def _unfused(role: str, whole: LowRank, family: Family, spec: ModelSpec) -> dict[str, LowRank]:
    """Each part of a fused module has its own rows of B, and all of A."""
    if role == "qkv":
        assert family.qkv_rows is not None
        parts = [whole.b[list(rows)] for rows in family.qkv_rows(spec)]
        by_role = dict(zip(("query", "key", "value"), parts, strict=True))
    elif role == "gate_up":
        by_role = dict(zip(("gate", "up"), whole.b.chunk(2), strict=True))
    else:
        return {role: whole}
    return {part: LowRank(whole.a, b, whole.scale) for part, b in by_role.items()}
