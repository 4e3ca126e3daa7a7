"""How one request wants its tokens picked, and when to stop."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rankwise.serve._errors import RequestError
from rankwise.serve._keywords import Lack, vllm_keywords

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in `stop_token_ids` or `logit_bias`
MAX_ALLOWED_TOKENS = 2**18
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 1024, 128
_REAL_FIELDS = (
    *("temperature", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_STOP_RULE = f"up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters"
_TOKENS_RULE = f"up to {MAX_LISTED_TOKENS} token ids"

# What vLLM has beside the fields below, in Python and over HTTP.
NO_EFFECT_ON_SAMPLING = {
    *("spaces_between_special_tokens", "stream_interval", "skip_reading_prefix_cache"),
    *("early_stopping", "length_penalty"),  # only beam search reads these
}
LACKING_IN_SAMPLING = {
    "use_beam_search": Lack("beam search"),
    "logits_processors": Lack("custom logits processors"),
    "logprob_token_ids": Lack("the logprobs of chosen token ids"),
    "repetition_detection": Lack("stopping at repetitions"),
    "watermarking": Lack("a watermark"),
}
LACKING_IN_STRUCTURE = {"structural_tag": Lack("structural tags")}


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that the text must take. Give exactly one of the first five."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in GBNF or Lark
    whitespace_pattern: str | None = None  # a regex for the space between JSON's tokens
    disable_additional_properties: bool = False


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1: no limit
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16  # None: until the context is full
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    structured_outputs: StructuredOutputsParams | None = None
    include_stop_str_in_output: bool = False
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    truncate_prompt_tokens: int | None = None  # keeps the last ones; -1: as many as fit
    thinking_token_budget: int | None = None  # -1: no limit

    def __post_init__(self) -> None:
        self._check()

    def _stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def _check(self) -> None:
        for field, holds, rule in self._rules():
            if not holds:
                value = getattr(self, field)
                raise RequestError(f"{field} must be {rule}, not {value!r:.80}", field)

    def _rules(self) -> Iterator[tuple[str, bool, str]]:
        stops, biases = self._stop_strings(), self.logit_bias or {}
        fewest_tokens = 1 if self.prompt_logprobs is None else 0  # scoring a prompt needs none
        wholes = {
            "n": (1, MAX_CHOICES),
            "top_k": (-1, 2**31),
            "seed": (-(2**63), 2**64 - 1),
            "max_tokens": (fewest_tokens, 2**31),
            "min_tokens": (0, 2**31 if self.max_tokens is None else self.max_tokens),
            "logprobs": (0, MAX_LOGPROBS),
            "prompt_logprobs": (0, MAX_LOGPROBS),
            "truncate_prompt_tokens": (-1, 2**63),
            "thinking_token_budget": (-1, 2**63),
        }
        for field, (low, high) in wholes.items():
            value = getattr(self, field)
            is_left_out = value is None and field not in ("n", "top_k", "min_tokens")
            holds = is_left_out or _is_whole(value, low, high)
            yield field, holds, f"a whole number from {low} to {high}"
        for field in _REAL_FIELDS:
            yield field, hasattr(getattr(self, field), "__float__"), "a number"
        yield "temperature", 0 <= self.temperature <= sys.float_info.max, "finite and at least 0"
        yield "top_p", 0 < self.top_p <= 1, "above 0 and at most 1"
        yield "min_p", 0 <= self.min_p <= 1, "from 0 to 1"
        for field in ("presence_penalty", "frequency_penalty"):
            yield field, -2 <= getattr(self, field) <= 2, "from -2 to 2"
        yield "repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"
        holds = len(stops) <= MAX_STOP_STRINGS and all(
            isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops
        )
        yield "stop", holds, _STOP_RULE
        yield "stop_token_ids", _are_tokens(list(self.stop_token_ids or ())), _TOKENS_RULE
        holds = _are_tokens(list(biases)) and all(-100 <= bias <= 100 for bias in biases.values())
        yield "logit_bias", holds, f"{_TOKENS_RULE}, each with a number from -100 to 100"
        yield "truncate_prompt_tokens", self.truncate_prompt_tokens != 0, "at least 1, or -1"
        yield (
            "bad_words",
            _are_words(self.bad_words or ()),
            f"a list of up to {MAX_BAD_WORDS} words of 1 to {MAX_BAD_WORD_LENGTH} characters",
        )
        if (allowed := self.allowed_token_ids) is not None:
            holds = len(allowed) > 0 and _are_tokens(list(allowed), MAX_ALLOWED_TOKENS)
            yield "allowed_token_ids", holds, f"1 to {MAX_ALLOWED_TOKENS} token ids"
        if self.structured_outputs is not None:
            for field in ("min_tokens", "ignore_eos"):
                yield field, not getattr(self, field), "left out with structured output"


SamplingParams.__init__ = vllm_keywords(  # type: ignore[method-assign]
    {*NO_EFFECT_ON_SAMPLING, "detokenize", "output_kind", "skip_clone"},
    {
        **LACKING_IN_SAMPLING,
        "best_of": Lack("the best of several answers", (1,)),
        "extra_args": Lack("a vLLM plugin's arguments"),
        "flat_logprobs": Lack("logprobs as flat lists"),
        "guided_decoding": Lack(instead="structured_outputs"),
    },
)(SamplingParams.__init__)
StructuredOutputsParams.__init__ = vllm_keywords(  # type: ignore[method-assign]
    {"disable_any_whitespace", "disable_fallback"}, LACKING_IN_STRUCTURE
)(StructuredOutputsParams.__init__)


def _are_words(words: Sequence[str]) -> bool:
    return (
        not isinstance(words, str)
        and len(words) <= MAX_BAD_WORDS
        and all(isinstance(x, str) and 0 < len(x) <= MAX_BAD_WORD_LENGTH for x in words)
    )


def _is_whole(value: object, low: float, high: float) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high


def _are_tokens(tokens: list[int], most: int = MAX_LISTED_TOKENS) -> bool:
    return len(tokens) <= most and all(_is_whole(t, 0, math.inf) for t in tokens)
