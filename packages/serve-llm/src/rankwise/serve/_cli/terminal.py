"""Showing text that comes from a model, a server or a file."""

import re

from rankwise.serve._errors import reason_of
from rankwise.serve._log import log

# Control characters but tab and newline, and halves of surrogate pairs, which can't be encoded.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out what a terminal would obey. Carriage returns are dropped, for CRLF's sake."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def tell(message: str) -> None:
    """Writes one line to standard error."""
    log(printable(reason_of(message)))
