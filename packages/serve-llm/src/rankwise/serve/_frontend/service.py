"""A loaded model that takes prompts: what `LLM`, the command line and the server all stand on."""

import contextlib
import operator
import queue
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any

from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.process import starting_process
from rankwise.serve._engine.protocol import Vocabulary
from rankwise.serve._engine.sizing import EngineSizes, make_plan
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.chat import Conversation, for_template, plainer_forms
from rankwise.serve._frontend.defaults import end_tokens, sampling_defaults
from rankwise.serve._frontend.generation import Delta, Generation, News
from rankwise.serve._frontend.grammars import check_grammar, grammar_of
from rankwise.serve._frontend.jobs import JobMaker, TokenizedRequest
from rankwise.serve._frontend.switchboard import Listener, Switchboard
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._models.model import read_model

# Text averages far fewer, so a longer one can be refused without the time to tokenize it.
_MOST_CHARACTERS_PER_TOKEN = 32
_USUAL_CHARACTERS_PER_TOKEN = 6  # or fewer
_QUICK_CHARACTERS = 2**16  # to tokenize


class Service:
    def __init__(self, name: str, options: EngineOptions, engine_process: bool = False) -> None:
        start = starting_process(options.worker_timeout)
        with start if engine_process else contextlib.nullcontext() as process:
            plan = self._read(name, options)
            self.switchboard = Switchboard(plan, process.result() if process else None)

    def _read(self, name: str, options: EngineOptions) -> EngineSizes:
        """All that a user can get wrong is checked here, before any worker starts."""
        is_dummy = options.load_format == "dummy"
        source = ModelSource(name, options.revision, has_weights=not is_dummy)
        model, config = read_model(source, options.trust_remote_code, partial(make_plan, options))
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
        self.max_length, vocab_size = plan.settings.max_length, model.spec.vocab_size
        self.sampling_defaults = sampling_defaults(folder, options.generation_config)
        ends = end_tokens(folder, self.tokenizer.end_token, vocab_size)
        self.jobs = JobMaker(self.max_length, vocab_size, ends, options.seed)
        self._has_sent_vocabulary = False
        return plan

    def tokens_of(
        self,
        prompt: str | Iterable[int],
        add_special_tokens: bool = True,
        field: str = "prompt",
        must_fit: bool = True,
    ) -> list[int]:
        if not isinstance(prompt, str):
            return [operator.index(token) for token in prompt]
        is_hopeless = len(prompt) > self.max_length * _MOST_CHARACTERS_PER_TOKEN
        if is_hopeless or (must_fit and self._start_overflows(prompt, field)):
            raise RequestError(
                f"{field} has {len(prompt)} characters, too many for a context of "
                f"{self.max_length} tokens; shorten it",
                field,
            )
        return self.tokenizer.encode(prompt, add_special_tokens, field)

    def _start_overflows(self, text: str, field: str) -> bool:
        """Spares most of the time and memory that a text of several contexts would take."""
        length = max(self.max_length * _USUAL_CHARACTERS_PER_TOKEN, _QUICK_CHARACTERS)
        if len(text) <= length:
            return False
        # The margin is for the word that is cut in two.
        return len(self.tokenizer.encode(text[:length], False, field)) > self.max_length + 256

    def chat_tokens(
        self,
        messages: Conversation,
        add_special_tokens: bool,
        options: Mapping[str, Any],
        must_fit: bool = True,
    ) -> list[int]:
        """`options` go to the template."""
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        text = self._render(for_template(messages), options)
        return self.tokens_of(text, add_special_tokens, "messages", must_fit)

    def _render(self, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        try:
            return self.tokenizer.render(messages, options)
        except RequestError:
            for form in plainer_forms(messages):
                with contextlib.suppress(RequestError):
                    return self.tokenizer.render(form, options)
            raise

    def prepare(
        self,
        requests: Iterable[TokenizedRequest],
        try_grammar: Callable[[str, str], None] = check_grammar,
    ) -> Generation:
        """Checks all the requests. Nothing runs before `start`.

        `try_grammar` gets each grammar, and the field that asked for it.
        """
        generation = Generation(self.tokenizer)
        grammars: dict[int, int] = {}  # by the form's identity: prompts often share one
        for request in requests:
            self.jobs.check(request)
            form = request.params.structured_outputs
            if form is not None and id(form) not in grammars:
                grammars[id(form)] = len(grammars)
                generation.order.grammars.append(self._grammar(request))
                try_grammar(generation.order.grammars[-1], request.form_field)
            for job in self.jobs.make(request, grammars.get(id(form))):
                generation.add_choice(job, request.params)
        return generation

    def _grammar(self, request: TokenizedRequest) -> str:
        field, form = request.form_field, request.params.structured_outputs
        assert form is not None
        grammar = grammar_of(form, field)
        if self.tokenizer.as_json is None or not self.jobs.end_tokens:
            raise RequestError(
                f"{field} needs a model with an end-of-sequence token, and a tokenizer.json whose "
                "tokens stand for bytes",
                field,
            )
        return grammar

    def start(self, generation: Generation, listener: Listener) -> None:
        """Pass what `listener` hears to `absorb`, and in the end call `cancel`."""
        if generation.order.grammars and not self._has_sent_vocabulary:
            assert self.tokenizer.as_json is not None
            size = max(self.jobs.vocab_size, len(self.tokenizer))
            vocabulary = Vocabulary(self.tokenizer.as_json, size, sorted(self.jobs.end_tokens))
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

    def stream(self, requests: Iterable[TokenizedRequest]) -> Generator[Delta, None, None]:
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
