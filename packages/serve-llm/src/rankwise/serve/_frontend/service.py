"""A loaded model that takes prompts. `LLM`, the command line and the server all use it."""

import contextlib
import operator
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any

from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.process import starting_process
from rankwise.serve._engine.protocol import Vocabulary
from rankwise.serve._engine.sizing import EnginePlan, make_plan
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.chat_messages import Conversation, fallback_forms, for_template
from rankwise.serve._frontend.engine_client import EngineClient, Listener
from rankwise.serve._frontend.generation_config import (
    check_overrides,
    end_tokens,
    max_tokens_cap,
    sampling_defaults,
)
from rankwise.serve._frontend.grammars import check_grammar, grammar_of
from rankwise.serve._frontend.input_processor import InputProcessor, TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta, Generation, RequestEvent, RequestEvents
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._frontend.tokenizer_files import tokenizer_folder
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._models.loaders.weights import Weights

# Real text averages far fewer, so a longer prompt is refused without tokenizing it.
_MOST_CHARACTERS_PER_TOKEN = 32
_USUAL_CHARACTERS_PER_TOKEN = 6  # or fewer
_QUICK_CHARACTERS = 2**16  # few enough to tokenize whole


class Service:
    def __init__(self, name: str, options: EngineOptions, engine_process: bool = False) -> None:
        start = starting_process(options.worker_timeout)
        with start if engine_process else contextlib.nullcontext() as process:
            plan = self._read(name, options)
            self.engine_client = EngineClient(plan, process.result() if process else None)

    def _read(self, name: str, options: EngineOptions) -> EnginePlan:
        """All that a user can get wrong is checked here, before any worker starts."""
        is_dummy = options.load_format == "dummy"
        check_overrides(options.override_generation_config or {})
        source = ModelSource(
            name,
            options.revision,
            has_weights=not is_dummy,
            download_dir=options.download_dir,
            token=options.hf_token,
            overrides=options.hf_overrides,
        )
        model, config = read_model(source, options.trust_remote_code, partial(make_plan, options))
        plan = make_plan(options, model)
        self.weights = Weights(model, is_dummy)
        self.weights.check()
        folder = source.folder()
        self.tokenizer = Tokenizer(
            tokenizer_folder(source, options),
            None if options.tokenizer else config,
            options.chat_template,
            options.trust_remote_code,
        )
        self.max_length, vocab_size = plan.settings.max_length, model.spec.vocab_size
        self.sampling_defaults = sampling_defaults(
            folder, options.generation_config, options.override_generation_config
        )
        self.max_tokens_cap = max_tokens_cap(options, self.sampling_defaults)
        ends = end_tokens(folder, self.tokenizer.end_token, vocab_size, options)
        self.inputs = InputProcessor(self.max_length, vocab_size, ends, options.seed)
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
        """Tokenizes only the start of a long text, to refuse it without the cost of the rest."""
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
            for structured in fallback_forms(messages):
                with contextlib.suppress(RequestError):
                    return self.tokenizer.render(structured, options)
            raise

    def prepare(
        self,
        requests: Iterable[TokenizedRequest],
        on_grammar: Callable[[str, str], None] = check_grammar,
    ) -> Generation:
        """Validates the requests. Nothing runs before `start`.

        `on_grammar` is called with each grammar and the field that asked for it.
        """
        generation = Generation(self.tokenizer)
        grammars: dict[int, int] = {}  # by identity: prompts often share one
        for request in requests:
            self.inputs.check(request)
            structured = request.params.structured_outputs
            if structured is not None and id(structured) not in grammars:
                grammars[id(structured)] = len(grammars)
                generation.command.grammars.append(self._grammar(request))
                on_grammar(generation.command.grammars[-1], request.grammar_field)
            for choice in self.inputs.choices(request, grammars.get(id(structured))):
                generation.add_choice(choice, request.params)
        return generation

    def _grammar(self, request: TokenizedRequest) -> str:
        field, structured = request.grammar_field, request.params.structured_outputs
        assert structured is not None
        grammar = grammar_of(structured, field)
        if self.tokenizer.as_json is None or not self.inputs.end_tokens:
            raise RequestError(
                f"{field} needs a model with an end-of-sequence token, and a tokenizer.json whose "
                "tokens stand for bytes",
                field,
            )
        return grammar

    def start(self, generation: Generation, listener: Listener) -> None:
        """Pass each event that `listener` gets to `process`, and finally call `cancel`."""
        if generation.command.grammars and not self._has_sent_vocabulary:
            assert self.tokenizer.as_json is not None
            size = max(self.inputs.vocab_size, len(self.tokenizer))
            vocabulary = Vocabulary(self.tokenizer.as_json, size, sorted(self.inputs.end_tokens))
            self.engine_client.send(vocabulary)
            self._has_sent_vocabulary = True
        self.engine_client.add(generation.command, listener)

    def process(self, generation: Generation, event: RequestEvent) -> Delta | None:
        delta = generation.process(event)
        if delta and delta.finish_reason:  # the engine knows nothing of stop strings
            self.engine_client.cancel([generation.command.requests[delta.index].id])
        return delta

    def cancel(self, generation: Generation) -> None:
        self.engine_client.cancel(generation.open)

    def stream(
        self, generation: Generation, events: RequestEvents | None = None
    ) -> Generator[Delta, None, None]:
        """Runs a prepared generation. Another thread can abort it by an exception in `events`."""
        events = events or RequestEvents()
        try:
            self.start(generation, events.put)
            while generation.open:
                if delta := self.process(generation, events.get()):
                    yield delta
        finally:
            self.cancel(generation)

    def close(self) -> None:
        self.engine_client.engine.close()
