"""The types that mark a value as a control message for `channels.codec`."""

import msgspec


class Message(msgspec.Struct, array_like=True):
    """A control message. Its class must be importable, and its fields may be tensors."""


class Pickle(bytes):
    """A field that will be unpickled. A plain msgspec decoder refuses it, so it can't come from
    a store or an HTTP body. Only the codec, whose peers are trusted, decodes it.
    """
