"""JSON for the events of streams, where encoding is much of a token's cost."""

import json

import msgspec


def to_json(value: object) -> bytes:
    """Laid out as by `json.dumps`, and in ASCII too: some clients end a line at U+2028."""
    try:
        encoded = msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate
        return json.dumps(value).encode()
    if encoded.isascii():
        return msgspec.json.format(encoded, indent=0)
    return json.dumps(value).encode()
