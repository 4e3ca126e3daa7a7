"""The text before an embedding, and the vector after it, as sentence-transformers has them."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.input_processor import MOST_CHARACTERS_PER_TOKEN, TokenizedRequest
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._models.loaders.pooling import PoolingSpec
from rankwise.serve._params import SamplingParams
from rankwise.serve._pooling import PoolingParams

_NO_SAMPLING = SamplingParams()
_TRUNCATE = "truncate_prompt_tokens"


class Embedder:
    def __init__(
        self, spec: PoolingSpec, tokenizer: Tokenizer, width: int, context: int, is_chosen: bool
    ) -> None:
        """A context that `is_chosen` by the user wins over the limit in the model's files."""
        self._spec, self._tokenizer, self._width = spec, tokenizer, width
        own = (
            tokenizer.pretrained.model_max_length if spec.has_tokenizers_limit else spec.max_tokens
        )
        self.max_tokens = context if is_chosen else min(context, int(own or context))

    def describe(self) -> str:
        spec = self._spec
        facts = [
            "the last token" if spec.mode == "last" else "the mean",
            "normalised" if spec.normalises else "not normalised",
            f"of up to {self.max_tokens} tokens",
            *(["through the chat template"] if spec.message_format else []),
            *([f"after the prompt {spec.prompt!r:.200}"] if spec.prompt else []),
        ]
        return f"Embeddings: {', '.join(facts)}"

    def request(
        self,
        given: str | Iterable[int],
        params: PoolingParams,
        field: str = "prompt",
        add_special_tokens: bool = True,
        side: str | None = None,
        cache_salt: str | None = None,
    ) -> TokenizedRequest:
        """`side` is the end that truncation cuts. Token ids are taken as they are."""
        if (params.dimensions or 0) > self._width:
            raise RequestError(f"dimensions must be at most {self._width}", "dimensions")
        count, most = params.truncate_prompt_tokens, self.max_tokens
        if count is not None and count > most:
            raise RequestError(f"{_TRUNCATE} must be at most {most}, or -1", _TRUNCATE)
        keeps_start = (side or self._tokenizer.pretrained.truncation_side) == "right"
        too_long = f"the model embeds at most {most} tokens; shorten it, or set {_TRUNCATE}"
        if isinstance(given, str):
            is_hopeless = len(given) > (characters := most * MOST_CHARACTERS_PER_TOKEN)
            if count is None and (is_hopeless or self._tokenizer.overflows(given, most, field)):
                raise RequestError(f"{field} has {len(given)} characters, and {too_long}", field)
            given = given[:characters] if keeps_start else given[-characters:]
            tokens = self._encode(given, add_special_tokens, field)
        else:
            tokens = [operator.index(token) for token in given]
        if count is None and len(tokens) > most:
            raise RequestError(f"{field} has {len(tokens)} tokens, and {too_long}", field)
        if count is not None and len(tokens) > (count := most if count == -1 else count):
            frame = self._frame(add_special_tokens, field) if isinstance(given, str) else (0, 0)
            tokens = _truncated(tokens, count, frame, keeps_start)
        return TokenizedRequest(
            tokens, _NO_SAMPLING, field, cache_salt=cache_salt, pooling=self._spec.mode
        )

    def _encode(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        prompt, form = self._spec.prompt, self._spec.message_format
        if form is None:
            return self._tokenizer.encode(prompt + text, add_special_tokens, field)
        turns = [*([("system", prompt)] if prompt else []), ("user", text)]
        messages: list[dict[str, Any]] = [
            {"role": role, "content": said if form == "flat" else [{"type": "text", "text": said}]}
            for role, said in turns
        ]
        return self._tokenizer.encode(self._tokenizer.render(messages, {}), False, field)

    def _frame(self, add_special_tokens: bool, field: str) -> tuple[int, int]:
        """How many tokens go before and after any text."""
        one, other = (self._encode(text, add_special_tokens, field) for text in "a0")
        return _shared(one, other), _shared(one[::-1], other[::-1])

    def vector(self, pooled: bytes, params: PoolingParams) -> NDArray[np.float32]:
        spec, dimensions = self._spec, params.dimensions or self._spec.dimensions
        vector = np.frombuffer(pooled, np.float32)[:dimensions].astype(np.float64)
        choices = (params.normalize, params.use_activation, spec.normalises)
        if next(each for each in choices if each is not None):
            vector /= max(np.sqrt(np.square(vector).sum()), 1e-12)
        return vector[: dimensions or spec.truncate_dim].astype(np.float32)


def _shared(one: list[int], other: list[int]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


def _truncated(
    tokens: list[int], count: int, frame: tuple[int, int], keeps_start: bool
) -> list[int]:
    """Cuts the text and not what is around it, since the end token may be what is pooled."""
    before, after = frame
    if count <= (kept := after if keeps_start else before + after):
        raise RequestError(f"{_TRUNCATE} must be above the {kept} tokens that are added", _TRUNCATE)
    head = count - after if keeps_start else before
    return tokens[:head] + tokens[len(tokens) - (count - head) :]
