"""One request's choices, as text: between the engine's updates and whoever presents them."""

from dataclasses import dataclass

from rankwise.comm import RankwiseError
from rankwise.serve._engine.engine import Engine
from rankwise.serve._engine.scheduler import Sequence, Update
from rankwise.serve._engine.text import Detokenizer, StopFilter
from rankwise.serve._engine.tokenizer import Tokenizer


@dataclass(frozen=True)
class Delta:
    """What one token adds to choice `index`. Choices count through all of a request's prompts."""

    index: int
    token: int
    text: str
    logprobs: list[tuple[int, float, int]] | None
    finish_reason: str | None


class Generation:
    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self.open: dict[Sequence, tuple[int, Detokenizer, StopFilter]] = {}

    def add_choice(self, sequence: Sequence, stops: list[str]) -> None:
        detokenizer = Detokenizer(self._tokenizer.decode, sequence.tokens)
        self.open[sequence] = (len(self.open), detokenizer, StopFilter(stops))

    def absorb(self, news: Update | Exception) -> Delta | None:
        """None for a token that was under way when its choice met a stop string."""
        if isinstance(news, Exception):
            raise news
        if news.sequence not in self.open:
            return None
        token, reason = news.sample.token, news.finish_reason
        if token is None:
            raise RankwiseError(
                "the model's logits are not finite; check its weights, or use dtype bfloat16 or "
                "float32 if float16 overflowed"
            )
        index, detokenizer, stop_filter = self.open[news.sequence]
        text = "" if reason == "stop" else detokenizer.push(token)
        text = stop_filter.push(text + detokenizer.finish() if reason else text, bool(reason))
        if stop_filter.has_stopped:
            reason = "stop"
            self._engine.cancel([news.sequence])
        if reason:
            del self.open[news.sequence]
        return Delta(index, token, text, news.sample.logprobs, reason)

    def cancel(self) -> None:
        """Frees whatever has not finished."""
        if self.open:
            self._engine.cancel(list(self.open))
            self.open.clear()
