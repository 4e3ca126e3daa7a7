"""One request's choices, as text: between the engine's updates and whoever presents them."""

from dataclasses import dataclass

from rankwise.comm import RankwiseError
from rankwise.serve._engine.protocol import Add, EngineRequest, Update
from rankwise.serve._frontend.text import StopFilter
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
    offset: int = 0  # of the token, in the choice's text before any stop string is cut from it


class _Choice:
    def __init__(
        self, index: int, job: EngineRequest, params: SamplingParams, tokenizer: Tokenizer
    ) -> None:
        self._index, self._params, self._count = index, params, 0
        self._detokenizer = tokenizer.detokenizer(job.prompt, params.skip_special_tokens)
        self._exempt = 0  # characters that are held back, and came before min_tokens was reached
        self._stops = StopFilter(params._stop_strings())

    def absorb(self, update: Update) -> Delta:
        if self._params.max_tokens == 0:
            return Delta(self._index, None, "", None, update.prompt_logprobs, "length")
        self._count += 1
        reason: str | None = update.finish_reason
        text = self._detokenizer.push(None if reason == "stop" else update.token)
        text = self._until_stop(text, is_last=bool(reason))
        reason = "stop" if self._stops.has_stopped else reason
        logprobs, offset = (update.logprobs, update.prompt_logprobs), self._detokenizer.offset
        return Delta(self._index, update.token, text, *logprobs, reason, offset)

    def _until_stop(self, text: str, is_last: bool) -> str:
        held, exempt = self._detokenizer.held, self._exempt
        if self._count <= self._params.min_tokens:
            self._exempt = len(held)
            return text + self._detokenizer.finish() if is_last else text
        if is_last or (held and self._stops.would_stop((text + held)[exempt:])):
            text += self._detokenizer.finish()
        self._exempt = max(exempt - len(text), 0)
        return text[:exempt] + self._stops.push(text[exempt:], is_last)


class Generation:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.order = Add([])
        self.open: dict[int, _Choice] = {}  # by job
        self.version = 0  # of the weights, from the first token on

    def add_choice(self, job: EngineRequest, params: SamplingParams) -> None:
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
