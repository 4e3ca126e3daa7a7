"""`--speculative-config`, with vLLM's keys. `docs/speculation.md` explains each."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from rankwise.serve._log import logger
from rankwise.serve._vllm_flags.values import FlagError

MAX_DRAFT_TOKENS = 64
_METHODS = {
    **{name: name for name in ("ngram", "draft_model", "none")},
    **dict.fromkeys(["[ngram]", "ngram_gpu"], "ngram"),
}
# With the known token they make 16 or 8 rows, which the kernels multiply with none wasted.
_DEFAULT_TOKENS = {"ngram": 15, "draft_model": 7, "none": 0}
_DEFAULT_LOOKUP_MAX = 16
# The least and the most of each whole number.
_COUNTS = {
    "num_speculative_tokens": (0, MAX_DRAFT_TOKENS),
    **dict.fromkeys(["prompt_lookup_min", "prompt_lookup_max"], (1, 1024)),
    **dict.fromkeys(["max_model_len", "disable_by_batch_size"], (1, 2**31)),
}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int
    adaptive: bool = True
    disable_by_batch_size: int | None = None
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = _DEFAULT_LOOKUP_MAX
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None


_KEYS = [each.name for each in fields(SpeculativeConfig)]


def speculative_config(given: Mapping[str, Any]) -> SpeculativeConfig:
    """Other keys than ours are left out; `warn_of_ignored_keys` names them."""
    values = {key: given[key] for key in _KEYS if given.get(key) is not None}
    _check_types(values)
    if "model" in values:
        values["model"] = os.fspath(values["model"])
    values["method"] = method = _method(values)
    values.setdefault("num_speculative_tokens", _DEFAULT_TOKENS[method])
    least = values.get("prompt_lookup_min", 1)
    if values.setdefault("prompt_lookup_max", max(least, _DEFAULT_LOOKUP_MAX)) < least:
        raise _refusal("prompt_lookup_max", "at least prompt_lookup_min", values)
    return SpeculativeConfig(**values)


def warn_of_ignored_keys(given: Mapping[str, Any]) -> None:
    """They only tune the guessing, so none is a reason to refuse."""
    for key in given:
        if key not in _KEYS and given[key] is not None:
            meant = difflib.get_close_matches(str(key)[:80], _KEYS, 1, 0.8)
            reason = f"did you mean {meant[0]}?" if meant else "Rankwise has no such setting"
            logger.warning("%.80r in --speculative-config is ignored: %s", key, reason)


def _check_types(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if key in _COUNTS:
            least, most = _COUNTS[key]
            if type(value) is not int or not least <= value <= most:
                raise _refusal(key, f"a whole number from {least} to {most}", values)
        elif key == "adaptive":
            if not isinstance(value, bool):
                raise _refusal(key, "true or false", values)
        elif not (isinstance(value, str) or (key == "model" and isinstance(value, os.PathLike))):
            raise _refusal(key, "text", values)


def _method(values: Mapping[str, Any]) -> str:
    """As in vLLM, a model alone implies the method, and may be its name."""
    if values.get("num_speculative_tokens") == 0:
        return "none"
    model = values.get("model")
    is_ngram = model is None or _METHODS.get(model) == "ngram"
    asked = values.get("method", "ngram" if is_ngram else "draft_model")
    if (method := _METHODS.get(asked.lower())) is None:
        raise _refusal("method", "ngram, draft_model or none", values)
    if method == "draft_model" and not model:
        raise _refusal("model", "a smaller model with the same tokenizer", {"model": model})
    if method == "ngram" and not is_ngram:
        raise _refusal("method", "draft_model, since a model is given", values)
    return method


def _refusal(key: str, rule: str, values: Mapping[str, Any]) -> FlagError:
    return FlagError(f"{key} in --speculative-config must be {rule}, not {values[key]!r:.80}")
