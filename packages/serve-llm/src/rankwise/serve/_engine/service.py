"""A loaded model that takes prompts: what `LLM`, the command line and the server all stand on."""

import operator
import queue
import secrets
from collections.abc import Generator, Iterable

from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.engine import Engine, Listener
from rankwise.serve._engine.executor import Executor
from rankwise.serve._engine.generation import Delta, Generation
from rankwise.serve._engine.scheduler import Limits, Sequence, Update
from rankwise.serve._engine.sizing import settle
from rankwise.serve._engine.tokenizer import Tokenizer
from rankwise.serve._errors import RequestError
from rankwise.serve._models.checkpoint import Checkpoint
from rankwise.serve._models.llama import check_weights
from rankwise.serve._models.sharding import shards
from rankwise.serve._models.source import ModelSource
from rankwise.serve._params import SamplingParams
from rankwise.serve._step import Draw

# No token is this long, so a longer text can be refused without the time to tokenize it.
_MOST_CHARACTERS_PER_TOKEN = 128

Request = tuple[list[int], SamplingParams]


class Service:
    def __init__(self, model: str, options: EngineOptions) -> None:
        # All that a user can get wrong is checked before any worker starts.
        source = ModelSource(model, options.revision)
        spec = source.read_spec()
        stages = shards(spec, options.tensor_parallel_size, options.pipeline_parallel_size)
        settings = settle(options, source, spec, stages)
        folder = source.folder()
        check_weights(spec, Checkpoint(folder))
        self.tokenizer = Tokenizer(folder, options.trust_remote_code)

        self.max_length, self._vocab_size = settings.max_length, spec.vocab_size
        limits = Limits(
            blocks=settings.blocks,
            step_tokens=settings.max_step_tokens,
            sequences=options.max_num_seqs,
            stages=len(stages),
            chunked=options.enable_chunked_prefill,
        )
        self.engine = Engine(
            Executor(settings, stages, options.distributed_executor_backend), limits
        )

    def tokens_of(self, prompt: str | Iterable[int]) -> list[int]:
        if not isinstance(prompt, str):
            return [operator.index(token) for token in prompt]
        if len(prompt) > self.max_length * _MOST_CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"prompt has {len(prompt)} characters, too many for a context of "
                f"{self.max_length} tokens",
                "prompt",
            )
        return self.tokenizer.encode(prompt)

    def start(self, requests: list[Request], listener: Listener) -> Generation:
        """Starts all the requests or none. Pass what `listener` hears to the result's `absorb`."""
        generation = Generation(self.engine, self.tokenizer)
        for prompt, params in requests:
            self._check(prompt, params)
            max_length = len(prompt) + params.max_tokens if params.max_tokens else self.max_length
            stop_tokens = frozenset(params.stop_token_ids or ())
            if not params.ignore_eos:
                stop_tokens |= self.tokenizer.end_tokens
            # With a seed from the start, a sequence that is computed again goes on the same way.
            seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
            for choice in range(params.n):
                draw = Draw(
                    float(params.temperature),
                    float(params.top_p),
                    params.top_k,
                    seed,
                    choice,
                    params.logprobs,
                )
                sequence = Sequence(list(prompt), draw, max_length, stop_tokens)
                generation.add_choice(sequence, params._stop_strings())
        self.engine.add(list(generation.open), listener)
        return generation

    def stream(self, requests: list[Request]) -> Generator[Delta, None, None]:
        news: queue.SimpleQueue[Update | Exception] = queue.SimpleQueue()
        generation = self.start(requests, news.put)
        try:
            while generation.open:
                if delta := generation.absorb(news.get()):
                    yield delta
        finally:
            generation.cancel()

    def _check(self, prompt: list[int], params: SamplingParams) -> None:
        params._check()
        if not prompt:
            raise RequestError("prompt is empty; give it at least one token", "prompt")
        for field, tokens in (("prompt", prompt), ("stop_token_ids", params.stop_token_ids)):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
                raise RequestError(
                    f"{field} has token ids outside the vocabulary, 0 to {self._vocab_size - 1}",
                    field,
                )
        if len(prompt) + (params.max_tokens or 1) > self.max_length:
            raise RequestError(
                f"prompt has {len(prompt)} tokens and max_tokens is {params.max_tokens}, but the "
                f"context holds {self.max_length}; shorten one of them",
                "prompt" if len(prompt) >= self.max_length else "max_tokens",
            )

    def close(self) -> None:
        self.engine.close()
