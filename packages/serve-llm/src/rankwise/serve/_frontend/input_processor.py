"""Validating a tokenized request, and making an `EngineRequest` for each of its choices."""

import hashlib
import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rankwise.serve._engine.protocol import EngineRequest
from rankwise.serve._errors import RequestError
from rankwise.serve._params import SamplingParams
from rankwise.serve._reasoning import Thinking
from rankwise.serve._step import Pooling, SamplingMetadata

# Real text averages far fewer, so a longer prompt is refused without tokenizing it.
MOST_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class TokenizedRequest:
    prompt: list[int]
    params: SamplingParams
    # The field names to use in errors about the prompt and the structured output.
    prompt_field: str = "prompt"
    grammar_field: str = "structured_outputs"
    cache_salt: str | None = None
    thinking: Thinking | None = None  # None: as after a prompt that is no chat
    runs_to_limit: bool = False  # a `max_tokens` past the context is no error
    pooling: Pooling | None = None  # asks for an embedding, and for no token


class InputProcessor:
    def __init__(
        self, max_length: int, vocab_size: int, end_tokens: frozenset[int], seed: int | None
    ) -> None:
        self.max_length, self.vocab_size, self.end_tokens = max_length, vocab_size, end_tokens
        self._ids, self._seeds = itertools.count(), random.Random(seed)

    def check_tokens(self, tokens: Iterable[int], field: str) -> None:
        if not 0 <= min(tokens, default=0) <= max(tokens, default=0) < self.vocab_size:
            raise RequestError(
                f"{field} has token ids outside the vocabulary, 0 to {self.vocab_size - 1}", field
            )

    def check_params(self, params: SamplingParams) -> None:
        params._check()
        for field in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            self.check_tokens(getattr(params, field) or (), field)

    def check_prompt(self, request: TokenizedRequest) -> None:
        prompt, params, field = request.prompt, request.params, request.prompt_field
        if not prompt:
            raise RequestError(f"{field} is empty; give it at least one token", field)
        self.check_tokens(prompt, field)
        if not (
            request.cache_salt is None
            or (isinstance(request.cache_salt, str) and request.cache_salt)
        ):
            raise RequestError("cache_salt must be a string that is not empty", "cache_salt")
        limit, wanted = "max_tokens", 0 if request.pooling else params.max_tokens
        if wanted is None or (wanted and request.runs_to_limit):
            limit, wanted = "min_tokens", max(params.min_tokens, 1)
        if len(prompt) + wanted > self.max_length:
            if len(prompt) >= self.max_length:
                raise RequestError(
                    f"{field} has {len(prompt)} tokens, but the context holds {self.max_length} "
                    "with the answer; shorten it",
                    field,
                )
            raise RequestError(
                f"{field} has {len(prompt)} tokens and {limit} asks for {wanted} more, but the "
                f"context holds {self.max_length}; shorten one of them",
                limit,
            )

    def choices(self, request: TokenizedRequest, **limits: Any) -> list[EngineRequest]:
        """`limits` are the fields that take a tokenizer to work out."""
        prompt, params = request.prompt, request.params
        salt = _digest(request.cache_salt)
        if request.pooling:
            only = EngineRequest(next(self._ids), prompt, SamplingMetadata(), len(prompt))
            only.cache_salt, only.pooling = salt, request.pooling
            return [only]
        stop_tokens = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_tokens |= self.end_tokens
        # Every request gets a seed, so that a recomputed sequence continues the same way.
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
        most = self.max_length if params.max_tokens is None else params.max_tokens
        first = EngineRequest(
            next(self._ids),
            prompt,
            _sampling_metadata(params, seed),
            max_length=min(len(prompt) + most, self.max_length),
            min_length=len(prompt) + params.min_tokens,
            stop_tokens=stop_tokens,
            prompt_logprobs=params.prompt_logprobs,
            has_own_seed=params.seed is not None,
            cache_salt=salt,
            **limits,
        )
        return [first, *(first.for_choice(next(self._ids), each) for each in range(1, params.n))]


def _digest(salt: str | None) -> bytes:
    """Not the blocks' hash function, so that no salt can pose as a block."""
    return hashlib.blake2s(salt.encode(errors="surrogatepass")).digest() if salt else b""


def _sampling_metadata(params: SamplingParams, seed: int) -> SamplingMetadata:
    return SamplingMetadata(
        temperature=float(params.temperature),
        top_p=float(params.top_p),
        top_k=params.top_k,
        min_p=float(params.min_p),
        seed=seed,
        logprobs=params.logprobs,
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        repetition_penalty=float(params.repetition_penalty),
        logit_bias={token: float(bias) for token, bias in (params.logit_bias or {}).items()},
    )
