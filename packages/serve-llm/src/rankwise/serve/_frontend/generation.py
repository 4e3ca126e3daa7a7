"""One request's choices, as text: between the engine's updates and whoever presents them."""

import functools
from dataclasses import dataclass

from rankwise.comm import RankwiseError
from rankwise.serve._engine.protocol import Add, Job, Update
from rankwise.serve._frontend.text import Detokenizer, StopFilter
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._params import SamplingParams
from rankwise.serve._step import Logprobs

News = Update | Exception


@dataclass(frozen=True)
class Delta:
    """What one token adds to choice `index`. Choices count through all of a request's prompts."""

    index: int
    token: int | None  # None if no token was wanted
    text: str
    logprobs: Logprobs | None
    prompt_logprobs: list[Logprobs] | None  # with the first token; from position 1 on
    finish_reason: str | None


class _Choice:
    def __init__(self, index: int, job: Job, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self._index, self._params, self._count = index, params, 0
        decode = functools.partial(tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
        self._detokenizer = Detokenizer(decode, job.prompt)
        self._stops = StopFilter(params._stop_strings())

    def absorb(self, update: Update) -> Delta:
        if self._params.max_tokens == 0:
            return Delta(self._index, None, "", None, update.prompt_logprobs, "length")
        self._count += 1
        reason: str | None = update.finish_reason
        text = "" if reason == "stop" else self._detokenizer.push(update.token)
        if reason:
            text += self._detokenizer.finish()
        if self._count > self._params.min_tokens:
            text = self._stops.push(text, is_last=bool(reason))
        reason = "stop" if self._stops.has_stopped else reason
        return Delta(
            self._index, update.token, text, update.logprobs, update.prompt_logprobs, reason
        )


class Generation:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.order = Add([])
        self.open: dict[int, _Choice] = {}  # by job
        self.version = 0  # of the weights, from the first token on

    def add_choice(self, job: Job, params: SamplingParams) -> None:
        self.open[job.id] = _Choice(len(self.open), job, params, self._tokenizer)
        self.order.jobs.append(job)

    def absorb(self, news: News) -> Delta | None:
        """None for a token that was under way when its choice met a stop string."""
        if isinstance(news, Exception):
            raise news
        if news.id not in self.open:
            return None
        if news.error is not None:
            raise RankwiseError(news.error)
        self.version = news.version
        delta = self.open[news.id].absorb(news)
        if delta.finish_reason:
            del self.open[news.id]
        return delta
