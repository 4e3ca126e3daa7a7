"""`bad_words` and `allowed_token_ids`, in the form that the engine takes."""

from typing import Any

import numpy as np

from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._params import SamplingParams


def token_limits(params: SamplingParams, tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """As keywords of `EngineRequest`."""
    # A word has other tokens in mid-sentence than at the start of a text.
    texts = [
        text
        for word in params.bad_words or ()
        for text in ([word.lstrip(), " " + word.lstrip()] if word.strip() else [word])
    ]
    words = (tokenizer.encode(text, False, "bad_words") for text in dict.fromkeys(texts))
    limits: dict[str, Any] = {"bad_words": [x for x in words if x and max(x) < vocab_size]}
    if params.allowed_token_ids is not None:
        size = max(vocab_size, len(tokenizer))
        bits = np.zeros(-(-size // 32) * 32, np.bool_)  # as long as a grammar's mask
        bits[list(params.allowed_token_ids)] = True
        limits["allowed"] = np.packbits(bits, bitorder="little").tobytes()
    return limits
