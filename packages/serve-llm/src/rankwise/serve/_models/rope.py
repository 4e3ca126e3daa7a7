"""The table of rotations for rotary position embedding.

Libraries' powers, logarithms and sines differ between CPUs in their last bits. So this uses only
the operations that IEEE 754 fixes, and every rank of a cluster gets the same table.
"""

import math
from decimal import Context, Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_POSITIONS_AT_A_TIME = 512
_TAYLOR_TERMS = 12  # an error under 1e-11 up to half a turn
_TRAINED = "original_max_position_embeddings"
# Each type's own settings. Dynamic scaling only starts past max_positions.
_SETTINGS = {
    "default": (),
    "dynamic": ("factor",),
    "linear": ("factor",),
    "llama3": ("factor", _TRAINED, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _TRAINED),
    "longrope": ("factor", _TRAINED),
}
# Models bring variants of these two, so a setting that we don't know may well be arithmetic.
# The other types read only their own settings, here as in transformers.
_STRETCHING = ("yarn", "longrope")
_OPTIONAL_NUMBERS = (
    "attention_factor",
    "attn_factor",
    "mscale",
    "mscale_all_dim",
    "beta_fast",
    "beta_slow",
)
_FACTOR_LISTS = ("short_factor", "long_factor")
_KNOWN = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "truncate", "divisors"),
    *_SETTINGS["llama3"],
    *_OPTIONAL_NUMBERS,
    *_FACTOR_LISTS,
    *("finetuned", "max_position_embeddings", "mrope_section"),  # none changes how text rotates
}


def with_factor(rope: dict[str, Any], max_positions: int) -> dict[str, Any]:
    """A scaling without a factor stretches the trained length to the config's."""
    if rope.get("rope_type") in _STRETCHING and rope.get("factor") is None:
        return rope | {"factor": max_positions / rope[_TRAINED]}
    return rope


def longest_sequence(rope: dict[str, Any], max_positions: int) -> int:
    """YaRN is added to a config to go past its max_position_embeddings, which is left as it was."""
    sizes = [rope.get("factor"), rope.get(_TRAINED)]
    if rope.get("rope_type") == "yarn" and all(map(_is_positive, sizes)):
        return max(max_positions, int(rope["factor"] * rope[_TRAINED]))
    return max_positions


def unsupported_rope(rope: dict[str, Any], head_size: int) -> str | None:
    if (kind := rope["rope_type"]) not in _SETTINGS:
        return f"rope scaling of type {kind}"
    given = ["partial_rotary_factor", *(_OPTIONAL_NUMBERS if kind in _STRETCHING else ())]
    for key in ("rope_theta", *_SETTINGS[kind], *filter(rope.get, given)):
        if not _is_positive(rope.get(key)):
            return f"a rope {key} of {rope.get(key)!r:.80}"
    if kind in _STRETCHING:
        if unknown := [key for key in rope if key not in _KNOWN and rope[key] is not None]:
            return f"{unknown[0]!r:.80} among its rope parameters"
        if ones := [key for key in ("rope_theta", _TRAINED) if rope[key] <= 1]:
            return f"a rope {ones[0]} of {rope[ones[0]]}"  # its logarithm is a divisor
    if kind == "longrope" and rope.get("attn_factor") not in (None, 1):
        return "an attn_factor in a rope of type longrope"
    if kind == "llama3" and rope["high_freq_factor"] < rope["low_freq_factor"]:
        return "a rope high_freq_factor below its low_freq_factor"
    if (size := _rotated_size(rope, head_size)) % 2 or not 0 < size <= head_size:
        whole = f"the odd head size {head_size}"
        return whole if size == head_size else f"a partial_rotary_factor that rotates {size} values"
    for key in _FACTOR_LISTS if kind == "longrope" else ():
        if len(rope[key]) != size // 2 or not all(map(_is_positive, rope[key])):
            return f"a rope {key} other than {size // 2} numbers above 0"
    return None


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _rotated_size(rope: dict[str, Any], head_size: int) -> int:
    return int(head_size * rope.get("partial_rotary_factor", 1))


def rotation_table(
    rope: dict[str, Any], head_size: int, positions: int, is_long: bool = False
) -> Tensor:
    """[position, rotated size]: cosines, then sines. `is_long` takes LongRoPE's long factors."""
    size, magnitude = _rotated_size(rope, head_size), _attention_factor(rope)
    frequencies = _frequencies(rope, size, is_long)
    table = np.empty((positions, size), np.float32)
    for start in range(0, positions, _POSITIONS_AT_A_TIME):
        rows = table[start : start + _POSITIONS_AT_A_TIME]
        # Angles are float32, as they were when the model was trained.
        angles = np.outer(np.arange(start, start + len(rows), dtype=np.float32), frequencies)
        rows[:] = np.hstack(_cosines_and_sines(angles.astype(np.float64))) * magnitude
    return torch.from_numpy(table)


def _attention_factor(rope: dict[str, Any]) -> float:
    """Lengthens queries and keys, so that attention stays as sharp over more positions."""
    if rope["rope_type"] not in _STRETCHING:
        return 1.0
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope["factor"] <= 1:
        return 1.0
    stretch = _log(rope["factor"])
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + stretch / _log(rope[_TRAINED]))
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    if above and below:
        return float((1 + 0.1 * above * stretch) / (1 + 0.1 * below * stretch))
    # transformers doesn't know attn_factor, with which DeepSeek's Qwen3 cancels the lengthening.
    return float((1 + 0.1 * stretch) * (rope.get("attn_factor") or 1))


def _log(value: float) -> float:
    return float(Context().ln(Decimal(value)))


def _frequencies(rope: dict[str, Any], size: int, is_long: bool) -> NDArray[np.float32]:
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    base, power = Decimal(rope["rope_theta"]), Context().power
    powers = np.array([float(power(base, Decimal(x))) for x in exponents.tolist()], np.float32)
    if rope["rope_type"] == "longrope":
        powers *= np.array(rope["long_factor" if is_long else "short_factor"], np.float32)
    frequencies = np.ones_like(exponents)
    frequencies /= powers
    if "divisors" in rope:  # how GGUF has Llama 3's scaling
        frequencies /= np.array(rope["divisors"], np.float32)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        _slow_down_long_waves(frequencies, rope)
    elif rope["rope_type"] == "yarn":
        slowed = _yarn_ramp(rope, size)
        frequencies[:] = slowed * frequencies / rope["factor"] + (1 - slowed) * frequencies
    return frequencies


def _yarn_ramp(rope: dict[str, Any], size: int) -> NDArray[np.float32]:
    """From 0 for the pairs that turn often within the trained length, to 1 for those that don't."""

    def pair_that_turns(times: float) -> float:
        return size / 2 * _log(rope[_TRAINED] / (times * math.tau)) / _log(rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    ramp = (np.arange(size // 2) - first) / (last - first or 0.001)
    return ramp.clip(0, 1).astype(np.float32)


def _slow_down_long_waves(frequencies: NDArray[np.float32], rope: dict[str, Any]) -> None:
    """Llama 3's scaling: keeps high frequencies, scales low ones, and blends those between."""
    turns = frequencies * rope[_TRAINED] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clip(0, 1) if high > low else np.float32(turns >= low)
    frequencies[:] = (1 - kept) * frequencies / rope["factor"] + kept * frequencies


def _cosines_and_sines(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], ...]:
    angles = angles - np.rint(angles / math.tau) * math.tau
    minus_squares, series = -angles * angles, []
    for first_power in (0, 1):
        total = np.zeros_like(angles)
        for term in reversed(range(_TAYLOR_TERMS)):
            total *= minus_squares
            total += 1 / math.factorial(2 * term + first_power)
        series.append(total)
    return series[0], series[1] * angles
