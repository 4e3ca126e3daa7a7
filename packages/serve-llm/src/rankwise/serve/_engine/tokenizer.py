"""A model's tokenizer, chat template and end-of-sequence tokens."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rankwise.serve._errors import RequestError, SetupError, first_line
from rankwise.serve._models.source import read_json


class Tokenizer:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
        except Exception as error:
            raise SetupError(
                f"cannot load the tokenizer in {folder}: {first_line(error)}"
            ) from error
        self.end_tokens = _end_tokens(folder, self._tokenizer.eos_token_id)
        # Encoding sets options on the one shared Rust object.
        self._encoding = threading.Lock()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"prompt is not valid Unicode: {error.reason}", "prompt") from None
        with self._encoding:
            return list(
                self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
            )

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            raise RequestError(
                f"the model's chat template can't render the messages: {first_line(error)}",
                "messages",
            ) from error
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    def token_text(self, token: int) -> str:
        """One token by itself, even a special one."""
        return str(self._tokenizer.decode([token], clean_up_tokenization_spaces=False))


def _end_tokens(folder: Path, tokenizers_own: int | None) -> frozenset[int]:
    found = [tokenizers_own]
    for path in (folder / "config.json", folder / "generation_config.json"):
        declared = read_json(path).get("eos_token_id") if path.exists() else None
        found += declared if isinstance(declared, list) else [declared]
    return frozenset(token for token in found if token is not None)
