"""What a model's generation_config.json says about sampling and stopping."""

from pathlib import Path
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._errors import RequestError
from rankwise.serve._models.loaders.source import read_json
from rankwise.serve._params import SamplingParams

_FILE = "generation_config.json"
_FIELDS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}


def sampling_defaults(folder: Path, generation_config: str) -> dict[str, Any]:
    """As keywords of `SamplingParams`. `generation_config` is auto, vllm (none) or a folder."""
    is_own = generation_config == "auto"
    path = (folder if is_own else Path(generation_config).expanduser()) / _FILE
    if generation_config == "vllm" or (is_own and not path.exists()):
        return {}
    written = read_json(path)
    defaults = {ours: written[its] for its, ours in _FIELDS.items() if written.get(its) is not None}
    try:
        SamplingParams(**defaults)
    except (RequestError, TypeError) as error:
        raise SetupError(
            f"{path} has a bad default ({error}); fix it, or pass --generation-config vllm"
        ) from error
    return defaults


def end_tokens(folder: Path, tokenizers_own: int | None, vocab_size: int) -> frozenset[int]:
    found: list[Any] = [tokenizers_own]
    for path in (folder / "config.json", folder / _FILE):
        declared = read_json(path).get("eos_token_id") if path.exists() else None
        found += declared if isinstance(declared, list) else [declared]
        if not all(isinstance(token, int | None) for token in found):
            raise SetupError(f"eos_token_id in {path} must be token ids, not {declared!r:.80}")
    return frozenset(token for token in found if token is not None and 0 <= token < vocab_size)
