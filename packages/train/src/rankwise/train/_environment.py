"""Ray Train's environment variables, which override the matching settings."""

import math
import os

_SWITCHES = {"1": True, "true": True, "0": False, "false": False}


def switch(variable: str, default: bool) -> bool:
    text = os.environ.get(variable, "").strip().lower()
    if text and text not in _SWITCHES:
        raise ValueError(f"{variable} must be 0 or 1, not {text!r}")
    return _SWITCHES.get(text, default)


def seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError(f"{variable} must be a number of seconds, not {text or default!r}")
    return value
