"""A model that can be served: its config, checked against what its files hold."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rankwise.serve._models.families import Family
from rankwise.serve._models.loaders.checkpoint import (
    QUANTIZED,
    CheckpointReader,
    Checksums,
    sample_checksum,
)
from rankwise.serve._models.loaders.config import read_config
from rankwise.serve._models.loaders.gguf import GgufReader, GgufSource, as_stored
from rankwise.serve._models.loaders.quantized_safetensors import QuantizedReader
from rankwise.serve._models.loaders.safetensors import SafetensorsReader
from rankwise.serve._models.loaders.schemes import Scheme, scheme_of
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
    quantization: str | None = None  # the checkpoint's own, such as awq or Q4_K_M
    scheme: Scheme | None = None  # of quantised safetensors
    file_bytes: int = 0

    @property
    def is_gguf(self) -> bool:
        return isinstance(self.source, GgufSource)

    def open(self) -> CheckpointReader:
        folder = self.source.folder()
        if isinstance(self.source, GgufSource):
            return GgufReader(folder, self.files, self.source.header)
        if self.scheme is not None:
            return QuantizedReader(folder, self.files, self.scheme)
        return SafetensorsReader(folder, self.files)


def read_model(
    source: ModelSource, trust_remote_code: bool, check: Callable[[ModelInfo], object] | None = None
) -> tuple[ModelInfo, Any]:
    """The model, and transformers' config. `check` runs before any safetensors are downloaded."""
    family, spec, config = read_config(source, trust_remote_code)
    dtype = str(config.dtype or "float32").removeprefix("torch.")
    if isinstance(source, GgufSource):
        model = ModelInfo(source, *as_stored(source.header, family, spec), dtype)
        model = replace(model, quantization=source.header.quantization)
    else:
        scheme = scheme_of(source.name, getattr(config, "quantization_config", None))
        method = scheme.method if scheme else None
        model = ModelInfo(source, family, spec, dtype, quantization=method, scheme=scheme)
    if check is not None:
        check(model)
    return (_with_files(model) if source.has_weights else model), config


def _with_files(model: ModelInfo) -> ModelInfo:
    source, folder = model.source, model.source.folder()
    if isinstance(source, GgufSource):
        names = source.header.files
    else:
        names = weight_files(folder, source.overrides)
    files = {name: sample_checksum(folder / name) for name in names}
    size = sum((folder / name).stat().st_size for name in names)
    model = replace(model, files=files, file_bytes=size)
    if model.spec.tied_embeddings and _has_own_head(model.family, model.open()):
        return replace(model, spec=replace(model.spec, tied_embeddings=False))
    return model


def stores_head(model: ModelInfo) -> bool:
    """Whether there are weights to generate with."""
    if model.spec.tied_embeddings or not model.source.has_weights:
        return True
    family = model.family
    head = family.short_name(f"{family.modules['head']}.weight")
    return head in map(family.short_name, model.open().headers)


def _has_own_head(family: Family, checkpoint: CheckpointReader) -> bool:
    """transformers unties a saved head that differs from the embedding, whatever the config."""
    keys = {family.short_name(key): key for key in checkpoint.headers}
    names = [family.short_name(f"{family.modules[role]}.weight") for role in ("embedding", "head")]
    if not all(name in keys for name in names):
        return False
    if any(checkpoint.headers[keys[name]][1] == QUANTIZED for name in names):
        return True
    assert isinstance(checkpoint, SafetensorsReader)  # a GGUF file with a head is never tied
    embedding, head = (checkpoint.view(keys[name]) for name in names)
    if embedding.shape != head.shape or head.dim() != 2:
        return True
    pairs = zip(embedding.split(_ROWS_AT_A_TIME), head.split(_ROWS_AT_A_TIME), strict=True)
    return not all(ours.float().equal(its.float()) for ours, its in pairs)
