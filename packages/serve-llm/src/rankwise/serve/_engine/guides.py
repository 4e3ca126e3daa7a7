"""Following a grammar token by token, with llguidance."""

import functools

from llguidance import LLMatcher, LLTokenizer

from rankwise.serve._engine.protocol import Vocabulary


class Guides:
    def __init__(self, vocabulary: Vocabulary) -> None:
        tokenizer = LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, vocabulary.end_tokens)
        self._compile = functools.lru_cache(16)(
            functools.partial(LLMatcher, tokenizer, log_level=0)
        )

    def start(self, grammar: str) -> LLMatcher:
        return self._compile(grammar).deep_copy()
