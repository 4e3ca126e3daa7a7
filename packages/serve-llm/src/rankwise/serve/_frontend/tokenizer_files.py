"""Having transformers load a tokenizer as its files describe it."""

from pathlib import Path
from typing import Any

import msgspec

from rankwise.comm import SetupError
from rankwise.serve._config import EngineOptions
from rankwise.serve._errors import reason_of
from rankwise.serve._models.loaders.gguf import source_of
from rankwise.serve._models.loaders.source import ModelSource, read_json

_PROBE = "The answer is 42.\nIs it not?"


class _TokenizerFile(msgspec.Struct):
    decoder: msgspec.Raw = msgspec.Raw()


def tokenizer_source(name: str, model: ModelSource, options: EngineOptions) -> ModelSource:
    if not (options.tokenizer or options.tokenizer_revision):
        return model
    return source_of(
        options.tokenizer or name,
        options.tokenizer_revision,
        has_weights=False,
        download_dir=options.download_dir,
        token=options.hf_token,
    )


def load_tokenizer(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    try:
        tokenizer = _load(folder, config, trust_remote_code)
    except Exception as error:
        raise SetupError(
            f"cannot load the tokenizer in {folder} ({_sentencepiece_fault(folder)}"
            f"{reason_of(error)}); fix its files, or name another with --tokenizer"
        ) from error
    # Without its files, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise SetupError(f"{folder} has no tokenizer; name one with --tokenizer")
    return tokenizer


def _load(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    # Where mistral-common is installed, transformers gives Mistral's models a wrapper of it, which
    # takes no chat template. So load the class that they get without mistral-common.
    if getattr(config, "model_type", None) in ("mistral", "ministral") and not _has_code(folder):
        tokenizer = TokenizersBackend.from_pretrained(folder)
    else:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )
    if type(tokenizer).__name__ == "MistralCommonBackend":
        tokenizer = TokenizersBackend.from_pretrained(folder)
    if not (type(tokenizer).__module__.startswith("transformers.") and tokenizer.is_fast):
        return tokenizer
    if (folder / "tokenizer.json").exists():
        is_garbled = _is_garbled(tokenizer, folder / "tokenizer.json")
        return TokenizersBackend.from_pretrained(folder) if is_garbled else tokenizer
    if (folder / "tokenizer.model").exists() and not (folder / "vocab.json").exists():
        return _true_to_sentencepiece(tokenizer, folder)
    return tokenizer


def _has_code(folder: Path) -> bool:
    path = folder / "tokenizer_config.json"
    return path.exists() and "auto_map" in read_json(path)


def _is_garbled(tokenizer: Any, path: Path) -> bool:
    """A class such as LlamaTokenizer forces its own scheme on a vocabulary of the other kind."""
    written = bytes(msgspec.json.decode(path.read_bytes(), type=_TokenizerFile).decoder).decode()
    loaded = repr(tokenizer.backend_tokenizer.decoder)
    return any(kind in written and kind not in loaded for kind in ("ByteLevel", "ByteFallback"))


def _true_to_sentencepiece(tokenizer: Any, folder: Path) -> Any:
    """transformers converts a tokenizer.model, and some of its classes and versions lose spaces."""
    from sentencepiece import SentencePieceProcessor
    from transformers import LlamaTokenizer

    if isinstance(tokenizer, LlamaTokenizer) or _sentencepiece_fault(folder):  # tiktoken's, say
        return tokenizer
    wanted = SentencePieceProcessor(str(folder / "tokenizer.model")).encode(_PROBE)
    if tokenizer.encode(_PROBE, add_special_tokens=False) != wanted:
        tokenizer = LlamaTokenizer.from_pretrained(folder)
    if tokenizer.encode(_PROBE, add_special_tokens=False) != wanted:
        raise ValueError(
            "transformers gives other tokens than SentencePiece does for its tokenizer.model, so "
            "it needs a tokenizer.json"
        )
    return tokenizer


def _sentencepiece_fault(folder: Path) -> str:
    """SentencePiece's error, which transformers only logs before trying the file as tiktoken's."""
    path = folder / "tokenizer.model"
    if path.exists() and not (folder / "tokenizer.json").exists():
        try:
            import sentencepiece

            sentencepiece.SentencePieceProcessor(str(path))
        except (ImportError, OSError, RuntimeError) as error:
            return f"{path.name} can't be read by SentencePiece: {reason_of(error)}. "
    return ""
