"""What MODEL stands for: weights, perhaps an adapter on them, and what they can be asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._frontend.tokenizer_files import tokenizer_source
from rankwise.serve._log import logger
from rankwise.serve._models.loaders import pooling
from rankwise.serve._models.loaders.adapter_config import read_adapter_config
from rankwise.serve._models.loaders.gguf import GgufSource, source_of
from rankwise.serve._models.loaders.model_info import ModelInfo, read_model, stores_head
from rankwise.serve._models.loaders.pooling import PoolingSpec
from rankwise.serve._models.loaders.source import ModelSource, holds_model

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


@dataclass(frozen=True)
class ModelFiles:
    model: ModelInfo
    config: Any  # transformers'
    tokenizer: ModelSource
    adapter: Path | None  # applies to each request that names no other
    pooling: PoolingSpec | str  # or why the model gives no embeddings


def find_model(name: str, options: EngineOptions) -> ModelFiles:
    overrides = pooling.pooler_overrides(options.pooler_config or {})
    find = partial(
        source_of,
        has_weights=options.load_format != "dummy",
        download_dir=options.download_dir,
        token=options.hf_token,
        overrides=options.hf_overrides,
    )
    source = find(name, options.revision)
    adapter = None if isinstance(source, GgufSource) else source.adapter_folder()
    read = partial(
        read_model, trust_remote_code=options.trust_remote_code, check=partial(make_plan, options)
    )
    # As in transformers, only a local folder's own weights win over the base that it names.
    if adapter is None or (source.is_local and holds_model(adapter)):
        model, config = read(source)
    else:
        model, config = _read_base(name, adapter, find, read)
    tokenizer = model.source
    if adapter is not None and any((adapter / each).exists() for each in _TOKENIZER_FILES):
        tokenizer = ModelSource(str(adapter), has_weights=False)
    model, spec = _with_runner(model, config, adapter, options.runner, overrides)
    return ModelFiles(model, config, tokenizer_source(name, tokenizer, options), adapter, spec)


def _read_base(
    name: str,
    adapter: Path,
    find: Callable[[str, str | None], ModelSource],
    read: Callable[[ModelSource], tuple[ModelInfo, Any]],
) -> tuple[ModelInfo, Any]:
    config, remedy = read_adapter_config(adapter), "serve the base model with --lora-modules"
    if not (base := config.base_model_name_or_path):
        raise SetupError(f"{name} is a PEFT adapter with no base_model_name_or_path; {remedy}")
    if (adapter / "config.json").exists():
        logger.warning(
            "The config.json of the adapter %r is not read, but its base model's; give any "
            "difference with --hf-overrides",
            name,
        )
    try:
        source = find(base, None if Path(base).expanduser().exists() else config.revision)
        if not isinstance(source, GgufSource) and source.adapter_folder() is not None:
            raise SetupError("it has an adapter too, and two can't be stacked")
        return read(source)
    except SetupError as error:
        raise SetupError(
            f"{name} is a PEFT adapter for {base:.200}: {error}. If that model is elsewhere, "
            f"{remedy}"
        ) from error


def _with_runner(
    model: ModelInfo, config: Any, adapter: Path | None, runner: str, overrides: dict[str, Any]
) -> tuple[ModelInfo, PoolingSpec | str]:
    """With `auto`, a model embeds if it was saved for that, and generates if it has a head."""
    if runner == "generate":
        return model, "the model was started with --runner generate; use --runner pooling"
    # As AutoModel saves it: LlamaModel, and not LlamaForCausalLM or GPT2LMHeadModel.
    names = map(str, config.architectures or ())
    is_bare = any(each.endswith("Model") and "Head" not in each for each in names)
    is_asked = runner == "pooling" or bool(overrides)
    try:
        written = _written_pooling(model.source, adapter, overrides.get("mode"))
        if written is None and not (is_bare or is_asked):
            return model, "the model is not an embedding model; to pool it, use --runner pooling"
        pooling.check_layers(config, model.family.has_remote_config)
    except SetupError as error:
        if is_asked or not stores_head(model):
            raise
        logger.warning("Serving no embeddings: %s", error)
        return model, str(error)
    spec = pooling.with_overrides(written or PoolingSpec(), overrides, model.spec.hidden_size)
    has_head = runner == "auto" and stores_head(model)
    return replace(model, spec=replace(model.spec, has_head=has_head)), spec


def _written_pooling(source: ModelSource, adapter: Path | None, mode: Any) -> PoolingSpec | None:
    folders = [adapter, None if isinstance(source, GgufSource) else source.folder()]
    if folder := next((x for x in folders if x and (x / pooling.MODULES).exists()), None):
        return pooling.read_pooling(folder, mode)
    return pooling.gguf_pooling(source.header, mode) if isinstance(source, GgufSource) else None
