"""Following a grammar token by token, with llguidance."""

import functools

from llguidance import LLMatcher, LLTokenizer

from rankwise.serve._engine.protocol import Vocabulary

_KEPT_GRAMMARS = 64


class Guides:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(self._compile_anew)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        words = self._vocabulary
        return LLTokenizer(words.tokenizer_json, words.size, words.end_tokens)

    def _compile_anew(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0)

    def compile_ahead(self, grammars: list[str]) -> None:
        """This may take seconds, which the engine's own thread must not spend in `start`."""
        for grammar in grammars[:_KEPT_GRAMMARS]:
            self._compile(grammar)

    def start(self, grammar: str) -> LLMatcher:
        return self._compile(grammar).deep_copy()
