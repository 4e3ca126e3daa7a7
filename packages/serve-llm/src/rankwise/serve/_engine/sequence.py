"""One job as it runs: its tokens, what it asks of each step, and when it ends."""

import hashlib
from array import array
from collections.abc import Callable

from llguidance import LLMatcher

from rankwise.comm.runtime.failures import describe, encodable
from rankwise.serve._engine.protocol import Add, EngineRequest, FinishReason, Update
from rankwise.serve._errors import reason_of
from rankwise.serve._step import BLOCK_TOKENS, Chunk, LogitsConstraints, Sample, Scoring, blocks_for

_NOT_FINITE = (
    "the model's logits are not finite, or every token is ruled out; check its weights, or use "
    "dtype bfloat16 or float32 if float16 overflowed"
)


def failure_of(job: EngineRequest, message: str) -> Update:
    return Update(job.id, -1, finish_reason="error", error=encodable(message))


def caused_by_request(error: BaseException) -> str:
    cause = f"{type(error).__name__}: {describe(error):.1000}"
    return f"this request can't be computed, though others can; the cause: {cause}"


class Sequence:
    def __init__(
        self,
        job: EngineRequest,
        start_guide: Callable[[], LLMatcher] | None = None,
        prompt_digests: list[bytes] | None = None,
    ) -> None:
        """A prompt's choices share its tokens and `prompt_digests`, until each has its own."""
        self.job, self.tokens = job, job.prompt
        self.order = Add([job])  # the whole request
        self.blocks: list[int] = []
        self.scheduled = 0  # tokens whose keys and values are cached, or on their way
        self.awaits_sample = self.is_over = False
        self._digests = [] if prompt_digests is None else prompt_digests
        self._scores: list[Sample] = []  # of the prompt, from position 1 on
        self._start_guide = start_guide
        self._guide: LLMatcher | None = None  # only once it runs: a guide takes time and memory

    @property
    def unscheduled(self) -> int:
        return 0 if self.awaits_sample else len(self.tokens) - self.scheduled

    @property
    def scores_prompt(self) -> bool:
        return self.job.prompt_logprobs is not None and len(self.tokens) == len(self.job.prompt)

    def digests(self, length: int) -> list[bytes]:
        """One for each full block among the first `length` tokens."""
        for index in range(len(self._digests), length // BLOCK_TOKENS):
            tokens = array("i", self.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
            before = self._digests[-1] if index else b""
            self._digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return self._digests[: length // BLOCK_TOKENS]

    def next_chunk(self, count: int) -> Chunk:
        start, end = self.scheduled, self.scheduled + count
        self.scheduled, self.awaits_sample = end, end == len(self.tokens)
        chunk = Chunk(self.tokens[start:end], start, self.blocks[: blocks_for(end)])
        if self.scores_prompt:
            chunk.scoring = Scoring(self.tokens[start + 1 : end + 1], self.job.prompt_logprobs or 0)
        if self.awaits_sample:
            chunk.draw, chunk.restraints = self.job.draw, self._restraints()
        return chunk

    def _restraints(self) -> LogitsConstraints | None:
        job, restraints = self.job, LogitsConstraints()
        if job.draw.repetition_penalty != 1:
            restraints.repeated = list(set(self.tokens))
        if job.draw.presence_penalty or job.draw.frequency_penalty:
            restraints.generated = self.tokens[len(job.prompt) :]
        if len(self.tokens) < job.min_length:
            restraints.banned = list(job.stop_tokens)
        if self._start_guide is not None:
            self._guide = self._guide or self._start_guide()
            restraints.allowed = self._guide.compute_bitmask()
        return None if restraints == LogitsConstraints() else restraints

    def record_scores(self, start: int, scores: list[Sample]) -> None:
        """A chunk that was computed again takes its old place."""
        self._scores[start : start + len(scores)] = scores

    def advance(self, sample: Sample) -> Update:
        scores, self._scores = self._scores if self.scores_prompt else None, []
        if self._guide is not None and self._guide.is_error():
            reason = reason_of(self._guide.get_error().partition("<state>")[0])  # less the dump
            return self.failure(f"the output's grammar can't be followed ({reason}); simplify it")
        if sample.token is None or any(score.token is None for score in scores or ()):
            error = next((each.error for each in (sample, *(scores or ())) if each.error), None)
            return self.failure(f"picking a token failed: {error}" if error else _NOT_FINITE)
        if self.tokens is self.job.prompt:
            self.tokens, self._digests = list(self.tokens), list(self._digests)
        self.tokens.append(sample.token)
        if self._guide is not None:
            self._guide.consume_token(sample.token)
        prompt_logprobs = None if scores is None else [score.logprobs or [] for score in scores]
        return Update(self.job.id, sample.token, sample.logprobs, prompt_logprobs, self._ending())

    def failure(self, message: str) -> Update:
        return failure_of(self.job, message)

    def _ending(self) -> FinishReason | None:
        if self.tokens[-1] in self.job.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.job.max_length else None
