"""A model that can be served: its config, checked against what its files hold."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rankwise.serve._models.families import Family
from rankwise.serve._models.loaders.config import read_config
from rankwise.serve._models.loaders.safetensors import Checksums, SafetensorsReader, sample_checksum
from rankwise.serve._models.loaders.source import ModelSource, weight_files
from rankwise.serve._models.spec import ModelSpec

_ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class ModelInfo:
    source: ModelSource
    family: Family
    spec: ModelSpec
    dtype: str  # as the checkpoint declares it
    files: Checksums = field(default_factory=dict)  # sampled, so that all ranks load the same


def read_model(
    source: ModelSource, trust_remote_code: bool, check: Callable[[ModelInfo], object] | None = None
) -> tuple[ModelInfo, Any]:
    """The model, and transformers' config. `check` runs before any weights are downloaded."""
    family, spec, config = read_config(source, trust_remote_code)
    model = ModelInfo(source, family, spec, str(config.dtype or "float32").removeprefix("torch."))
    if check is not None:
        check(model)
    if not source.has_weights:
        return model, config
    folder = source.folder()
    files = {
        name: sample_checksum(folder / name) for name in weight_files(folder, source.overrides)
    }
    if spec.tied_embeddings and _has_own_head(family, SafetensorsReader(folder, files)):
        spec = replace(spec, tied_embeddings=False)
    return replace(model, spec=spec, files=files), config


def _has_own_head(family: Family, checkpoint: SafetensorsReader) -> bool:
    """transformers unties a saved head that differs from the embedding, whatever the config."""
    keys = {family.short_name(key): key for key in checkpoint.headers}
    names = [family.short_name(f"{family.modules[role]}.weight") for role in ("embedding", "head")]
    if not all(name in keys for name in names):
        return False
    embedding, head = (checkpoint.view(keys[name]) for name in names)
    if embedding.shape != head.shape or head.dim() != 2:
        return True
    pairs = zip(embedding.split(_ROWS_AT_A_TIME), head.split(_ROWS_AT_A_TIME), strict=True)
    return not all(ours.float().equal(its.float()) for ours, its in pairs)
