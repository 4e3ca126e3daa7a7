"""A loaded model that takes prompts: what `LLM`, the command line and the server all stand on."""

import contextlib
import itertools
import operator
import queue
import random
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.process import starting_process
from rankwise.serve._engine.protocol import Job, Vocabulary
from rankwise.serve._engine.sizing import Plan, make_plan
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.chat import Conversation, for_template
from rankwise.serve._frontend.defaults import end_tokens, sampling_defaults
from rankwise.serve._frontend.generation import Delta, Generation, News
from rankwise.serve._frontend.grammars import grammar_of
from rankwise.serve._frontend.switchboard import Listener, Switchboard
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._models.model import read_model
from rankwise.serve._models.source import ModelSource
from rankwise.serve._models.weights import Weights
from rankwise.serve._params import SamplingParams
from rankwise.serve._step import Draw

# Text averages far fewer, so a longer one can be refused without the time to tokenize it.
_MOST_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    params: SamplingParams
    # What errors call the prompt and the structured output.
    prompt_field: str = "prompt"
    form_field: str = "structured_outputs"


class Service:
    def __init__(self, name: str, options: EngineOptions, engine_process: bool = False) -> None:
        start = starting_process(options.worker_timeout)
        with start if engine_process else contextlib.nullcontext() as process:
            plan = self._read(name, options)
            self.switchboard = Switchboard(plan, process.result() if process else None)

    def _read(self, name: str, options: EngineOptions) -> Plan:
        """All that a user can get wrong is checked here, before any worker starts."""
        is_dummy = options.load_format == "dummy"
        source = ModelSource(name, options.revision, has_weights=not is_dummy)
        model, config = read_model(source, options.trust_remote_code)
        plan = make_plan(options, model)
        self.weights = Weights(model, is_dummy)
        self.weights.check()
        folder = source.folder()
        self.tokenizer = Tokenizer(
            ModelSource(options.tokenizer, has_weights=False).folder()
            if options.tokenizer
            else folder,
            None if options.tokenizer else config,
            options.chat_template,
            options.trust_remote_code,
        )
        self.max_length, self._vocab_size = plan.settings.max_length, model.spec.vocab_size
        self.sampling_defaults = sampling_defaults(folder, options.generation_config)
        self._end_tokens = end_tokens(folder, self.tokenizer.end_token, self._vocab_size)
        self._ids, self._seeds = itertools.count(), random.Random(options.seed)
        self._has_sent_vocabulary = False
        return plan

    def tokens_of(
        self, prompt: str | Iterable[int], add_special_tokens: bool = True, field: str = "prompt"
    ) -> list[int]:
        if not isinstance(prompt, str):
            return [operator.index(token) for token in prompt]
        if len(prompt) > self.max_length * _MOST_CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"{field} has {len(prompt)} characters, too many for a context of "
                f"{self.max_length} tokens; shorten it",
                field,
            )
        return self.tokenizer.encode(prompt, add_special_tokens, field)

    def chat_tokens(
        self, messages: Conversation, add_special_tokens: bool, options: Mapping[str, Any]
    ) -> list[int]:
        """`options` go to the template."""
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        text = self.tokenizer.render(for_template(messages), options)
        return self.tokens_of(text, add_special_tokens, "messages")

    def prepare(self, requests: Iterable[Request]) -> Generation:
        """Checks all the requests. Nothing runs before `start`."""
        generation = Generation(self.tokenizer)
        grammars: dict[int, int] = {}  # by the form's identity: prompts often share one
        for request in requests:
            self._check(request)
            form = request.params.structured_outputs
            if form is not None and id(form) not in grammars:
                grammars[id(form)] = len(grammars)
                generation.order.grammars.append(self._grammar(request))
            for job in self._jobs(request, grammars.get(id(form))):
                generation.add_choice(job, request.params)
        return generation

    def _grammar(self, request: Request) -> str:
        field, form = request.form_field, request.params.structured_outputs
        assert form is not None
        grammar = grammar_of(form, field)
        if self.tokenizer.as_json is None or not self._end_tokens:
            raise RequestError(
                f"{field} needs a model with a tokenizer.json and an end-of-sequence token", field
            )
        return grammar

    def _jobs(self, request: Request, grammar: int | None) -> Iterable[Job]:
        prompt, params = request.prompt, request.params
        stop_tokens = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_tokens |= self._end_tokens
        # With a seed from the start, a sequence that is computed again goes on the same way.
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
        most = self.max_length - len(prompt) if params.max_tokens is None else params.max_tokens
        for choice in range(params.n):
            yield Job(
                next(self._ids),
                prompt,
                _draw(params, seed, choice),
                max_length=len(prompt) + most,
                min_length=len(prompt) + params.min_tokens,
                stop_tokens=stop_tokens,
                prompt_logprobs=params.prompt_logprobs,
                grammar=grammar,
            )

    def check_tokens(self, tokens: Iterable[int], field: str) -> None:
        if not 0 <= min(tokens, default=0) <= max(tokens, default=0) < self._vocab_size:
            raise RequestError(
                f"{field} has token ids outside the vocabulary, 0 to {self._vocab_size - 1}", field
            )

    def _check(self, request: Request) -> None:
        prompt, params, field = request.prompt, request.params, request.prompt_field
        params._check()
        if not prompt:
            raise RequestError(f"{field} is empty; give it at least one token", field)
        self.check_tokens(prompt, field)
        self.check_tokens(params.stop_token_ids or (), "stop_token_ids")
        self.check_tokens(params.logit_bias or (), "logit_bias")
        wanted = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if len(prompt) + wanted > self.max_length:
            limit = "max_tokens" if params.max_tokens is not None else "min_tokens"
            raise RequestError(
                f"{field} has {len(prompt)} tokens and {limit} asks for {wanted} more, but the "
                f"context holds {self.max_length}; shorten one of them",
                field if len(prompt) >= self.max_length else limit,
            )

    def start(self, generation: Generation, listener: Listener) -> None:
        """Pass what `listener` hears to `absorb`, and in the end call `cancel`."""
        if generation.order.grammars and not self._has_sent_vocabulary:
            assert self.tokenizer.as_json is not None
            size = max(self._vocab_size, len(self.tokenizer))
            vocabulary = Vocabulary(self.tokenizer.as_json, size, sorted(self._end_tokens))
            self.switchboard.engine.send(vocabulary)
            self._has_sent_vocabulary = True
        self.switchboard.add(generation.order, listener)

    def absorb(self, generation: Generation, news: News) -> Delta | None:
        delta = generation.absorb(news)
        if delta and delta.finish_reason:  # the engine knows nothing of stop strings
            self.switchboard.cancel([generation.order.jobs[delta.index].id])
        return delta

    def cancel(self, generation: Generation) -> None:
        self.switchboard.cancel(generation.open)

    def stream(self, requests: Iterable[Request]) -> Generator[Delta, None, None]:
        news: queue.SimpleQueue[News] = queue.SimpleQueue()
        generation = self.prepare(requests)
        try:
            self.start(generation, news.put)
            while generation.open:
                if delta := self.absorb(generation, news.get()):
                    yield delta
        finally:
            self.cancel(generation)

    def close(self) -> None:
        self.switchboard.engine.close()


def _draw(params: SamplingParams, seed: int, choice: int) -> Draw:
    return Draw(
        temperature=float(params.temperature),
        top_p=float(params.top_p),
        top_k=params.top_k,
        min_p=float(params.min_p),
        seed=seed,
        choice=choice,
        logprobs=params.logprobs,
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        repetition_penalty=float(params.repetition_penalty),
        logit_bias={token: float(bias) for token, bias in (params.logit_bias or {}).items()},
    )
