"""What chat and completions share: a list of choices, encoded a little at a time."""

import functools
import json
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rankwise.serve._api.errors import ApiError
from rankwise.serve._api.fields import Json
from rankwise.serve._api.formatter import ResponseFormatter
from rankwise.serve._api.json_encoding import to_json
from rankwise.serve._api.openai.schema import GenerationRequest, StreamOptions
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.output_processor import Delta
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._step import Logprobs

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
MAX_LOGPROB_BYTES = 512 * 1024 * 1024  # in a response that is not streamed
_TOKENS_AT_ONCE = 256  # one call of an encoder holds the GIL until it ends


class ChoicesFormatter(ResponseFormatter):
    whole_object: str
    chunk_object: str

    def __init__(
        self, tokenizer: Tokenizer, options: ApiOptions, model: str, request: GenerationRequest
    ) -> None:
        super().__init__(model)
        self._returns_ids, self._prompt_logprobs = request.return_token_ids, request.prompt_logprobs
        self.repeats_prompt = bool(self._returns_ids) or self._prompt_logprobs is not None
        as_ids = request.return_tokens_as_token_ids
        as_ids = options.return_tokens_as_token_ids if as_ids is None else as_ids
        self.token_name: Callable[[int], str] = (
            "token_id:{}".format if as_ids else tokenizer.token_text
        )
        asked, is_forced = (
            request.stream_options or StreamOptions(),
            options.enable_force_include_usage,
        )
        self._ends_with_usage = is_forced or asked.include_usage
        self._always_has_usage = is_forced or asked.continuous_usage_stats
        self._kept_pieces: dict[int, list[Json]] = defaultdict(list)
        self._kept_logprobs: dict[int, _EncodedLogprobs] = defaultdict(_EncodedLogprobs)
        self._logprob_bytes = 0
        self.beside_choices: Json = {}  # for the next chunk, or the whole response

    @abstractmethod
    def pieces(self, delta: Delta) -> Iterator[Json]:
        """The `choices` entries to stream for this delta, one for each chunk."""

    @abstractmethod
    def join(self, pieces: list[Json]) -> Json:
        """Merges one choice's text and finish, for a response that is not streamed."""

    def about_token(self, delta: Delta) -> Json:
        """The fields of a piece that both routes add. A piece that has any must be sent."""
        fields: Json = {"stop_reason": delta.stop_reason} if delta.finish_reason else {}
        if self._returns_ids:
            fields["token_ids"] = [] if delta.token is None else [delta.token]
        return fields

    def about_prompt(self, delta: Delta, prompt: list[int]) -> Json:
        """The fields that come with a choice's first delta."""
        fields: Json = {"prompt_token_ids": prompt} if self._returns_ids else {}
        if self._prompt_logprobs is not None:
            rows = [None, *(delta.prompt_logprobs or ())]
            fields["prompt_logprobs"] = b"[%b]" % _items(rows, self._by_token_id)
        return fields

    def _by_token_id(self, logprobs: Logprobs | None) -> Json | None:
        return (
            None
            if logprobs is None
            else {
                str(token): {
                    "logprob": max(logprob, LOWEST_LOGPROB),
                    "rank": rank,
                    "decoded_token": self.token_name(token),
                }
                for token, logprob, rank in logprobs[: 1 + (self._prompt_logprobs or 0)]
            }
        )

    def events(self, delta: Delta) -> bytes:
        chunks = []
        for piece in self.pieces(delta):
            if delta.prompt_logprobs and piece["logprobs"]:
                logprobs = _EncodedLogprobs()
                logprobs.take_from(piece)
                piece["logprobs"] = logprobs.encoded()
            choice = to_json(piece) if delta.prefill is None else _encode(piece)
            chunks.append(self._chunk(choice, self._always_has_usage))
        return b"".join(chunks)

    def _chunk(self, choice: bytes, has_usage: bool | None) -> bytes:
        return b"data: %b%b%b\n\n" % (self._chunk_start, choice, self._end(has_usage))

    @functools.cached_property
    def _chunk_start(self) -> bytes:
        return self._start(self.chunk_object)

    def closing(self, error: ApiError | None) -> bytes:
        if error is not None:
            last = b"data: %b\n\n" % json.dumps(error.for_openai()).encode()
        else:
            last = self._chunk(b"", True) if self._ends_with_usage else b""
        return last + b"data: [DONE]\n\n"

    def keep(self, delta: Delta) -> None:
        for piece in self.pieces(delta):
            self._logprob_bytes += self._kept_logprobs[delta.index].take_from(piece)
            self._kept_pieces[delta.index].append(piece)
        if self._logprob_bytes > MAX_LOGPROB_BYTES:
            raise RequestError(
                f"the answer's logprobs are over the limit of {MAX_LOGPROB_BYTES} bytes; "
                "stream it, or ask for fewer",
                "logprobs",
            )

    def body(self) -> Iterator[bytes]:
        yield self._start(self.whole_object)
        for index in sorted(self._kept_pieces):
            pieces = self._kept_pieces.pop(index)
            choice = self.join(pieces) | {"logprobs": self._kept_logprobs.pop(index).encoded()}
            if self._returns_ids:
                choice["token_ids"] = [x for piece in pieces for x in piece.get("token_ids", ())]
            yield _encode(choice)
            yield b", " if self._kept_pieces else self._end(True)

    def _start(self, kind: str) -> bytes:
        facts = self.facts
        fields = {"id": facts.id, "object": kind, "created": facts.created, "model": facts.model}
        return json.dumps(fields)[:-1].encode() + b', "choices": ['

    def _end(self, has_usage: bool | None) -> bytes:
        if not (self.beside_choices or has_usage or self.facts.fingerprint):
            return b"]}"
        fields, self.beside_choices = self.beside_choices, {}
        if self.facts.fingerprint is not None:
            fields["system_fingerprint"] = self.facts.fingerprint
        if has_usage:
            fields["usage"] = self.usage()
        return b"], " + _encode(fields)[1:]

    def usage(self) -> Json:
        facts = self.facts
        return {
            "prompt_tokens": facts.prompt_tokens,
            "completion_tokens": facts.output_tokens,
            "total_tokens": facts.prompt_tokens + facts.output_tokens,
            "prompt_tokens_details": {"cached_tokens": facts.cached_tokens},
        }


class _EncodedLogprobs:
    """One choice's logprobs as JSON bytes, which take a tenth of the memory and no GC time."""

    def __init__(self) -> None:
        self._lists: dict[str, bytearray] = defaultdict(bytearray)

    def take_from(self, piece: Json) -> int:
        """Moves the piece's logprobs here, and returns how many bytes they added."""
        added = 0
        for name, values in (piece["logprobs"] or {}).items():
            items, new = self._lists[name], _items(values)
            items += b", " + new if items and new else new
            added += len(new)
        piece["logprobs"] = None
        return added

    def encoded(self) -> bytes | None:
        lists = (b'"%b": [' % name.encode() + items + b"]" for name, items in self._lists.items())
        return b"{%b}" % b", ".join(lists) if self._lists else None


def _items(values: Sequence[Any], convert: Callable[[Any], object] = lambda x: x) -> bytes:
    """A list's JSON, without the brackets."""
    parts = (values[i : i + _TOKENS_AT_ONCE] for i in range(0, len(values), _TOKENS_AT_ONCE))
    return b", ".join(to_json(list(map(convert, part)))[1:-1] for part in parts)


def _encode(fields: Json) -> bytes:
    """A value that is bytes is JSON already."""
    return b"{%b}" % b", ".join(
        b'"%b": %b' % (name.encode(), x if isinstance(x, bytes) else to_json(x))
        for name, x in fields.items()
    )
