"""Compiling requests' grammars with llguidance, and giving each sequence its matcher."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from llguidance import LLMatcher, LLTokenizer

from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._engine.protocol import AddRequests, EngineRequest, Vocabulary
from rankwise.serve._engine.sequence import Matcher, Sequence
from rankwise.serve._engine.thinking import TagTokens, ThinkingMatcher

_CACHED_GRAMMARS = 64


class StructuredOutputManager:
    """Compiling may take seconds, so it has its own thread. Only requests with a grammar wait."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._compiler = SerialExecutor("rankwise-grammars")
        self._compiling: list[tuple[AddRequests, Future[None]]] = []  # oldest first
        self.waiting: set[int] = set()  # ids of their requests, unless cancelled

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        @functools.cache
        def tokenizer() -> LLTokenizer:
            return LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, vocabulary.end_tokens)

        @functools.lru_cache(_CACHED_GRAMMARS)
        def compiled(grammar: str) -> LLMatcher:
            return LLMatcher(tokenizer(), grammar, log_level=0)

        self._compiled = compiled
        self._tags = functools.cache(lambda: TagTokens(tokenizer(), vocabulary.end_tokens))

    def compile(self, command: AddRequests) -> None:
        self.waiting.update(request.id for request in command.requests)
        done = self._compiler.submit(self._fill_cache, command)
        self._compiling.append((command, done))
        done.add_done_callback(lambda _: self._wake())

    def _fill_cache(self, command: AddRequests) -> None:
        if any(request.id in self.waiting for request in command.requests):
            for grammar in command.grammars[:_CACHED_GRAMMARS]:
                self._compiled(grammar)
            if any(request.thinking != "over" for request in command.requests):
                self._tags()

    def take_compiled(self) -> Iterator[tuple[AddRequests, BaseException | None]]:
        while self._compiling and self._compiling[0][1].done():
            command, done = self._compiling.pop(0)
            requests = [request for request in command.requests if request.id in self.waiting]
            self.waiting.difference_update(request.id for request in requests)
            yield AddRequests(requests, command.grammars), done.exception()

    def sequences(self, command: AddRequests) -> Iterator[Sequence]:
        digests: dict[object, list[bytes]] = {}  # shared by the choices of one prompt
        for request in command.requests:
            make_matcher = None
            if request.grammar is not None or request.thinking != "over":
                make_matcher = functools.partial(self._matcher, request, command.grammars)
            shared = digests.setdefault(
                (id(request.prompt), request.cache_salt, request.adapter), []
            )
            sequence = Sequence(request, make_matcher, shared)
            sequence.group = command
            yield sequence

    def _matcher(self, request: EngineRequest, grammars: list[str]) -> Matcher:
        answer = None
        if request.grammar is not None:
            answer = self._compiled(grammars[request.grammar]).deep_copy()
            if request.thinking == "over":
                return answer
        return ThinkingMatcher(self._tags(), answer, request.thinking, request.thinking_budget)

    def close(self) -> None:
        self._compiler.stop()
