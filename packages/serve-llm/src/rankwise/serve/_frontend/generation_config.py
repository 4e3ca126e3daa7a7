"""What a model's generation_config.json says about sampling and stopping."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._config import EngineOptions
from rankwise.serve._errors import RequestError
from rankwise.serve._models.loaders.source import read_json
from rankwise.serve._params import SamplingParams

_FILE = "generation_config.json"
_FIELDS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}
_FLAG = "--override-generation-config"
_OVERRIDABLE = _FIELDS | {
    name: name for name in ("presence_penalty", "frequency_penalty", "skip_special_tokens")
}
_WITHOUT_EFFECT = ("bos_token_id", "pad_token_id", "use_cache", "transformers_version")
_NEUTRAL = [("do_sample", True), ("num_beams", 1), ("typical_p", 1), ("no_repeat_ngram_size", 0)]


def sampling_defaults(
    folder: Path, generation_config: str, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """As keywords of `SamplingParams`. `generation_config` is auto, vllm (none) or a folder."""
    overrides = overrides or {}
    check_overrides(overrides)
    is_own = generation_config == "auto"
    path = (folder if is_own else Path(generation_config).expanduser()) / _FILE
    written = (
        {} if generation_config == "vllm" or (is_own and not path.exists()) else read_json(path)
    )
    merged = {key: written[key] for key in _FIELDS if key in written} | dict(overrides)
    return _checked(merged, str(path), "fix it, or pass --generation-config vllm")


def check_overrides(overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        is_neutral = value is None or key in _WITHOUT_EFFECT or (key, value) in _NEUTRAL
        if not (key in _OVERRIDABLE or key == "eos_token_id" or is_neutral):
            raise SetupError(
                f"{key!r:.80} in {_FLAG} is not supported; the keys are "
                f"{', '.join(_OVERRIDABLE)} and eos_token_id"
            )
    if isinstance(overrides.get("skip_special_tokens"), str):  # "false" would count as true
        raise SetupError(f"skip_special_tokens in {_FLAG} must be true or false, without quotes")
    _checked(overrides, _FLAG, "fix it")


def _checked(config: Mapping[str, Any], source: str, remedy: str) -> dict[str, Any]:
    defaults = {
        ours: config[its] for its, ours in _OVERRIDABLE.items() if config.get(its) is not None
    }
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise SetupError(f"{source} has a bad default ({error}); {remedy}") from error
    return defaults


def end_tokens(
    folder: Path, tokenizers_own: int | None, vocab_size: int, options: EngineOptions | None = None
) -> frozenset[int]:
    options = options or EngineOptions()
    found: list[Any] = [tokenizers_own]
    for path, flag, overrides in (
        (folder / "config.json", "--hf-overrides", options.hf_overrides or {}),
        (folder / _FILE, _FLAG, options.override_generation_config or {}),
    ):
        written = read_json(path) if path.exists() else {}
        declared = {**written, **overrides}.get("eos_token_id")
        if declared is None:  # a multimodal model may have it only in its text model's config
            inner = [each.get("text_config") for each in (written, overrides)]
            given = [
                x["eos_token_id"] for x in inner if isinstance(x, dict) and "eos_token_id" in x
            ]
            declared = given[-1] if given else None
        found += declared if isinstance(declared, list) else [declared]
        if not all(isinstance(token, int | None) for token in found):
            source = flag if "eos_token_id" in overrides else path
            raise SetupError(f"eos_token_id in {source} must be token ids, not {declared!r:.80}")
    return frozenset(token for token in found if token is not None and 0 <= token < vocab_size)
