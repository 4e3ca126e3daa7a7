"""Choices as JSON, a little at a time: one call of `json.dumps` holds the GIL until it ends."""

import json

from rankwise.serve._api.schema import Json

_TOKENS_AT_ONCE = 256


class EncodedLogprobs:
    """One choice's logprobs. As bytes they take a tenth of the memory, and no collector's time."""

    def __init__(self) -> None:
        self._lists: dict[str, bytearray] = {}

    def take_from(self, piece: Json) -> int:
        """Returns the bytes that this added."""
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
        """The choice with these logprobs."""
        if not self._lists:
            return json.dumps(fields).encode()
        lists = b", ".join(b'"%b": [' % name.encode() + x + b"]" for name, x in self._lists.items())
        others = {name: x for name, x in fields.items() if name != "logprobs"}
        return b'%b, "logprobs": {%b}}' % (json.dumps(others)[:-1].encode(), lists)


def around_choices(fields: Json) -> tuple[bytes, bytes]:
    """What goes before and after the choices, in an object with these other fields."""
    return json.dumps(fields)[:-1].encode() + b', "choices": [', b"]}"
