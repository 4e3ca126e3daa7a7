"""Reading a `vllm bench serve` line: its lists of values, and its flags that we don't have."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from rankwise.comm import SetupError

_LISTS = ("--header", "--metadata", "--goodput")
# These change no request and no figure.
_IGNORED = {
    "--tokenizer-mode": "transformers loads the tokenizer",
    "--no-stream": "datasets are local files",
    "--no-self-timed": "no dataset here has times",
    "--request-id-prefix": "requests are sent with no id",
}
# By the start of their names.
_LACKING = {
    "beam search": "--use-beam-search",
    "probe requests": "--probe-request-rate",
    "profiler": "--profile",
    "LoRA benchmark": "--lora-",
    "ramp-up of the rate": "--ramp-up-",
    "plots": "--plot- --timeline-itl-thresholds",
    "benchmark without a tokenizer": "--skip-tokenizer-init",
    "replay of traces": "--self-timed --timed-trace-",
    "images, audio or video": "--enable-multimodal-chat --random-mm- --asr- --custom-ensure-",
    "embeddings or reranking": "--random-batch-size --no-reranker",
    "datasets but random, sharegpt and custom": "--hf- --spec-bench- --speed-bench- --blazedit- "
    "--bfcl- --prefix-repetition-",
}


def rewrite(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the words for the parser, and the warnings. `--header a b` becomes two flags."""
    kept, warnings, flag = list[str](), dict[str, str](), ""
    for word in words:
        if word.startswith("--") or word == "-h":
            flag, equals, value = word.partition("=")
            flag = flag.replace("_", "-")
            _refuse_if_lacking(flag)
            if flag in _IGNORED:
                warnings[flag] = f"warning: {flag} has no effect: {_IGNORED[flag]}"
            elif equals or flag not in _LISTS:
                kept.append(flag + equals + value)
        elif flag not in _IGNORED:
            kept.append(f"{flag}={word}" if flag in _LISTS else word)
    return kept, list(warnings.values())


def _refuse_if_lacking(flag: str) -> None:
    for feature, starts in _LACKING.items():
        if flag.startswith(tuple(starts.split())):
            raise SetupError(f"Rankwise has no {feature}, which {flag} asks for; leave it out")


def one_of(value: str, choices: Iterable[str], flag: str) -> str:
    if value not in choices:
        raise SetupError(f"Rankwise has no {flag} {value!r}; it has {', '.join(choices)}")
    return value


def pairs(items: Sequence[str] | None, separator: str, flag: str) -> dict[str, str]:
    split = [item.partition(separator) for item in items or ()]
    if not all(key.strip() and found for key, found, _ in split):
        raise SetupError(f"each value of {flag} must be like KEY{separator}VALUE")
    return {key.strip(): value.strip() for key, _, value in split}


def number_within(text: object, least: float, most: float, flag: str) -> float:
    try:
        number = float(str(text))
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise SetupError(f"{flag} takes numbers from {least:g} to {most:g}, not {text!r}")
    return number


def json_flag(text: str | None, flag: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{flag} is not JSON ({error}); check the shell's quotes") from None
    if not isinstance(value, dict):
        raise SetupError(f"{flag} must be a JSON object")
    return value


def range_ratios(text: str) -> tuple[float, float]:
    """For the input and the output: one number for both, or an object with each."""
    flag = "--random-range-ratio"
    is_object = text.lstrip().startswith("{")
    given = json_flag(text, flag) if is_object else {"input": text, "output": text}
    ratios = [number_within(given.get(side), 0, 1, flag) for side in ("input", "output")]
    if 1 in ratios:
        raise SetupError(f"{flag} must be below 1; 0 gives every request the same lengths")
    return ratios[0], ratios[1]
