"""A model's tokenizer and chat template."""

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from rankwise.serve._errors import RequestError, SetupError, reason_of


class Tokenizer:
    def __init__(
        self, folder: Path, config: Any, chat_template: str | None, trust_remote_code: bool
    ) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=trust_remote_code
            )
        except Exception as error:
            raise SetupError(
                f"cannot load the tokenizer in {folder} ({reason_of(error)}); mend its files, or "
                "name another with --tokenizer"
            ) from error
        # Without its files, transformers makes one that knows only the special tokens.
        if len(self._tokenizer) <= len(self._tokenizer.added_tokens_decoder):
            raise SetupError(f"{folder} has no tokenizer; name one with --tokenizer")
        self.end_token: int | None = self._tokenizer.eos_token_id
        if chat_template is not None:
            self._tokenizer.chat_template = _read_template(chat_template)
        # Encoding sets options on the one shared Rust object.
        self._encoding = threading.Lock()
        self._texts: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._tokenizer)

    def encode(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{field} is not valid Unicode: {error.reason}", field) from None
        with self._encoding:
            return list(
                self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
            )

    def template(self, tools: object = None) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError(
                "messages need a chat template, and the model has none; give one with "
                "--chat-template, or use completions",
                "messages",
            )
        return str(self._tokenizer.get_chat_template(tools=tools)).removeprefix("\ufeff")

    def render(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        template = self.template(options.get("tools"))
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages), chat_template=template, tokenize=False, **options
                )
            )
        except Exception as error:
            raise RequestError(
                f"the model's chat template can't render the messages: {reason_of(error)}",
                "messages",
            ) from error

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def token_text(self, token: int) -> str:
        """One token as it reads after another: by itself it might lose a leading space."""
        if token not in self._texts:
            anchor, text = self._anchor
            self._texts[token] = self.decode([*anchor, token]).removeprefix(text)
        return self._texts[token]

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        tokens = self.encode("a", False, "prompt")
        return tokens, self.decode(tokens)

    def token_bytes(self, token: int) -> bytes:
        """Exact, even for a token that holds part of a character."""
        text = self.token_text(token)
        if "\ufffd" in text and self._byte_level is not None:
            return self._byte_level.decode_bytes([token])
        return text.encode()

    @functools.cached_property
    def as_json(self) -> str | None:
        """What tokenizer.json would hold. None unless llguidance can work with that."""
        return None if self._byte_level is None else self._serialise()

    @functools.cached_property
    def _byte_level(self) -> LLTokenizer | None:
        """None for a tokenizer that is written in Python, or whose tokens map to no bytes."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return None
        try:
            return LLTokenizer(self._serialise(), eos_token=self.end_token or 0, slices=[])
        except ValueError:
            return None

    def _serialise(self) -> str:
        with self._encoding:
            return str(self._tokenizer.backend_tokenizer.to_str())


def _read_template(given: str) -> str:
    """`given` is a file's path, or else the template itself."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        is_template = "{" in given and not os.path.isfile(given)
        template = given if is_template else Path(given).expanduser().read_text("utf-8-sig")
        if "{" not in template:
            raise ValueError("it holds no Jinja expression")
        render_jinja_template([], chat_template=template)  # compiles it, and renders nothing
    except Exception as error:
        raise SetupError(
            f"cannot use the chat template {given!r:.200} ({reason_of(error)}); "
            "give --chat-template a Jinja file in UTF-8"
        ) from error
    return template
