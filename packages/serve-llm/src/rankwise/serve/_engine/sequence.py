"""One request as it runs: its tokens, what it needs from each step, and when it ends."""

import hashlib
import itertools
from array import array
from collections.abc import Callable, Iterator

import numpy as np
from llguidance import LLMatcher

from rankwise.comm.runtime.failures import describe, encodable
from rankwise.comm.runtime.platform import now
from rankwise.serve._engine.kv_cache import BlockTable
from rankwise.serve._engine.protocol import (
    AddRequests,
    EngineRequest,
    FinishReason,
    Prefill,
    TokenUpdate,
)
from rankwise.serve._engine.thinking import ThinkingMatcher
from rankwise.serve._engine.token_filter import (
    BadWords,
    DistinctTokens,
    in_both,
    leaves_none,
    permits,
)
from rankwise.serve._errors import reason_of
from rankwise.serve._step import (
    BLOCK_TOKENS,
    Chunk,
    LogitsConstraints,
    Sample,
    Scoring,
    TokenLimits,
)

Matcher = LLMatcher | ThinkingMatcher

_REMEDY = "check its weights, or use dtype bfloat16 or float32 if float16 overflowed"
_NOT_FINITE = f"the model's logits are not finite, or every token is ruled out; {_REMEDY}"


def failure_of(request: EngineRequest, message: str) -> TokenUpdate:
    return TokenUpdate(request.id, -1, finish_reason="error", error=encodable(message))


def caused_by_request(error: BaseException) -> str:
    cause = f"{type(error).__name__}: {describe(error):.1000}"
    return f"this request can't be computed, though others can; the cause: {cause}"


class Sequence:
    def __init__(
        self,
        request: EngineRequest,
        make_matcher: Callable[[], Matcher] | None = None,
        prompt_digests: list[bytes] | None = None,
    ) -> None:
        """With n > 1, the choices share the prompt's list and `prompt_digests`, copy-on-write."""
        self.request, self.tokens = request, request.prompt
        self.group = AddRequests([request])  # all choices of the client's request
        self.tables: list[BlockTable] = []  # one for each pool, while it runs
        self.long_rope_after: int | None = None
        self.scheduled = 0  # tokens whose keys and values are cached, or on their way
        self.awaits_sample = self.is_over = False
        self.may_draft = True
        self._digests = [] if prompt_digests is None else prompt_digests
        self._scores: list[Sample] = []  # of the prompt, from position 1 on
        self._pooled_sum: np.ndarray | float = 0.0
        self._make_matcher = make_matcher
        self._generated: list[int] = []
        # These are made lazily: they take time and memory.
        self._distinct: DistinctTokens | None = None
        self._matcher: Matcher | None = None
        self._bad_words: BadWords | None = None
        self._arrival = now()
        self._start: tuple[float, int] | None = None  # when first scheduled, and at which token
        if request.output:
            self.tokens, self._generated = request.prompt + request.output, list(request.output)
            self._digests = []

    @property
    def unscheduled(self) -> int:
        return 0 if self.awaits_sample else len(self.tokens) - self.scheduled

    @property
    def has_output(self) -> bool:
        return bool(self._generated)

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs is not None and not self.has_output

    @property
    def needs_every_row(self) -> bool:
        """Then no part of the prompt can come from the prefix cache."""
        return self.scores_prompt or self.request.pooling == "mean"

    @property
    def is_long(self) -> bool:
        return self.long_rope_after is not None and len(self.tokens) > self.long_rope_after

    @property
    def has_just_become_long(self) -> bool:
        """After a new token: whether the cached keys were rotated in the other way."""
        return len(self.tokens) - 1 == self.long_rope_after

    @property
    def draft_room(self) -> int:
        """The most guesses that may follow its tokens. LongRoPE's switch changes all rows."""
        end = self.request.max_length - 1
        if self.long_rope_after is not None and not self.is_long:
            end = min(end, self.long_rope_after)
        return end - len(self.tokens)

    def digests(self, length: int) -> list[bytes]:
        """One for each full block among the first `length` tokens."""
        for index in range(len(self._digests), length // BLOCK_TOKENS):
            tokens = array("i", self.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
            before = self._digests[-1] if index else self._digest_seed()
            self._digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return self._digests[: length // BLOCK_TOKENS]

    def _digest_seed(self) -> bytes:
        """All but the tokens that decides which sequences may share a block."""
        return repr((self.request.cache_salt, self.request.adapter, self.is_long)).encode()

    def next_chunk(self, count: int) -> Chunk:
        start, end = self.scheduled, self.scheduled + count
        self._start = self._start or (now(), start)
        self.scheduled, self.awaits_sample = end, end == len(self.tokens)
        chunk = Chunk(self.tokens[start:end], start, self.tables[0].blocks)
        chunk.sequence, chunk.is_long = self.request.id, self.is_long
        chunk.window_blocks = self.tables[1].blocks if len(self.tables) > 1 else None
        if self.request.pooling:
            chunk.pooled_rows = count if self.request.pooling == "mean" else int(self.awaits_sample)
            return chunk
        if self.scores_prompt:
            following = self.tokens[start + 1 : end + 1]
            chunk.scoring = Scoring(following, self.request.prompt_logprobs or 0)
        if self.awaits_sample:
            chunk.sampling, chunk.constraints = self.request.sampling, self._constraints()
        return chunk

    def _constraints(self) -> LogitsConstraints | None:
        request, constraints = self.request, LogitsConstraints()
        if request.sampling.repetition_penalty != 1:
            self._distinct = self._distinct or DistinctTokens()
            constraints.repeated = self._distinct.of(self.tokens)
        if request.sampling.presence_penalty or request.sampling.frequency_penalty:
            constraints.generated = self._generated
        if self._make_matcher is not None and self._matcher is None:
            self._matcher = self._make_matcher()
            for token in self._generated:
                self._matcher.consume_token(token)
        constraints.banned, constraints.allowed = self._limits(self.tokens, self._matcher)
        return None if constraints == LogitsConstraints() else constraints

    def _limits(self, tokens: list[int], matcher: Matcher | None) -> TokenLimits:
        """On the token that follows `tokens`."""
        request = self.request
        banned = list(request.stop_tokens) if len(tokens) < request.min_length else []
        if request.bad_words:
            self._bad_words = self._bad_words or BadWords(request.bad_words)
            banned += self._bad_words.banned(tokens, len(tokens) - len(request.prompt))
        return banned, in_both(request.allowed, matcher.compute_bitmask() if matcher else None)

    def add_draft(self, chunk: Chunk, draft: list[int]) -> None:
        """Adds the guesses to a chunk that decodes, up to the first that ends or breaks a rule."""
        request, first = self.request, chunk.constraints or LogitsConstraints()
        draft = list(itertools.takewhile(lambda token: token not in request.stop_tokens, draft))
        if not draft or not permits(first.allowed, first.banned, draft[0]):
            return
        if first.banned or request.bad_words or self._matcher:
            chunk.draft_limits = list(self._limits_after(draft))
            del draft[len(chunk.draft_limits) :]
        chunk.tokens += draft
        chunk.drafted = len(draft)

    def _limits_after(self, draft: list[int]) -> Iterator[TokenLimits]:
        tokens, matcher = list(self.tokens), self._matcher and self._matcher.deep_copy()
        for token, following in itertools.zip_longest(draft, draft[1:]):
            tokens.append(token)
            if matcher:
                matcher.consume_token(token)
            banned, allowed = self._limits(tokens, matcher)
            if matcher and matcher.is_error():  # the real one reports it, if it gets there
                return
            yield banned, allowed
            if following is None or not permits(allowed, banned, following):
                return

    def record_scores(self, start: int, scores: list[Sample]) -> None:
        """A recomputed chunk overwrites its earlier scores."""
        self._scores[start : start + len(scores)] = scores

    def record_pooled(self, chunk: Chunk, total: bytes) -> TokenUpdate | None:
        """The embedding, after the last chunk. A preempted sequence begins again at 0."""
        self._pooled_sum = np.frombuffer(total) + (self._pooled_sum if chunk.start else 0.0)
        if chunk.end < len(self.tokens):
            return None
        if not np.isfinite(self._pooled_sum).all():
            return self.failure(f"the model's hidden states are not finite; {_REMEDY}")
        rows = len(self.tokens) if self.request.pooling == "mean" else 1
        update = TokenUpdate(self.request.id, -1, finish_reason="stop", prefill=self._prefill())
        update.embedding = np.asarray(self._pooled_sum / rows, np.float32).tobytes()
        return update

    def _prefill(self) -> Prefill:
        assert self._start is not None
        start, cached = self._start
        return Prefill(cached, start - self._arrival, now() - start)

    def advance(self, sample: Sample) -> TokenUpdate:
        scores, self._scores = self._scores if self.scores_prompt else None, []
        if self._matcher is not None and self._matcher.is_error():
            reason = reason_of(self._matcher.get_error().partition("<state>")[0])  # not the dump
            return self.failure(f"the output's grammar can't be followed ({reason}); simplify it")
        if sample.token is None or any(score.token is None for score in scores or ()):
            error = next((each.error for each in (sample, *(scores or ())) if each.error), None)
            return self.failure(f"picking a token failed: {error}") if error else self._no_token()
        prefill = None
        if self.tokens is self.request.prompt:
            prefill = self._prefill()
            self.tokens, self._digests = list(self.tokens), list(self._digests)
        self.tokens.append(sample.token)
        self._generated.append(sample.token)
        if self.has_just_become_long:
            self._digests = []
        if self._matcher is not None:
            self._matcher.consume_token(sample.token)
        prompt_logprobs = None if scores is None else [score.logprobs or [] for score in scores]
        finish = self._finish_reason()
        return TokenUpdate(
            self.request.id, sample.token, sample.logprobs, prompt_logprobs, finish, prefill=prefill
        )

    def _no_token(self) -> TokenUpdate:
        constraints = self._constraints()
        if constraints is None or not leaves_none(constraints.allowed, constraints.banned):
            return self.failure(_NOT_FINITE)
        field = "allowed_token_ids" if self.request.allowed else "bad_words"
        update = self.failure(
            f"{field} and the request's other limits together rule out every token; loosen one"
        )
        update.error_field = field
        return update

    def failure(self, message: str) -> TokenUpdate:
        return failure_of(self.request, message)

    def _finish_reason(self) -> FinishReason | None:
        if self.tokens[-1] in self.request.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.request.max_length else None
