"""What chat and completions share: the formatter interface, and incremental JSON encoding."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator

from rankwise.serve._api.openai.schema import Json
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_TOKENS_AT_ONCE = 256  # one call of `json.dumps` holds the GIL until it ends


class ResponseFormatter(ABC):
    """One route's format. A whole response is its streamed pieces joined, so the two agree."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    requests: list[TokenizedRequest]

    @abstractmethod
    def pieces(self, delta: Delta) -> Iterator[Json]:
        """The `choices` entries to stream for this delta, one for each chunk."""

    @abstractmethod
    def join(self, pieces: list[Json]) -> Json:
        """Merges one choice's pieces, for a response that is not streamed."""


def join_logprobs(pieces: list[Json]) -> Json | None:
    parts = [piece["logprobs"] for piece in pieces if piece["logprobs"]]
    return {name: [x for part in parts for x in part[name]] for name in parts[0]} if parts else None


class EncodedLogprobs:
    """One choice's logprobs as JSON bytes, which take a tenth of the memory and no GC time."""

    def __init__(self) -> None:
        self._lists: dict[str, bytearray] = {}

    def take_from(self, piece: Json) -> int:
        """Moves the piece's logprobs here, and returns how many bytes they added."""
        added = 0
        for name, values in (piece["logprobs"] or {}).items():
            items = self._lists.setdefault(name, bytearray())
            added -= len(items)
            for first in range(0, len(values), _TOKENS_AT_ONCE):
                items += b", " if items else b""
                items += json.dumps(values[first : first + _TOKENS_AT_ONCE])[1:-1].encode()
            added += len(items)
        piece["logprobs"] = None
        return added

    def choice(self, fields: Json) -> bytes:
        """Encodes a choice from its other fields and these logprobs."""
        if not self._lists:
            return json.dumps(fields).encode()
        lists = b", ".join(b'"%b": [' % name.encode() + x + b"]" for name, x in self._lists.items())
        others = {name: x for name, x in fields.items() if name != "logprobs"}
        return b'%b, "logprobs": {%b}}' % (json.dumps(others)[:-1].encode(), lists)


def around_choices(fields: Json) -> tuple[bytes, bytes]:
    """The JSON before and after the choices, in an object with these other fields."""
    return json.dumps(fields)[:-1].encode() + b', "choices": [', b"]}"
