"""A loaded model that takes prompts. `LLM`, the command line and the server all use it."""

import contextlib
import operator
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

from rankwise.serve._config import MAX_LORA_RANK, EngineOptions
from rankwise.serve._engine.process import EngineLauncher
from rankwise.serve._engine.protocol import Vocabulary
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.adapters import Adapter, AdapterReader, LoadedAdapters, with_room_for
from rankwise.serve._frontend.chat_messages import Conversation, fallback_forms, for_template
from rankwise.serve._frontend.draft_files import find_draft_model
from rankwise.serve._frontend.embedder import Embedder
from rankwise.serve._frontend.engine_client import EngineClient, Listener
from rankwise.serve._frontend.generation_config import (
    check_overrides,
    end_tokens,
    sampling_defaults,
)
from rankwise.serve._frontend.gguf_files import generation_folder, tokenizer_folder
from rankwise.serve._frontend.grammars import check_grammar, grammar_of
from rankwise.serve._frontend.input_processor import (
    MOST_CHARACTERS_PER_TOKEN,
    InputProcessor,
    TokenizedRequest,
)
from rankwise.serve._frontend.model_files import ModelFiles, find_model
from rankwise.serve._frontend.output_processor import Delta, Generation, RequestEvent, RequestEvents
from rankwise.serve._frontend.replicas.engines import ReplicaLauncher
from rankwise.serve._frontend.replicas.replica_set import Engines, ReplicaSet
from rankwise.serve._frontend.token_limits import token_limits
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._log import log, logger
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._params import SamplingParams
from rankwise.serve._reasoning import REASONING_PARSERS, Thinking, thinking_after, thinking_within

_TAG_TOKENS = 16  # enough for a tag in bytes, and blank lines


class Service:
    inputs: InputProcessor

    def __init__(
        self,
        name: str,
        options: EngineOptions,
        engine_process: bool = False,
        lora_modules: Mapping[str, str] | None = None,
    ) -> None:
        """`lora_modules` has the path of each adapter that requests may name."""
        self.reasoning_parser = options.reasoning_parser
        options = replace(options, enable_lora=True) if lora_modules else options
        check_overrides(options.override_generation_config or {})
        launcher: EngineLauncher | ReplicaLauncher = (
            ReplicaLauncher(options)
            if options.data_parallel_size > 1
            else EngineLauncher(options, in_process=not engine_process)
        )
        with launcher:
            # All that a user can get wrong is checked first, before any weights are loaded.
            files = find_model(name, options)
            self._read(name, files, options)
            settled = self._read_adapters(files, options, lora_modules or {})
            generates = files.model.spec.has_head
            draft_model = find_draft_model(options, self.tokenizer) if generates else None
            plan = make_plan(settled, files.model, draft_model)
            self.engine_client: Engines = (
                ReplicaSet(plan, launcher)
                if isinstance(launcher, ReplicaLauncher)
                else EngineClient(plan, launcher)
            )
        # With `auto`, the context is known only once the engine has sized its cache.
        self.max_length = self.inputs.max_length = self.engine_client.max_length
        self.adapters = LoadedAdapters(self.engine_client.send)
        self._adapters_lock = threading.Lock()
        for adapter in filter(None, [self.own_adapter, *self.named_adapters.values()]):
            self.adapters.load(adapter)
        self._embedder: Embedder | str = files.pooling if isinstance(files.pooling, str) else ""
        if not isinstance(files.pooling, str):
            width, is_chosen = files.model.spec.hidden_size, (options.max_model_len or 0) > 0
            self._embedder = Embedder(
                files.pooling, self.tokenizer, width, self.max_length, is_chosen
            )
            log(self._embedder.describe())

    def _read(self, name: str, files: ModelFiles, options: EngineOptions) -> None:
        model, overrides = files.model, options.override_generation_config or {}
        self.weights = Weights(model, options.load_format == "dummy")
        self.weights.check()
        if model.scheme and model.scheme.ignored:
            logger.warning(
                "%s also quantises its %s. Rankwise reads only the quantised weights, and computes "
                "the rest at least as precisely, so answers may differ slightly from vLLM's",
                *(name, " and ".join(model.scheme.ignored)),
            )
        self.max_length, vocab_size = model.spec.max_positions, model.spec.vocab_size
        with tokenizer_folder(files.tokenizer) as folder:
            own_config = None if options.tokenizer or model.is_gguf else files.config
            self.tokenizer: Tokenizer = Tokenizer(
                folder, own_config, options.chat_template, options.trust_remote_code
            )
        with generation_folder(model.source) as folder:
            self.sampling_defaults = sampling_defaults(folder, options.generation_config, overrides)
            ends = end_tokens(folder, self.tokenizer.end_token, vocab_size, options)
        # As in vLLM, the server's operator can set a limit, while the model's value is a default.
        self.max_tokens_cap: int | None = overrides.get("max_new_tokens")
        self.inputs = InputProcessor(self.max_length, vocab_size, ends, options.seed)
        self._has_sent_vocabulary = False

    def _read_adapters(
        self, files: ModelFiles, options: EngineOptions, lora_modules: Mapping[str, str]
    ) -> EngineOptions:
        """Returns the engine's options, with room for them."""
        most_rank = options.max_lora_rank or MAX_LORA_RANK
        reader = AdapterReader(files.model, options, most_rank, files.pooling)
        self.own_adapter = reader.read(str(files.adapter)) if files.adapter else None
        self.named_adapters = {name: reader.read(path) for name, path in lora_modules.items()}
        settled = with_room_for(options, self.own_adapter, self.named_adapters.values())
        self.adapter_reader = replace(reader, most_rank=settled.lora_rank)
        return settled

    def set_adapter(self, name: str | None, adapter: Adapter | None) -> Adapter | None:
        """Loads, replaces or unloads one, and returns the old one. The model's own has no name."""
        if adapter is not None:
            self.adapters.load(adapter)
        with self._adapters_lock:
            old = self.own_adapter if name is None else self.named_adapters.get(name)
            if name is None:
                self.own_adapter = adapter
            elif adapter is None:
                self.named_adapters.pop(name, None)
            else:
                self.named_adapters[name] = adapter
        if old is not None:
            self.adapters.unload(old)
        return old

    def embedder(self) -> Embedder:
        if isinstance(self._embedder, str):
            raise RequestError(f"there are no embeddings here: {self._embedder}", "model")
        return self._embedder

    def check_generates(self) -> None:
        if not self.weights.model.spec.has_head:
            raise RequestError(
                "the model only embeds, as it has no lm_head or was started with --runner "
                "pooling; use /v1/embeddings or LLM.embed",
                "model",
            )

    def tokens_of(
        self,
        prompt: str | Iterable[int],
        add_special_tokens: bool = True,
        field: str = "prompt",
        must_fit: bool = True,
    ) -> list[int]:
        if not isinstance(prompt, str):
            return [operator.index(token) for token in prompt]
        is_hopeless = len(prompt) > self.max_length * MOST_CHARACTERS_PER_TOKEN
        if is_hopeless or (must_fit and self.tokenizer.overflows(prompt, self.max_length, field)):
            raise RequestError(
                f"{field} has {len(prompt)} characters, too many for a context of "
                f"{self.max_length} tokens; shorten it",
                field,
            )
        return self.tokenizer.encode(prompt, add_special_tokens, field)

    def truncated(
        self,
        prompt: str | Iterable[int],
        params: SamplingParams,
        add_special_tokens: bool = True,
        field: str = "prompt",
        keeps_start: bool = False,
    ) -> list[int]:
        """The prompt's tokens, within `truncate_prompt_tokens` if that is given."""
        if (count := params.truncate_prompt_tokens) is None:
            return self.tokens_of(prompt, add_special_tokens, field)
        if count == -1:
            wanted = params.max_tokens
            count = self.max_length - (1 if wanted is None or wanted >= self.max_length else wanted)
        first = []
        if isinstance(prompt, str):
            most = self.max_length * MOST_CHARACTERS_PER_TOKEN
            prompt = prompt[:most] if keeps_start else prompt[-most:]
            first = self.tokenizer.encode("", add_special_tokens, field)[:1]
        tokens = self.tokens_of(prompt, add_special_tokens, field, must_fit=False)
        if keeps_start or len(tokens) <= count:
            return tokens[:count]
        first = first if count > 1 and tokens[:1] == first else []  # models need their BOS
        return first + tokens[len(first) - count :]

    def chat_tokens(
        self,
        messages: Conversation,
        add_special_tokens: bool,
        options: Mapping[str, Any],
        must_fit: bool = True,
    ) -> list[int]:
        text, _ = self.chat_text(messages, options)
        return self.tokens_of(text, add_special_tokens, "messages", must_fit)

    def chat_text(self, messages: Conversation, options: Mapping[str, Any]) -> tuple[str, Thinking]:
        """The prompt, and where it leaves a reasoning model. `options` go to the template."""
        continues, plain = options.get("continue_final_message"), for_template(messages)
        text = self._render(plain, {"add_generation_prompt": not continues, **options})
        if self.reasoning_parser is None:
            return text, "over"
        if continues:
            return text, thinking_within(plain[-1]["content"])
        return text, thinking_after(text, REASONING_PARSERS[self.reasoning_parser])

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
        # By identity, since prompts often share them.
        grammars: dict[int, int] = {}
        limits: dict[int, dict[str, Any]] = {}
        for request in requests:
            params, structured = request.params, request.params.structured_outputs
            if id(params) not in limits:
                self.inputs.check_params(params)
                limits[id(params)] = token_limits(params, self.tokenizer, self.inputs.vocab_size)
            self.inputs.check_prompt(request)
            if structured is not None and id(structured) not in grammars:
                grammars[id(structured)] = len(grammars)
                generation.command.grammars.append(self._grammar(request))
                on_grammar(generation.command.grammars[-1], request.grammar_field)
            grammar, own = (
                grammars.get(id(structured)),
                limits[id(params)] | self._thinking(request),
            )
            for choice in self.inputs.choices(request, grammar=grammar, **own):
                generation.add_choice(choice, params)
        return generation

    def _thinking(self, request: TokenizedRequest) -> dict[str, Any]:
        """The engine follows the thinking only if a grammar comes after it, or a budget ends it."""
        budget, field = request.params.thinking_token_budget, "thinking_token_budget"
        if budget in (None, -1):
            if self.reasoning_parser is None or request.params.structured_outputs is None:
                return {}
            budget = None
        elif self.reasoning_parser is None:
            raise RequestError(f"{field} needs a server with --reasoning-parser", field)
        else:
            self._require_bytes(field)
        ending = self.tokenizer.decode(request.prompt[-_TAG_TOKENS:])
        thinking = request.thinking or thinking_after(ending, "possible")
        return {"thinking": thinking, "thinking_budget": budget}

    def _grammar(self, request: TokenizedRequest) -> str:
        field, structured = request.grammar_field, request.params.structured_outputs
        assert structured is not None
        grammar = grammar_of(structured, field)
        self._require_bytes(field)
        return grammar

    def _require_bytes(self, field: str) -> None:
        if self.tokenizer.as_json is None or not self.inputs.end_tokens:
            raise RequestError(
                f"{field} needs a model with an end-of-sequence token, and a tokenizer.json whose "
                "tokens stand for bytes",
                field,
            )

    def start(self, generation: Generation, listener: Listener) -> None:
        """Pass each event that `listener` gets to `process`, and finally call `cancel`."""
        if not self._has_sent_vocabulary and generation.command.needs_vocabulary:
            assert self.tokenizer.as_json is not None
            size = max(self.inputs.vocab_size, len(self.tokenizer))
            vocabulary = Vocabulary(self.tokenizer.as_json, size, sorted(self.inputs.end_tokens))
            self.engine_client.send(vocabulary)
            self._has_sent_vocabulary = True
        own = self.own_adapter  # read once, since a push may replace it
        generation.adapters = adapters = [each or own for each in generation.adapters]
        with self.adapters.ids(filter(None, adapters)) as ids:
            for request, adapter in zip(generation.command.requests, adapters, strict=True):
                request.adapter = ids[adapter] if adapter else None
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
        self.engine_client.close()
