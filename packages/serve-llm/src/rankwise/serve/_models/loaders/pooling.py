"""How a model's hidden states become an embedding, as its sentence-transformers files say."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from rankwise.comm import SetupError
from rankwise.serve._models.loaders.gguf import GgufHeader
from rankwise.serve._models.loaders.source import inside_folder, read_json, read_json_value
from rankwise.serve._step import Pooling

MODULES = "modules.json"

_MODES: dict[str, Pooling] = {"lasttoken": "last", "mean": "mean"}
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}
_OLD_MODE = re.compile(r"pooling_mode_(.+?)(_tokens?)?")
_PLAIN_FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
_BIDIRECTIONAL = re.compile("Bi[A-Z]|Bidirectional|Encoder")
_POOLER_KEYS = "pooling_type, normalize and dimensions"


class UnsupportedPooling(SetupError):
    """The model's files ask for an embedding that Rankwise can't compute."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the model's embeddings need {what}, which is not supported")


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    """The defaults are vLLM's, for a model whose files say nothing."""

    mode: Pooling = "last"
    normalises: bool = True
    dimensions: int | None = None  # kept before normalising
    truncate_dim: int | None = None  # kept after it, unless `dimensions` are asked for
    prompt: str = ""  # goes before every text
    pools_prompt: bool = True
    # Whether a text becomes a chat's message, with a string or a list of parts as its content.
    message_format: Literal["flat", "structured"] | None = None
    max_tokens: int | None = None
    has_tokenizers_limit: bool = False  # in place of `max_tokens`


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The classes have moved between versions."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type


def read_pooling(folder: Path, mode: Pooling | None) -> PoolingSpec:
    """For a folder that has modules.json. `mode` stands in for the one that the files name."""
    try:
        modules = msgspec.convert(read_json_value(folder / MODULES), list[_Module])
        paths = _module_paths(folder, modules)
        fields = {
            **_pooling_fields(read_json(paths["Pooling"]), mode),
            **_transformer_fields(_read_if_there(folder / "sentence_bert_config.json")),
            **_model_fields(_read_if_there(folder / "config_sentence_transformers.json")),
            "normalises": "Normalize" in paths,
        }
        spec = msgspec.convert(fields, PoolingSpec)
    except (msgspec.ValidationError, AttributeError, TypeError, KeyError) as error:
        raise SetupError(
            f"the sentence-transformers files in {folder} are not valid ({error!r:.200}); save "
            "the model again"
        ) from error
    if "Normalize" in paths:
        normalize = _read_if_there(paths["Normalize"])
        _refuse_settings({k: x for k, x in normalize.items() if x != "sentence_embedding"}, ())
    if spec.prompt and not spec.pools_prompt and (spec.mode, spec.message_format) == ("mean", None):
        raise UnsupportedPooling("a mean that leaves out the default prompt (include_prompt)")
    return spec


def _read_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _module_paths(folder: Path, modules: list[_Module]) -> dict[str, Path]:
    """Each module's config."""
    kinds, usual = [each.kind for each in modules], ["Transformer", "Pooling", "Normalize"]
    if others := [kind for kind in kinds if kind not in usual]:
        raise UnsupportedPooling(f"a {others[0]:.80} module ({MODULES})")
    if kinds not in (usual, usual[:2]) or modules[0].path not in ("", "."):
        raise UnsupportedPooling(f"the modules {kinds!s:.200} as {MODULES} lays them out")
    return {
        each.kind: folder / inside_folder(each.path, folder / MODULES) / "config.json"
        for each in modules[1:]
    }


def _pooling_fields(config: Mapping[str, Any], mode: Pooling | None) -> dict[str, Any]:
    old = {key: match[1] for key in config if (match := _OLD_MODE.fullmatch(key))}
    named = config.get("pooling_mode") or [old[key] for key in old if config[key]] or "mean"
    sizes = ("embedding_dimension", "word_embedding_dimension")
    _refuse_settings(config, {*old, *sizes, "pooling_mode", "include_prompt"})
    return {
        "mode": mode or _mode(named if isinstance(named, str) else " and ".join(named)),
        "pools_prompt": config.get("include_prompt", True),
    }


def _mode(name: str) -> Pooling:
    if name not in _MODES:
        raise UnsupportedPooling(f"the pooling mode {name!r:.80}, and not lasttoken or mean")
    return _MODES[name]


def _transformer_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    usual = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
    unusual = {key: value for key, value in config.items() if usual.get(key) != value}
    _refuse_settings(unusual, {"max_seq_length", "modality_config", "unpad_inputs"})
    # A model that has the message modality sends plain texts through its chat template too.
    modalities = config.get("modality_config") or {"text": _PLAIN_FORWARD}
    used = dict(modalities.get("message") or modalities["text"])
    form = used.pop("format", "flat")
    if used != _PLAIN_FORWARD:
        raise UnsupportedPooling(f"{used!s:.200} (modality_config)")
    most = config.get("max_seq_length")
    return {
        "message_format": form if "message" in modalities else None,
        "max_tokens": most,
        "has_tokenizers_limit": most is None,
    }


def _model_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    if (kind := config.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise UnsupportedPooling(f"a {kind!s:.80}")
    name = config.get("default_prompt_name")
    prompt = None if name is None else config["prompts"][name]
    return {"prompt": prompt or "", "truncate_dim": config.get("truncate_dim")}


def _refuse_settings(config: Mapping[str, Any], known: Collection[str]) -> None:
    for key, value in config.items():
        if value and key not in known:
            raise UnsupportedPooling(f"sentence-transformers' {key:.80} set to {value!r:.80}")


def gguf_pooling(header: GgufHeader, mode: Pooling | None) -> PoolingSpec | None:
    number = header.metadata.get(f"{header.metadata.get('general.architecture')}.pooling_type")
    if not (isinstance(number, int) and number > 0):
        return None
    return PoolingSpec(mode=mode or _mode(_GGUF_MODES.get(number, str(number))))


def check_layers(config: Any, has_remote_config: bool) -> None:
    """Embedding models often keep a decoder's config, and change its attention in their code."""
    if "AutoModel" in (getattr(config, "auto_map", None) or ()) and not has_remote_config:
        raise UnsupportedPooling("model code of its own (AutoModel in auto_map)")
    is_named_so = _BIDIRECTIONAL.search(str(config.architectures))
    if is_named_so or getattr(config, "use_bidirectional_attention", False):
        raise UnsupportedPooling("bidirectional attention")


def pooler_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's --pooler-config, as fields of `PoolingSpec`."""
    fields: dict[str, Any] = {}
    for key, value in given.items():
        if value is None or (key, value) in (("task", "embed"), ("enable_chunked_processing", 0)):
            continue
        if key in ("pooling_type", "seq_pooling_type"):
            name, value, rule = "mode", str(value).lower(), "LAST or MEAN"
            holds = value in _MODES.values()
        elif key in ("normalize", "use_activation"):
            name, holds, rule = "normalises", isinstance(value, bool), "true or false"
        elif key == "dimensions":
            name, holds, rule = key, type(value) is int and value > 0, "a whole number above 0"
        else:
            raise SetupError(
                f"{key!r:.80} in --pooler-config is not supported; the keys are {_POOLER_KEYS}"
            )
        if not holds:
            raise SetupError(f"{key} in --pooler-config must be {rule}, not {given[key]!r:.80}")
        if fields.setdefault(name, value) != value:
            raise SetupError(f"{key} in --pooler-config contradicts its other name; keep one")
    return fields


def with_overrides(spec: PoolingSpec, overrides: Mapping[str, Any], width: int) -> PoolingSpec:
    spec = replace(spec, **overrides)
    if (spec.dimensions or 0) > width:
        raise SetupError(f"dimensions in --pooler-config must be at most the model's {width}")
    return spec
