"""How one request wants its tokens picked, and when to stop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.serve._errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 1024


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1: no limit
    seed: int | None = None
    max_tokens: int | None = 16  # None: until the context is full
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one

    def __post_init__(self) -> None:
        self._check()

    def _stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def _check(self) -> None:
        stops = self._stop_strings()
        rules = {
            "n": (_is_whole(self.n, 1, MAX_CHOICES), f"a whole number from 1 to {MAX_CHOICES}"),
            "temperature": (0 <= self.temperature < math.inf, "a finite number of at least 0"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "top_k": (_is_whole(self.top_k, -1, 2**31), "a whole number from -1 to 2^31"),
            "seed": (
                self.seed is None or _is_whole(self.seed, -(2**63), 2**64 - 1),
                "a 64-bit integer",
            ),
            "max_tokens": (
                self.max_tokens is None or _is_whole(self.max_tokens, 1, math.inf),
                "a whole number of at least 1",
            ),
            "stop": (
                len(stops) <= MAX_STOP_STRINGS
                and all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops),
                f"up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters",
            ),
            "stop_token_ids": (
                all(_is_whole(token, 0, math.inf) for token in self.stop_token_ids or ()),
                "token ids",
            ),
            "logprobs": (
                self.logprobs is None or _is_whole(self.logprobs, 0, MAX_LOGPROBS),
                f"a whole number from 0 to {MAX_LOGPROBS}",
            ),
        }
        for field, (holds, rule) in rules.items():
            if not holds:
                raise RequestError(
                    f"{field} must be {rule}, not {getattr(self, field)!r:.80}", field
                )


def _is_whole(value: object, low: float, high: float) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high
