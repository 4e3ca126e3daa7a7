"""The table of rotations for rotary position embedding.

Libraries' powers, sines and cosines differ between CPUs in their last bits. So this uses only the
operations that IEEE 754 fixes, and every rank of a cluster gets the same table.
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


def unsupported_rope(rope: dict[str, Any], head_size: int) -> str | None:
    # Dynamic scaling only starts past max_positions.
    if rope["rope_type"] not in ("default", "dynamic", "linear", "llama3"):
        return f"rope scaling of type {rope['rope_type']}"
    if rope.get("high_freq_factor", 1) < rope.get("low_freq_factor", 1):
        return "a rope high_freq_factor below its low_freq_factor"
    if rope.get("partial_rotary_factor", 1) != 1:
        return "a partial rotary embedding"
    return f"the odd head size {head_size}" if head_size % 2 else None


def rotation_table(
    rope: dict[str, Any], head_size: int, positions: int, is_long: bool = False
) -> Tensor:
    """[position, rotated size]: cosines, then sines. `is_long` takes LongRoPE's long factors."""
    frequencies = _frequencies(rope, head_size)
    table = np.empty((positions, head_size), np.float32)
    for start in range(0, positions, _POSITIONS_AT_A_TIME):
        rows = table[start : start + _POSITIONS_AT_A_TIME]
        # Angles are float32, as they were when the model was trained.
        angles = np.outer(np.arange(start, start + len(rows), dtype=np.float32), frequencies)
        rows[:] = np.hstack(_cosines_and_sines(angles.astype(np.float64)))
    return torch.from_numpy(table)


def _frequencies(rope: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    base, power = Decimal(rope["rope_theta"]), Context().power
    powers = [float(power(base, Decimal(exponent))) for exponent in exponents.tolist()]
    frequencies = np.ones_like(exponents)
    frequencies /= np.array(powers, np.float32)
    if "divisors" in rope:  # how GGUF has Llama 3's scaling
        frequencies /= np.array(rope["divisors"], np.float32)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        _slow_down_long_waves(frequencies, rope)
    return frequencies


def _slow_down_long_waves(frequencies: NDArray[np.float32], rope: dict[str, Any]) -> None:
    """Llama 3's scaling: keeps high frequencies, scales low ones, and blends those between."""
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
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
