"""A model's tokenizer and chat template."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from rankwise.comm import SetupError
from rankwise.serve._errors import RequestError, reason_of
from rankwise.serve._frontend.detokenizer import REPLACEMENT, Detokenizer, TokenInfo
from rankwise.serve._frontend.tokenizer_files import load_tokenizer

_USUAL_CHARACTERS_PER_TOKEN = 6  # or fewer
_QUICK_CHARACTERS = 2**16  # few enough to tokenize whole
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(
        self, folder: Path, config: Any, chat_template: str | None, trust_remote_code: bool
    ) -> None:
        self._tokenizer = load_tokenizer(folder, config, trust_remote_code)
        self.end_token: int | None = self._tokenizer.eos_token_id
        if chat_template is not None:
            self._tokenizer.chat_template = _read_template(chat_template)
        # The first encoding sets options on the one Rust object, which threads can then share.
        self.encode("", False, "prompt")
        self._texts: dict[int, str] = {}
        self._token_info = {
            skips: functools.cache(functools.partial(self._describe_token, skips))
            for skips in (False, True)
        }

    def __len__(self) -> int:
        return len(self._tokenizer)

    @property
    def pretrained(self) -> Any:
        """The object from transformers."""
        return self._tokenizer

    def encode(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{field} is not valid Unicode: {error.reason}", field) from None
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def overflows(self, text: str, most_tokens: int, field: str) -> bool:
        """Tokenizes only the start of a long text, to refuse it without the cost of the rest."""
        length = max(most_tokens * _USUAL_CHARACTERS_PER_TOKEN, _QUICK_CHARACTERS)
        if len(text) <= length:
            return False
        # The margin is for the word that is cut in two.
        return len(self.encode(text[:length], False, field)) > most_tokens + 256

    def template(self, tools: object = None) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError(
                "messages need a chat template, and the model has none; give one with "
                "--chat-template, or use completions",
                "messages",
            )
        return str(self._tokenizer.get_chat_template(tools=tools)).removeprefix("\ufeff")

    def render(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        options = dict(options)
        template = options.pop("chat_template", None) or self.template(options.get("tools"))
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
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return text

    def pieces(self, tokens: list[int]) -> list[str]:
        """As the vocabulary spells them."""
        pieces = self._tokenizer.convert_ids_to_tokens(tokens)
        return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in pieces]

    def is_skipped(self, text: str) -> bool:
        """Whether it is a special token, which decoding drops by default."""
        return not self.decode(self.encode(text, False, "prompt"), skip_special_tokens=True).strip()

    def token_text(self, token: int) -> str:
        """A token's text in mid-sentence. Decoded alone, it might lose a leading space."""
        if token not in self._texts:
            anchor, text = self._anchor
            self._texts[token] = self.decode([*anchor, token]).removeprefix(text)
        return self._texts[token]

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        tokens = []
        with contextlib.suppress(Exception):  # a small vocabulary may have no token for it
            tokens = self.encode("a", False, "prompt")
        return tokens, self.decode(tokens)

    def token_bytes(self, token: int) -> bytes:
        """Exact, even for a token that holds part of a character."""
        data = self._token_info[False](token).data
        return self.token_text(token).encode() if data is None else data

    def _describe_token(self, skip_special_tokens: bool, token: int) -> TokenInfo:
        anchor, known = self._anchor
        text = self.decode([*anchor, token], skip_special_tokens).removeprefix(known)
        # A space that has nothing before it is stripped, though the token is not skipped.
        text = text or self.decode([token, token], skip_special_tokens)
        piece = self._tokenizer.convert_ids_to_tokens(token) if text else ""
        if not isinstance(piece, str):  # some tokenizers in Python have their pieces as bytes
            return TokenInfo(piece)
        if piece not in text and (byte := _BYTE_PIECE.fullmatch(piece)):
            return TokenInfo(bytes.fromhex(byte[1]), is_byte=True)
        if REPLACEMENT not in text or REPLACEMENT in piece:
            return TokenInfo(text.encode(), is_whole=True)
        if all(character in _BYTE_OF for character in piece):
            return TokenInfo(bytes(_BYTE_OF[character] for character in piece))
        return TokenInfo()

    def detokenizer(self, prompt: Sequence[int], skip_special_tokens: bool) -> Detokenizer:
        decode = functools.partial(self.decode, skip_special_tokens=skip_special_tokens)
        info = self._token_info[skip_special_tokens]
        return Detokenizer(decode, prompt, info, self._concatenates)

    @functools.cached_property
    def _concatenates(self) -> bool:
        """Other decoders, and a model's own code, may join two tokens by rules of their own."""
        tokenizer = self._tokenizer
        if not (type(tokenizer).__module__.startswith("transformers.") and tokenizer.is_fast):
            return False
        if self._anchor[1].strip() != "a":  # without it, a token's `data` may lack its space
            return False
        decoder = repr(tokenizer.backend_tokenizer.decoder)
        return decoder.startswith("ByteLevel") or "ByteFallback" in decoder

    def offsets(self, tokens: list[int], text: str, add_special_tokens: bool | None) -> list[int]:
        """Where each token begins in `text`. None means that `text` was decoded from the tokens."""
        texts = [self.token_text(token) for token in tokens]
        if "".join(texts) == text and REPLACEMENT not in text:
            return [0, *itertools.accumulate(map(len, texts[:-1]))]
        if add_special_tokens is not None and self._tokenizer.is_fast:
            spans = self._tokenizer(
                text,
                add_special_tokens=add_special_tokens,
                return_offsets_mapping=True,
                verbose=False,
            )["offset_mapping"]
            # A span may leave out its leading space, and an added token's is (0, 0).
            ends = itertools.accumulate((end for _, end in spans), max, initial=0)
            pairs = zip(spans, ends, strict=False)
            return [min(start, before) if end else before for (start, end), before in pairs]
        detokenizer, offsets = self.detokenizer([], add_special_tokens is not None), []
        for token in tokens:
            detokenizer.push(token)
            offsets.append(min(detokenizer.offset, len(text)))
        return offsets

    @functools.cached_property
    def as_json(self) -> str | None:
        """What tokenizer.json would hold. None unless llguidance can work with that."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return None
        serialised = str(self._tokenizer.backend_tokenizer.to_str())
        try:
            LLTokenizer(serialised, eos_token=self.end_token or 0, slices=[])
        except ValueError:  # its tokens map to no bytes
            return None
        return serialised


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
