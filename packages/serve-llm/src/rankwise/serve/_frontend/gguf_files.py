"""Writing out what a GGUF file says about text, as the files that a model's folder would have."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rankwise.serve._frontend.gguf_tokenizer import GgufVocabulary, tokenizer_json
from rankwise.serve._models.loaders.gguf import GgufHeader, GgufSource
from rankwise.serve._models.loaders.source import ModelSource

_Writer = Callable[[GgufHeader, GgufVocabulary], dict[str, Any]]

_SAMPLING = {
    **{name: name for name in ("top_k", "top_p", "min_p")},
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
}
# A file has room for one end token of each kind, so llama.cpp also knows the others by their text.
_END_TEXTS = """
    <|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|endoftext|> </s> <|end|> <end_of_turn> <eos>
"""
_TEMPLATE = "tokenizer.chat_template"


def tokenizer_folder(source: ModelSource) -> AbstractContextManager[Path]:
    return _folder(source, {"tokenizer.json": tokenizer_json, "tokenizer_config.json": _settings})


def generation_folder(source: ModelSource) -> AbstractContextManager[Path]:
    return _folder(source, {"generation_config.json": _generation_config})


@contextmanager
def _folder(source: ModelSource, files: Mapping[str, _Writer]) -> Iterator[Path]:
    """The model's own folder or, for GGUF, one that has those files until the block ends."""
    if not isinstance(source, GgufSource):
        yield source.folder()
        return
    header, vocabulary = source.header, GgufVocabulary(source.header)
    with tempfile.TemporaryDirectory(prefix=f"{header.path.name[:50]}-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(msgspec.json.encode(content(header, vocabulary)))
        yield Path(folder)


def _generation_config(header: GgufHeader, vocabulary: GgufVocabulary) -> dict[str, Any]:
    named = [vocabulary.special(kind) for kind in ("eos", "eot", "eom")]
    known = [text for text in _END_TEXTS.split() if text in vocabulary.control]
    config: dict[str, Any] = {"eos_token_id": [vocabulary.ids[x] for x in named + known if x]}
    for its, ours in _SAMPLING.items():
        if (value := header.metadata.get(f"general.sampling.{its}")) is not None:
            # Stored in float32, 0.7 would be 0.699999988.
            config[ours] = float(f"{value:.7g}") if isinstance(value, float) else value
    return config


def _settings(header: GgufHeader, vocabulary: GgufVocabulary) -> dict[str, Any]:
    kinds = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    templates = [
        {"name": key.removeprefix(_TEMPLATE)[1:] or "default", "template": header.get(key, str)}
        for key in header.metadata
        if f"{key}.".startswith(f"{_TEMPLATE}.")
    ]
    return {
        "tokenizer_class": "TokenizersBackend",
        **{f"{ours}_token": vocabulary.special(its) for ours, its in kinds.items()},
        "chat_template": templates[0]["template"] if len(templates) == 1 else templates or None,
    }
