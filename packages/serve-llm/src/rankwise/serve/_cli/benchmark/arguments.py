"""Reading a `vllm bench serve` line: its values, and its flags that we don't have."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._cli.rewriting import CommandSignature, RewrittenLine
from rankwise.serve._cli.syntax import read_words, with_dotted
from rankwise.serve._vllm_flags.outcomes import Arity
from rankwise.serve._vllm_flags.values import FlagError, object_of

# These change no request and no figure.
_IGNORED = {
    "tokenizer-mode": "transformers loads the tokenizer",
    "no-stream": "datasets are local files",
    "no-self-timed": "no dataset here has times",
    "request-id-prefix": "requests are sent with no id",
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


def rewrite(words: Sequence[str], parameters: Sequence[Any]) -> RewrittenLine:
    for word in words:
        _refuse_if_lacking(word.partition("=")[0].replace("_", "-"))
    signature = CommandSignature(parameters)
    ignored: dict[str, Arity] = {x: "switch" if x.startswith("no-") else "one" for x in _IGNORED}
    line = read_words(words, signature.flag_set(ignored, {}))
    flags = with_dotted({}, line)
    warnings = [f"--{name} is ignored: {_IGNORED[name]}" for name in flags if name in _IGNORED]
    kept = {name: value for name, value in flags.items() if name not in _IGNORED}
    return RewrittenLine(signature.words(kept, line.arguments), warnings)


def _refuse_if_lacking(flag: str) -> None:
    for feature, starts in _LACKING.items():
        if flag.startswith(tuple(starts.split())):
            raise FlagError(f"Rankwise has no {feature}, which {flag} asks for; leave it out")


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


def range_ratios(text: str) -> tuple[float, float]:
    """For the input and the output: one number for both, or an object with each."""
    flag = "--random-range-ratio"
    is_object = text.lstrip().startswith("{")
    given = object_of(flag[2:], text) if is_object else {"input": text, "output": text}
    ratios = [number_within(given.get(side), 0, 1, flag) for side in ("input", "output")]
    if 1 in ratios:
        raise SetupError(f"{flag} must be below 1; 0 gives every request the same lengths")
    return ratios[0], ratios[1]
